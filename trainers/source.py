"""A trainer rank's weights, as addresses that the engine can read."""

import numpy as np

from weightsync.engine import gpus
from weightsync.errors import PlanError
from weightsync.layout import Layout
from weightsync.manifest import Manifest
from weightsync.places import main_gpu
from weightsync.shard import with_scales
from weightsync.trainers.placement import Placement
from weightsync.trainers.renaming import Rename, renamer
from weightsync.trainers.snapshot import Snapshot
from weightsync.weights import Watch, Weights


class Source:
    """Follows the weights from sync to sync. It keeps none of them alive, so offloading frees their memory.

    Nothing but addresses is known of them, so it does not matter if a new storage gets an old one's address.
    """

    def __init__(self, weights: Weights, rename: Rename | None) -> None:
        self._watch, self._renamed = Watch(weights, merging=True), renamer(rename)
        layout = self._look()
        self.manifest = layout.manifest
        """As it was at first. The boxes must stay; the memory behind them may move."""
        self.gpu = main_gpu(layout.shards)
        self._live: Placement | None = Placement.of(layout, self._frozen)
        self._devices = [place for place in self._live.places if place]
        self._snapshot = Snapshot()
        self._marks: list[gpus.Mark] = []

    def place(self) -> Placement:
        """Where the weights are. They may be read after `await_kernels`."""
        if self._live is None or self._watch.changed():
            self._live = None
            layout = self._look()
            if not layout.manifest.same_boxes(self.manifest):
                raise PlanError(_what_changed(self.manifest, layout.manifest))
            live = Placement.of(layout, self._frozen)
            for device in self._devices if None in live.places else ():
                gpus.Mark(device).wait()  # Weights that have just been offloaded may still be on their way.
            self._live, self._devices = live, [place for place in live.places if place]
            self._snapshot.keep_only(live)
        self._watch.refresh()
        self._marks = [gpus.Mark(device) for device in self._devices]
        return self._live

    def snapshot(self) -> Placement:
        """After `place`: the same for a copy that is made now."""
        assert self._live
        placement = self._snapshot.take(self._live)
        self._marks = [gpus.Mark(device) for device in self._devices]
        return placement

    def await_kernels(self) -> None:
        """Waits, on any thread, for the work that was on the current streams at the end of `place` or `snapshot`."""
        for mark in self._marks:
            mark.wait()

    def drop_snapshot(self) -> None:
        """Nothing may be reading it."""
        self._snapshot = Snapshot()

    def close(self) -> None:
        self.drop_snapshot()
        self._watch.release()

    def _look(self) -> Layout:
        found = self._watch.shards()
        shards = with_scales(self._renamed(found))
        self._frozen = frozenset(
            each.name for each in self._renamed([s for s in found if s.name in self._watch.frozen])
        )
        if unloaded := [shard.name for shard in shards if shard.tensor.is_meta]:
            raise PlanError(
                [f"{name}: it is on the meta device, so it has no values; load it first" for name in unloaded]
            )
        return Layout.mirrored(shards)


def _what_changed(before: Manifest, after: Manifest) -> list[str]:
    def boxes(manifest: Manifest) -> set[tuple[object, ...]]:
        columns = (manifest.dtypes, manifest.shapes, manifest.offsets, manifest.sizes, manifest.formats)
        return {
            (name, manifest.names[manifest.ties[row]], *(np.ravel(column[row])[:ndim].tobytes() for column in columns))
            for row, (name, ndim) in enumerate(zip(manifest.names, np.maximum(manifest.ndims, 1), strict=True))
        }

    names = sorted({str(box[0]) for box in boxes(before) ^ boxes(after)}) or ["the order of the weights"]
    return [f"{name}: its layout is not the one that this Sender was made with; make a new Sender" for name in names]

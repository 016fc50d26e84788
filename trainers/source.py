"""A trainer rank's weights, as addresses that the engine can read."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

import numpy as np
import torch

from weightsync._native import copies as records
from weightsync._native import kernels
from weightsync.engine import DeviceMemory, gpus
from weightsync.errors import PlanError
from weightsync.layout import ALIGNMENT, Layout
from weightsync.manifest import Ints, Manifest
from weightsync.places import Place, main_gpu
from weightsync.shard import with_scales
from weightsync.trainers.placement import Placement
from weightsync.trainers.renaming import Rename, renamer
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
        self._snapshot = _Snapshot()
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
        self._snapshot = _Snapshot()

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


class _Snapshot:
    """A copy of the weights. Each stays on its own device."""

    def __init__(self) -> None:
        self._memories: dict[Place, torch.Tensor | DeviceMemory] = {}
        self._placement: Placement | None = None
        self._steps: list[Callable[[], None]] = []

    def keep_only(self, live: Placement) -> None:
        """The weights have moved. Memory is kept where some of them still are."""
        self._placement, self._steps = None, []
        self._memories = {place: memory for place, memory in self._memories.items() if place in live.places}

    def take(self, live: Placement) -> Placement:
        if not self._placement:
            pointers = live.pointers.copy()
            self._steps = [self._plan(live, place, pointers) for place in live.places]
            self._placement = replace(live, pointers=pointers)
        for step in self._steps:
            step()
        return self._placement

    def _plan(self, live: Placement, place: Place, pointers: Ints) -> Callable[[], None]:
        """Enters where the copies of that place's segments lie, and returns what makes them."""
        rows = live.places[place]
        lengths = live.nbytes[rows]
        padded = -(-lengths // ALIGNMENT) * ALIGNMENT
        if place not in self._memories or self._memories[place].nbytes < padded.sum():
            self._memories.pop(place, None)
            nbytes = int(padded.sum())
            self._memories[place] = (
                DeviceMemory(nbytes, place) if place else torch.empty(nbytes, dtype=torch.uint8, device="cpu")
            )
        memory = self._memories[place]
        base = memory.pointer if isinstance(memory, DeviceMemory) else memory.data_ptr()
        pointers[rows] = base + np.cumsum(padded) - padded
        copies = records.contiguous(live.pointers[rows], pointers[rows], lengths)
        return _copier(memory, copies) if isinstance(memory, DeviceMemory) else partial(kernels.run, copies)


def _copier(memory: DeviceMemory, copies: records.Copies) -> Callable[[], None]:
    from weightsync.engine.device.program import Program

    program = Program(memory.device, copies)

    def copy() -> None:
        try:
            program.run(memory.device.current_stream())
        finally:
            memory.hold()

    return copy


def _what_changed(before: Manifest, after: Manifest) -> list[str]:
    def boxes(manifest: Manifest) -> set[tuple[object, ...]]:
        columns = (manifest.dtypes, manifest.shapes, manifest.offsets, manifest.sizes, manifest.formats)
        return {
            (name, manifest.names[manifest.ties[row]], *(np.ravel(column[row])[:ndim].tobytes() for column in columns))
            for row, (name, ndim) in enumerate(zip(manifest.names, np.maximum(manifest.ndims, 1), strict=True))
        }

    names = sorted({str(box[0]) for box in boxes(before) ^ boxes(after)}) or ["the order of the weights"]
    return [f"{name}: its layout is not the one that this Sender was made with; make a new Sender" for name in names]

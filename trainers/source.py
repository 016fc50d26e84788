"""A trainer rank's weights, as addresses that the engine can read."""

import weakref
from dataclasses import dataclass

import numpy as np
import torch

from weightsync._native import copies as records
from weightsync._native import kernels
from weightsync.errors import PlanError
from weightsync.layout import Layout
from weightsync.manifest import Ints, Manifest
from weightsync.weights import Watch, Weights


@dataclass(frozen=True, eq=False)
class Placement:
    """Where the manifest's buffer really is: the segment from `addresses[i]` on lies at `pointers[i]`."""

    manifest: Manifest
    addresses: Ints
    pointers: Ints

    def resolve(self, route: records.Copies) -> records.Copies:
        """The route with pointers for sources."""
        copies = route.copy()
        segments = np.searchsorted(self.addresses, copies["src"], side="right") - 1
        copies["src"] += (self.pointers - self.addresses)[segments]
        return copies


class Source:
    """Follows the weights from sync to sync. It keeps none of them alive, so offloading frees their memory."""

    def __init__(self, weights: Weights) -> None:
        self._watch = Watch(weights)
        layout = self._look()
        self.manifest = layout.manifest
        """As it was at first. The boxes must stay; the memory behind them may move."""
        self._snapshot: torch.Tensor | None = None
        self._live: Placement | None = None
        self._copied: Placement | None = None
        self._adopt(layout)

    def place(self, *, snapshot: bool) -> Placement:
        """Where to read this version: in the weights themselves, or in a copy that is made now."""
        # A device's allocator often gives a new storage the old one's address.
        if self._live is None or self._watch.changed() or any(each[0]() is None for each in self._on_devices):
            self._live = None
            layout = self._look()
            if not layout.manifest.same_boxes(self.manifest):
                raise PlanError(_what_changed(self.manifest, layout.manifest))
            self._adopt(layout)
        assert self._live
        return self._copy(self._live) if snapshot or self._on_devices else self._live

    def _look(self) -> Layout:
        shards = self._watch.shards()
        if unloaded := [shard.name for shard in shards if shard.tensor.is_meta]:
            raise PlanError(
                [f"{name}: it is on the meta device, so it has no values; load it first" for name in unloaded]
            )
        return Layout.mirrored(shards)

    def _adopt(self, layout: Layout) -> None:
        segments = layout.segments
        addresses = np.array([segment.address for segment in segments], np.int64)
        pointers = np.array([segment.storage.data_ptr() + segment.start for segment in segments], np.int64)
        on_host = np.array([segment.storage.device.type == "cpu" for segment in segments], np.bool_)
        nbytes = np.array([segment.nbytes for segment in segments], np.int64)
        self._on_host = records.contiguous(pointers[on_host], addresses[on_host], nbytes[on_host])
        self._on_devices = [
            (weakref.ref(each.storage), each.start, each.nbytes, each.address)
            for each in segments
            if each.storage.device.type != "cpu"
        ]
        self._live = Placement(layout.manifest, addresses, pointers)
        self._copied = None

    def _copy(self, live: Placement) -> Placement:
        if self._snapshot is None or len(self._snapshot) < live.manifest.nbytes:
            self._snapshot = torch.empty(live.manifest.nbytes, dtype=torch.uint8, device="cpu")
        base = self._snapshot.data_ptr()
        kernels.run(self._on_host, dst_base=base)
        for reference, start, nbytes, address in self._on_devices:
            storage = reference()
            assert storage is not None
            on_device = torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage, start, (nbytes,), (1,))
            self._snapshot[address : address + nbytes].copy_(on_device)
        self._copied = self._copied or Placement(live.manifest, live.addresses, live.addresses + base)
        return self._copied


def _what_changed(before: Manifest, after: Manifest) -> list[str]:
    def boxes(manifest: Manifest) -> set[tuple[object, ...]]:
        columns = (manifest.dtypes, manifest.shapes, manifest.offsets, manifest.sizes)
        return {
            (name, manifest.names[manifest.ties[row]], *(np.ravel(column[row])[:ndim].tobytes() for column in columns))
            for row, (name, ndim) in enumerate(zip(manifest.names, np.maximum(manifest.ndims, 1), strict=True))
        }

    names = sorted({str(box[0]) for box in boxes(before) ^ boxes(after)}) or ["the order of the weights"]
    return [f"{name}: its layout is not the one that this Sender was made with; make a new Sender" for name in names]

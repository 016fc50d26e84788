"""Layouts: how a rank's shards are placed in its buffer, the address space that its manifest speaks of."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import numpy as np
import torch

from weightsync._native.copies import DTYPES, Copies
from weightsync.errors import PlanError
from weightsync.manifest import Entry, Ints, Manifest
from weightsync.plan.arrays import changes
from weightsync.plan.footprints import Footprints
from weightsync.plan.moves import Moves
from weightsync.plan.views import Views, islands
from weightsync.shard import Shard, format_of

ALIGNMENT = 64
PAGE_ALIGNMENT = 4096
# Views with no common period are compared run by run. This keeps that within seconds and a GiB.
_MAX_RUNS = 2**23

_DTYPE_CODES = {getattr(torch, name): code for code, name in enumerate(DTYPES) if hasattr(torch, name)}


@dataclass(frozen=True)
class Segment:
    """Bytes `start : start + nbytes` of a storage, which the buffer mirrors from `address` on."""

    storage: torch.UntypedStorage
    start: int
    nbytes: int
    address: int

    def __repr__(self) -> str:  # A storage prints every byte.
        return f"Segment(start={self.start}, nbytes={self.nbytes}, address={self.address})"


@dataclass(frozen=True, eq=False)
class Layout:
    """Shards, and the manifest that has a row for each. Only a mirrored layout has segments."""

    shards: tuple[Shard, ...]
    manifest: Manifest
    segments: tuple[Segment, ...] = ()

    @classmethod
    def mirrored(cls, shards: Iterable[Shard], *, whole: bool = False) -> Self:
        """A buffer that mirrors the shards' own memory, with a segment for each storage and a gap after each segment.

        A segment covers the span that the shards touch. With `whole` it covers the storage, and starts a page: that
        keeps any alignment that it had, and gives like replicas equal manifests. Empty shards touch nothing.
        """
        shards = tuple(shards)
        views = _views(shards)
        by_storage: dict[int, list[_View]] = {}
        for view in views:
            if view.end > view.start:
                by_storage.setdefault(id(view.storage), []).append(view)

        segments: dict[int, Segment] = {}
        nbytes = 0
        for key, group in by_storage.items():
            storage = group[0].storage
            if whole:
                start, end, alignment = 0, storage.nbytes(), PAGE_ALIGNMENT
            else:
                start, end, alignment = min(view.start for view in group), max(view.end for view in group), ALIGNMENT
                start -= start % max(view.dtype.itemsize for view in group)  # Every dtype's elements stay aligned.
            address = _round_up(nbytes + 1, alignment) if segments else 0
            segments[key] = Segment(storage, start, end - start, address)
            nbytes = address + end - start

        entries = []
        for shard, view in zip(shards, views, strict=True):
            segment = segments[id(view.storage)] if view.end > view.start else None
            entries.append(_entry(shard, segment.address + view.start - segment.start if segment else 0, view.strides))
        return cls(shards, Manifest.of(entries, nbytes), tuple(segments.values()))

    @classmethod
    def packed(cls, shards: Iterable[Shard]) -> Self:
        """A buffer with a row-major place for each distinct view, in order, and padded only to align elements."""
        mirror = cls.mirrored(shards)
        manifest = mirror.manifest
        addresses, nbytes = np.zeros(len(manifest), np.int64), 0
        for row in manifest.distinct.tolist():
            tensor = mirror.shards[row].tensor
            address = addresses[row] = _round_up(nbytes, tensor.element_size())
            nbytes = address + tensor.numel() * tensor.element_size()
        itemsizes = np.array([shard.tensor.element_size() for shard in mirror.shards], np.int64)
        blocks = np.cumprod(manifest.sizes[:, ::-1], axis=1)[:, ::-1] // np.maximum(manifest.sizes, 1)
        strides = blocks * itemsizes[:, None] * ((manifest.sizes > 1) & manifest.occupied[:, None])
        return cls(mirror.shards, replace(manifest, addresses=addresses[manifest.ties], strides=strides, nbytes=nbytes))

    def table(self) -> tuple[Ints, Ints, Ints]:
        """The address, the length and the present pointer of each segment."""
        rows = [(each.address, each.nbytes, each.storage.data_ptr() + each.start) for each in self.segments]
        addresses, nbytes, pointers = np.array(rows, np.int64).reshape(-1, 3).T
        return addresses, nbytes, pointers

    def unpacking(self) -> Copies:
        """A copy for each distinct view, from its address in the buffer to its tensor's present `data_ptr()`."""
        rows, width = self.manifest.distinct, self.manifest.width
        pointers = np.array([self.shards[row].tensor.data_ptr() for row in rows.tolist()], np.int64)
        dst = replace(Views.of(Layout.mirrored(self.shards).manifest, width)[rows], addresses=pointers)
        src = Views.of(self.manifest, width)[rows]
        return Moves.between(np.zeros_like(rows), src, dst, self.manifest.sizes[rows]).copies()

    def gaps(self) -> tuple[Ints, Ints]:
        """The addresses and lengths of the byte ranges in the segments that no shard covers, in rising order."""
        if not self.segments:
            return np.zeros(0, np.int64), np.zeros(0, np.int64)
        prints = Footprints.of(self.manifest)
        starts, ends = prints.starts, prints.ends
        island = islands(starts, ends)
        island_starts, island_ends = _hulls(island, starts, ends)
        # Disjoint views fill their island if their bytes add up to it. Only the other islands are listed run by run.
        filled = np.bincount(island, prints.run_counts * prints.run_bytes) == island_ends - island_starts
        filled[island[prints.suspects()]] = False
        _, run_starts, run_ends = prints[~filled[island]].runs()

        # With the space around the segments counted as covered, the gaps are what lies between covered ranges.
        edges = np.array([(segment.address, segment.address + segment.nbytes) for segment in self.segments])
        starts = np.concatenate([island_starts[filled], run_starts, [-1], edges[:, 1]])
        ends = np.concatenate([island_ends[filled], run_ends, edges[:, 0], [self.manifest.nbytes]])
        order = np.argsort(starts, kind="stable")
        addresses = np.maximum.accumulate(ends[order])[:-1]
        nbytes = starts[order][1:] - addresses
        return addresses[nbytes > 0], nbytes[nbytes > 0]


def check_writable(shards: Iterable[Shard]) -> None:
    """Raises `PlanError` if two elements of a rollout's shards share a byte, other than through identical views."""
    layout = Layout.mirrored(shards)
    prints = Footprints.of(layout.manifest)
    # Different storages can wrap the same memory, so views are compared where they really lie. Meta ones lie nowhere.
    by_device: dict[torch.device, list[int]] = {}
    for index, row in enumerate(prints.shards.tolist()):
        tensor = layout.shards[row].tensor
        by_device.setdefault(tensor.device, []).append(index)
        if not tensor.is_meta:
            prints.starts[index] = tensor.data_ptr()
    names = layout.manifest.names
    faults = [fault for rows in by_device.values() for fault in _overlaps(prints[np.array(rows)], names)]
    if faults:
        raise PlanError(list(dict.fromkeys(faults)))


def _overlaps(prints: Footprints, names: Sequence[str]) -> Iterator[str]:
    itself = "its view overlaps itself, as after `expand()`, so it cannot hold distinct values; use `.contiguous()`"
    yield from (f"{names[shard]}: {itself}" for shard in prints.shards[prints.expanded])
    prints = prints[~prints.expanded]
    prints = prints[prints.suspects()]
    if prints.run_counts.sum() > _MAX_RUNS:
        for shard in prints.shards:
            yield (
                f"{names[shard]}: its view overlaps another shard's, or interleaves too irregularly to show that it "
                "does not; list each part of the memory once in `weightsync.shards(...)`, or give it its own"
            )
        return

    shards, starts, ends = prints.runs()
    order = np.argsort(starts, kind="stable")
    shards, starts, reach = shards[order], starts[order], np.maximum.accumulate(ends[order])
    # A run that starts before the earlier ones have all ended overlaps the one that reaches furthest.
    furthest = shards[np.maximum.accumulate(np.arange(len(shards)) * changes(reach))]
    late = np.flatnonzero(starts[1:] < reach[:-1])
    pairs = np.minimum(furthest[late], shards[late + 1]) + np.maximum(furthest[late], shards[late + 1]) * len(names)
    for pair in np.unique(pairs).tolist():
        one, other = divmod(pair, len(names))
        if one == other:
            yield f"{names[one]}: {itself}"
        else:
            yield (
                f"{names[one]}: it overlaps {names[other]} in memory without being the same view of one storage, so "
                "one would overwrite the other; list that memory once in `weightsync.shards(...)`, or clone one of them"
            )


class _View(NamedTuple):
    """Where a tensor lies in its storage, in bytes."""

    storage: torch.UntypedStorage
    dtype: torch.dtype
    start: int
    end: int
    strides: list[int]


def _views(shards: Sequence[Shard]) -> list[_View]:
    views, faults = [], []
    for shard in shards:
        tensor = shard.tensor
        storage, itemsize = tensor.untyped_storage(), tensor.element_size()
        start, end, strides = 0, 0, [0] * tensor.ndim
        if tensor.numel():
            start, strides = int(tensor.storage_offset()) * itemsize, [stride * itemsize for stride in tensor.stride()]
            end = start + itemsize + sum((n - 1) * stride for n, stride in zip(tensor.shape, strides, strict=True))
        if end > storage.nbytes():
            faults.append(
                f"{shard.name}: its view needs {end} bytes of a storage that has {storage.nbytes()}, so the memory was "
                "freed or shrunk, as offloading and resharding do; bring the weight back first"
            )
        views.append(_View(storage, tensor.dtype, start, end, strides))
    if faults:
        raise PlanError(list(dict.fromkeys(faults)))
    return views


def _entry(shard: Shard, address: int, strides: Sequence[int]) -> Entry:
    dtype, form = _DTYPE_CODES[shard.tensor.dtype], format_of(shard.quant).code if shard.quant else 0
    return Entry(shard.name, dtype, shard.shape, shard.offset, shard.tensor.shape, address, strides, form)


def _hulls(groups: Ints, starts: Ints, ends: Ints) -> tuple[Ints, Ints]:
    """The lowest start and the highest end in each group."""
    lowest, highest = np.full(groups.max() + 1, ends.max()), np.zeros(groups.max() + 1, np.int64)
    np.minimum.at(lowest, groups, starts)
    np.maximum.at(highest, groups, ends)
    return lowest, highest


def _round_up(value: int, multiple: int) -> int:
    return -(-value // multiple) * multiple

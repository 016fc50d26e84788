"""The sender's end: baselines, and the scans that make patches."""

from collections.abc import Sequence
from typing import Protocol, cast

import numpy as np

from weightsync import scratch
from weightsync._native import copies as records
from weightsync._native import deltas as native
from weightsync._native import kernels
from weightsync.deltas.pieces import Pieces
from weightsync.manifest import Ints
from weightsync.places import Place

# At 1% changed, its patches nearly fill a message, and scanning it takes about a millisecond.
HOST_BATCH_BYTES = 8 << 20


class Scanner(Protocol):
    """Whoever runs it keeps the sources alive, and unchanged meanwhile."""

    stride: int
    """How many pieces a call should take."""

    def run(self, first: int, stop: int, compare: bool = True) -> list[list[bytes] | None]:
        """Brings the baseline of these pieces up to date, and gives each one's patches.

        A piece gets None without `compare`, and if its patches would be no smaller than it, which may be judged by
        its first eighth. After an error, these pieces' baseline is undefined.
        """


class Baseline:
    """The pieces' elements, packed, in the destination's dtypes. It starts as zeros."""

    def __init__(self, pieces: Sequence[records.Copies], place: Place) -> None:
        self.place = place
        self._pieces = Pieces.of(pieces)
        self.nbytes = int(self._pieces.offsets[-1])
        self._memory, pointer = _allocate(self.nbytes, place)
        self._addresses = pointer + self._pieces.offsets[:-1]
        self._pieces = self._pieces.packed_at(self._addresses)

    def dense(self, index: int) -> records.Copies:
        """A piece, less its empty copies, with its sources in the baseline, which the caller keeps alive."""
        return self._pieces.copies[self._pieces.rows(index, index + 1)].copy()

    def scanner(self, pieces: Sequence[records.Copies], source_place: Place) -> Scanner:
        live = Pieces.of(pieces)
        if live.edges != self._pieces.edges or not _same_destinations(live.copies, self._pieces.copies):
            raise ValueError("a scanner's pieces must have the destinations that its baseline was made for")
        return _scanner(live, source_place, self.place, self._addresses, self._memory)


class Voucher:
    """Makes patches that change nothing, and so only check that the destination already equals the source."""

    def __init__(self, pieces: Sequence[records.Copies], source_place: Place) -> None:
        self._scanner = _scanner(Pieces.of(pieces), source_place, source_place, None, None)
        self.stride = self._scanner.stride

    def run(self, first: int, stop: int) -> list[list[bytes]]:
        return cast(list[list[bytes]], self._scanner.run(first, stop))


class HostScanner:
    def __init__(self, pieces: Pieces, baselines: Ints | None, owner: object) -> None:
        self._pieces, self._baselines, self._owner = pieces, baselines, owner
        self._copies, self.stride = native.Copies(pieces.copies), pieces.stride(HOST_BATCH_BYTES)
        self._filling = pieces.copies[:0] if baselines is None else pieces.packing(baselines)

    def run(self, first: int, stop: int, compare: bool = True) -> list[list[bytes] | None]:
        rows, edges = self._pieces.rows(first, stop), self._pieces.edges
        if compare:
            return [self._copies.scan(edges[i], edges[i + 1], self._baselines) for i in range(first, stop)]
        kernels.run(self._filling[rows])
        return [None] * (stop - first)


def _scanner(pieces: Pieces, source_place: Place, place: Place, baselines: Ints | None, owner: object) -> Scanner:
    if source_place is not place:
        from weightsync.deltas.device.ferry import Ferry

        return Ferry(pieces, source_place, place, lambda packed: _scanner(packed, place, place, baselines, owner))
    if place:
        from weightsync.deltas.device.scanner import DeviceScanner

        return DeviceScanner(place, pieces, baselines, owner)
    return HostScanner(pieces, baselines, owner)


def _same_destinations(ours: records.Copies, theirs: records.Copies) -> bool:
    used = np.arange(records.MAX_DIMS) < ours["ndim"][:, None]
    return all(np.array_equal(ours[name], theirs[name]) for name in ("dst", "dst_dtype", "ndim")) and all(
        np.array_equal(ours[name][used], theirs[name][used]) for name in ("shape", "dst_strides")
    )


def _allocate(nbytes: int, place: Place) -> tuple[object, int]:
    if place:
        mapping = scratch.on_gpu(place, nbytes, "the baseline of deltas", 'keep it in host memory with delta="host"')
        return mapping, mapping.pointer
    memory = scratch.on_host(nbytes, "the baseline of deltas", "turn deltas off")
    memory.fill(0)  # So that the next baseline finds this one's memory taken.
    return memory, memory.ctypes.data

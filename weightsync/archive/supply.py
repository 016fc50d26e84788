"""One file of one version, a window at a time: from the cache, or from a base and the store's patches on it."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from weightsync._native import deltas
from weightsync.archive import format as form
from weightsync.archive.cache import Entry, Opened, Visit, runs
from weightsync.archive.crowd import gather
from weightsync.archive.format import Ints
from weightsync.archive.objects import Objects
from weightsync.errors import ArchiveError

# Requests at once for one window, which has one for each delta and for each run of pieces.
WIDTH = 8


@dataclass(frozen=True, eq=False)
class Layer:
    """What one version of a chain stores: for each piece, `lengths` bytes at `starts` in the object `key`."""

    key: str
    starts: Ints
    lengths: Ints
    entry: Entry


class Supplied(NamedTuple):
    data: memoryview
    """The body from byte `start` on. Only the pieces that were asked for may be read."""
    start: int
    disk_bytes: int
    remote_bytes: int


class Supply:
    """With no `objects` it is offline, and needs only the last layer. Any thread may call."""

    def __init__(self, layers: Sequence[Layer], visit: Visit, objects: Objects | None) -> None:
        self.entry = layers[-1].entry
        self._layers, self._visit, self._objects = layers, visit, objects
        self._starts, self._lengths = self.entry.pieces.starts, self.entry.pieces.lengths

    def has_room(self, pieces: Ints) -> bool:
        with self._visit.open(self.entry) as opened:
            return bool(opened and opened.has_room(pieces).all())

    def get(self, pieces: Ints) -> Supplied:
        """Each of them has its digest."""
        start, stop = int(self._starts[pieces[0]]), int(self._starts[pieces[-1]] + self._lengths[pieces[-1]])
        with self._visit.open(self.entry) as opened:
            if opened and opened.holds(pieces).all():
                data, is_sound = self._cached(opened, pieces, start, stop)
                if is_sound.all():
                    return Supplied(data, start, int(self._lengths[pieces].sum()), 0)
            if not self._objects:
                raise ArchiveError(f"the cache's copy of {self._layers[-1].key} is partial or damaged; fetch it again")
            if not opened:
                return self._assemble(pieces, start, stop)
            with self._visit.turn(self.entry.name, int(pieces[0]), int(pieces[-1])):
                supplied = self._assemble(pieces, start, stop)
                with self._visit.forgiving():
                    opened.write(pieces[~opened.holds(pieces)], supplied.data, start)
            return supplied

    def _cached(self, opened: Opened, pieces: Ints, start: int, stop: int) -> tuple[memoryview, NDArray[np.bool_]]:
        """Pieces that an entry says it holds, and which of them it does. It forgets the others."""
        try:
            data = opened.map(start, stop, pieces)
        except OSError:
            return memoryview(b""), np.zeros(len(pieces), np.bool_)
        found = form.digests(data, self._starts[pieces] - start, self._lengths[pieces])
        is_sound = found == opened.entry.digests[pieces]
        if not is_sound.all():
            opened.drop(pieces[~is_sound])
        return data, is_sound

    def _assemble(self, pieces: Ints, start: int, stop: int) -> Supplied:
        """Each piece starts from the last layer that is cached or stores it whole, and takes the patches after that."""
        data = np.empty(stop - start, np.uint8).data
        lacking, disk_bytes = pieces, 0
        needs: list[tuple[Layer, Ints]] = []
        for layer in reversed(self._layers):
            found = self._borrow(layer.entry, lacking, data, start)
            lacking, disk_bytes = np.setdiff1d(lacking, found, True), disk_bytes + int(self._lengths[found].sum())
            needs.append((layer, lacking[layer.lengths[lacking] > 0]))
            lacking = lacking[layer.lengths[lacking] < self._lengths[lacking]]
            if not len(lacking):
                break
        requests = [
            (layer, wanted[first:end], low, high)
            for layer, wanted in reversed(needs)
            for first, end, low, high in runs(layer.starts[wanted], layer.lengths[wanted])
        ]
        answers = [self._fetch(*requests)] if len(requests) == 1 else gather(self._fetch, requests, WIDTH)
        if len(answers) == 1 and len(answers[0]) == len(data):
            data = answers[0]
        else:
            for (layer, wanted, low, _), answer in zip(requests, answers, strict=True):
                self._apply(layer, wanted, answer, low, data, start)
        found = form.digests(data, self._starts[pieces] - start, self._lengths[pieces])
        if len(wrong := pieces[found != self.entry.digests[pieces]]):
            blamed = next((layer for layer, wanted in needs if wrong[0] in wanted), self._layers[-1])
            raise self._damaged(blamed, f"piece {wrong[0]} does not have its digest")
        return Supplied(data, start, disk_bytes, sum(map(len, answers)))

    def _borrow(self, entry: Entry, pieces: Ints, data: memoryview, start: int) -> Ints:
        """Copies those of the pieces that the cache has in that version."""
        with self._visit.open(entry) as opened:
            if not opened or not len(pieces := pieces[opened.holds(pieces)]):
                return pieces[:0]
            source, is_sound = self._cached(opened, pieces, start, start + len(data))
        for _, _, low, high in entry.runs(pieces[is_sound]):
            _copy(data[low - start : high - start], source[low - start : high - start])
        return pieces[is_sound]

    def _fetch(self, request: tuple[Layer, Ints, int, int]) -> memoryview:
        assert self._objects
        layer, _, low, high = request
        return self._objects.get_range(layer.key, low, high)

    def _apply(self, layer: Layer, pieces: Ints, stored: memoryview, low: int, data: memoryview, start: int) -> None:
        places, lengths = self._starts[pieces] - start, self._lengths[pieces]
        offsets, counts = layer.starts[pieces] - low, layer.lengths[pieces]
        is_whole = counts == lengths
        whole = offsets[is_whole]
        for first, _, begin, end in runs(places[is_whole], lengths[is_whole]):
            _copy(data[begin:end], stored[whole[first] : whole[first] + end - begin])
        if is_whole.all():
            return
        patched = ~is_whole
        pointers = np.frombuffer(data, np.uint8).ctypes.data + places
        stretches = np.column_stack([0 * places, lengths, pointers, pointers])[patched, None]
        for piece, stretch, offset, count in zip(
            pieces[patched], stretches, offsets[patched], counts[patched], strict=True
        ):
            try:
                deltas.apply(stretch, [stored[offset : offset + count]])
            except deltas.Refused as fault:
                raise self._damaged(layer, f"the patch of piece {piece} {fault}, or its base is damaged") from None

    def _damaged(self, layer: Layer, reason: str) -> ArchiveError:
        assert self._objects
        where = f"{self._objects.url}/{layer.key}"
        return ArchiveError(f"{where} is damaged: {reason}. Restore it from a copy, or use another version.")


def _copy(target: memoryview, source: memoryview) -> None:
    """Without the GIL."""
    np.copyto(np.frombuffer(target, np.uint8), np.frombuffer(source, np.uint8))

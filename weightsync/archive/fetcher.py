"""One file of one version, a window at a time: from the cache, or from a base and the store's patches on it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from weightsync._native import copies as records
from weightsync._native import deltas, kernels
from weightsync.archive import heads
from weightsync.archive.cache import Visit
from weightsync.archive.entries import Entry, Opened, runs
from weightsync.archive.format import damaged
from weightsync.archive.heads import Digests, Ints
from weightsync.archive.objects import Objects
from weightsync.archive.parallel import gather
from weightsync.errors import ArchiveError

# Requests at once for one window, which has one for each delta and for each run of pieces.
WIDTH = 8


class Loaded(NamedTuple):
    """Bytes of weights and patches, by where they came from."""

    disk_bytes: int
    remote_bytes: int


@dataclass(frozen=True, eq=False)
class Layer:
    """What one version of a chain stores: for each piece, `lengths` bytes at `starts` in the object `key`."""

    key: str
    starts: Ints
    lengths: Ints
    digests: Digests
    """Of those bytes."""
    entry: Entry


class Span(NamedTuple):
    """A file's body from byte `start` on. Only its pieces, at `places` in `data`, may be read."""

    data: memoryview
    start: int
    places: Ints
    lengths: Ints

    @property
    def body(self) -> int:
        """The address at which the body would begin."""
        return int(np.frombuffer(self.data, np.uint8).ctypes.data) - self.start

    def digests(self) -> Digests:
        return heads.digests(self.data, self.places, self.lengths)


Use = Callable[[Span], Digests]
"""Reads a span, and gives the digests that its pieces had."""


class _Request(NamedTuple):
    layer: Layer
    pieces: Ints
    start: int
    stop: int


class Fetcher:
    """With no `objects` it is offline, and needs only the last layer. Any thread may call."""

    def __init__(self, layers: Sequence[Layer], visit: Visit, objects: Objects | None) -> None:
        self._layers, self._visit, self._objects, self._entry = layers, visit, objects, layers[-1].entry
        self._starts, self._lengths = self._entry.pieces.starts, self._entry.pieces.lengths

    def has_room(self, pieces: Ints) -> bool:
        with self._visit.open(self._entry) as opened:
            return bool(opened and opened.has_room(pieces).all())

    def feed(self, pieces: Ints, use: Use = Span.digests) -> Loaded:
        """Unless it raises, the last call of `use` had the right bytes."""
        with self._visit.open(self._entry) as opened:
            if opened and opened.holds(pieces).all() and len(self._cached(opened, pieces, use)[1]) == len(pieces):
                return Loaded(int(self._lengths[pieces].sum()), 0)
            if not self._objects:
                raise ArchiveError(f"the cache's copy of {self._layers[-1].key} is partial or damaged")
            if not opened or not opened.has_room(pieces).any():
                return self._download(pieces, use)[1]
            with self._visit.turn(self._entry.name, int(pieces[0]), int(pieces[-1])):
                span, loaded = self._download(pieces, use)
                with self._visit.forgiving():
                    opened.write(pieces[~opened.holds(pieces)], span.data, span.start)
            return loaded

    def _edges(self, pieces: Ints) -> tuple[int, int]:
        return int(self._starts[pieces[0]]), int(self._starts[pieces[-1]] + self._lengths[pieces[-1]])

    def _span(self, data: memoryview, pieces: Ints) -> Span:
        starts = self._starts[pieces]
        return Span(data, int(starts[0]), starts - starts[0], self._lengths[pieces])

    def _cached(self, opened: Opened, pieces: Ints, use: Use) -> tuple[Span, Ints]:
        """For pieces that an entry claims: their span, and those that it does hold. It forgets the others."""
        try:
            span = self._span(opened.map(*self._edges(pieces), pieces), pieces)
        except OSError:
            opened.drop(pieces)
            return self._span(memoryview(b""), pieces), pieces[:0]
        is_sound = use(span) == opened.entry.digests[pieces]
        if not is_sound.all():
            opened.drop(pieces[~is_sound])
        return span, pieces[is_sound]

    def _download(self, pieces: Ints, use: Use) -> tuple[Span, Loaded]:
        """Each piece starts from the last layer that is cached or stores it whole, and takes the patches after that."""
        start, stop = self._edges(pieces)
        span = self._span(np.empty(stop - start, np.uint8).data, pieces)
        lacking, disk_bytes, requests = pieces, 0, list[_Request]()
        for layer in reversed(self._layers):
            if len(found := self._borrow(layer.entry, lacking, span)):
                lacking, disk_bytes = np.setdiff1d(lacking, found, True), disk_bytes + int(self._lengths[found].sum())
            stored = lacking[layer.lengths[lacking] > 0]
            ranges = runs(layer.starts[stored], layer.lengths[stored])
            requests[:0] = [_Request(layer, stored[first:end], *edges) for first, end, *edges in ranges]
            if not len(lacking := lacking[layer.lengths[lacking] < self._lengths[lacking]]):
                break
        answers = [self._fetch(*requests)] if len(requests) == 1 else gather(self._fetch, requests, WIDTH)
        try:
            if len(answers) == 1 and len(answers[0]) == len(span.data):
                span = self._span(answers[0], pieces)
            else:
                for request, answer in zip(requests, answers, strict=True):
                    self._apply(request, answer, span)
            if (use(span) == self._entry.digests[pieces]).all():
                return span, Loaded(disk_bytes, sum(map(len, answers)))
        except deltas.Refused:
            pass
        raise self._blame(requests, answers)

    def _borrow(self, entry: Entry, pieces: Ints, span: Span) -> Ints:
        """Copies those of the pieces that the cache has in that version."""
        with self._visit.open(entry) as opened:
            if not opened or not len(pieces := pieces[opened.holds(pieces)]):
                return pieces[:0]

            def copy(source: Span) -> Digests:
                _, _, lows, highs = np.array(entry.runs(pieces)).T
                copies = records.contiguous(source.body + lows, span.body + lows, highs - lows)
                return heads.digests(source.data, source.places, source.lengths, copies)

            return self._cached(opened, pieces, copy)[1]

    def _fetch(self, request: _Request) -> memoryview:
        assert self._objects
        return self._objects.get_range(request.layer.key, request.start, request.stop)

    def _apply(self, request: _Request, answer: memoryview, span: Span) -> None:
        layer, pieces = request.layer, request.pieces
        pointers, lengths = span.body + self._starts[pieces], self._lengths[pieces]
        offsets, counts = layer.starts[pieces] - request.start, layer.lengths[pieces]
        is_whole = counts == lengths
        sources = np.frombuffer(answer, np.uint8).ctypes.data + offsets
        kernels.run(records.contiguous(sources[is_whole], pointers[is_whole], lengths[is_whole]))
        stretches = np.column_stack([0 * pointers, lengths, pointers, pointers])
        for row in np.flatnonzero(~is_whole).tolist():
            deltas.apply(stretches[row : row + 1], [answer[offsets[row] : offsets[row] + counts[row]]])

    def _blame(self, requests: Sequence[_Request], answers: Sequence[memoryview]) -> ArchiveError:
        """A sound patch fails on a damaged base too, so this looks for the first file whose own bytes are wrong."""
        assert self._objects
        key, reason = self._layers[-1].key, "its patches do not fit the version before it"
        for (layer, pieces, start, _), answer in zip(requests, answers, strict=True):
            found = heads.digests(answer, layer.starts[pieces] - start, layer.lengths[pieces])
            if len(wrong := pieces[found != layer.digests[pieces]]):
                key, reason = layer.key, f"piece {wrong[0]} does not have its digest"
                break
        return damaged(f"{self._objects.url}/{key}", reason)

"""The rollout's side of streams (notes.py): it applies patches, awaits dense pieces, and passes both on."""

import logging
import threading
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass, field
from functools import partial

from weightsync import notes
from weightsync.channel.station import Station
from weightsync.channel.worker import Worker
from weightsync.deltas import Patcher
from weightsync.engine import Descriptor
from weightsync.errors import TransportError
from weightsync.notes import Kind, Note
from weightsync.protocol.messages import Failure, Offer, immediate
from weightsync.rollout.modes import Memory
from weightsync.rollout.relay import Relay

logger = logging.getLogger(__name__)

# `close` waits for the patches of this many notes.
NOTES_AT_ONCE = 16


@dataclass(eq=False)
class _Stream:
    base: int
    next: int = 1
    pieces: int = 0
    unfinished: int = 1
    """Its patches and pieces, and its end."""


@dataclass(eq=False)
class _Arrival:
    """One attempt at one version."""

    offer: Offer
    target: Descriptor
    spare: Memory
    bases: dict[int, Memory]
    refuse: Callable[[Failure], None]
    streams: dict[int, _Stream] = field(default_factory=dict)
    patches: deque[tuple[_Stream, list[bytes | memoryview]]] = field(default_factory=deque)
    patchers: dict[int, Patcher] = field(default_factory=dict)


class Streams:
    """`open` and `close` are called inside `with station:`. The rest keeps off that lock, which `swap()` needs."""

    def __init__(self, station: Station, worker: Worker) -> None:
        self.moved = 0
        self.fits = True
        self._station, self._counter, self._worker = station, station.engine.counter, worker
        self._relay = Relay(station.engine)
        self._arrival: _Arrival | None = None
        self._lock = threading.Lock()
        self._storing = threading.Lock()

    def open(
        self,
        offer: Offer,
        target: Descriptor,
        spare: Memory,
        bases: dict[int, Memory],
        refuse: Callable[[Failure], None],
    ) -> None:
        """`bases` has the memories that hold whole versions. Each stream that ends adds to the version's count."""
        self.close()
        with self._lock:
            self._arrival, self.moved, self.fits = _Arrival(offer, target, spare, bases, refuse), 0, True

    def close(self) -> None:
        """Afterwards, nothing here reads or writes the memory."""
        with self._lock:
            self._arrival = None
        with self._storing:
            self._relay.stop()

    def receive(self, data: bytes) -> None:
        note = Note.decode(data)
        with self._lock:
            arrival = self._arrival
        if not note or not arrival or (note.version, note.attempt) != (arrival.offer.version, arrival.offer.attempt):
            return
        try:
            self._take(arrival, note, data)
        except TransportError as error:
            self._refuse(arrival, error)

    def _take(self, arrival: _Arrival, note: Note, data: bytes) -> None:
        stream = arrival.streams.get(note.writer)
        if note.number != (stream.next if stream else 0) or (note.kind == Kind.START) == bool(stream):
            raise TransportError(f"a note from trainer rank {note.writer} was lost")
        with self._lock:
            if self._arrival is not arrival:
                return
            self.moved += 1
            if not stream:
                base, chain = notes.decode_start(note.body)
                arrival.streams[note.writer] = _Stream(base)
                self._relay.start(arrival.target, arrival.spare, chain)
            self._relay.pass_on(data)
            if not stream:
                return
            stream.next += 1
            stream.unfinished += note.kind in (Kind.PATCH, Kind.DENSE)
            if note.kind == Kind.DENSE:  # Under the lock, or the expectation could outlive the version.
                imm = notes.piece_immediate(note.writer, stream.pieces)
                stream.pieces, landed = stream.pieces + 1, self._counter.expect(imm)
        if note.kind == Kind.PATCH:
            arrival.patches.append((stream, notes.decode_patches(note.body)))
            self._worker.submit(partial(self._apply, arrival))
        elif note.kind == Kind.DENSE:
            landed.add_done_callback(partial(self._piece_landed, arrival, stream, imm, note.body))
        else:
            self._finish(arrival, stream)

    def _piece_landed(
        self, arrival: _Arrival, stream: _Stream, imm: int, piece: bytes | memoryview, landed: Future[None]
    ) -> None:
        def forward() -> None:
            with self._storing:
                if self._arrival is arrival:
                    self._relay.forward(bytes(piece), imm)
            self._finish(arrival, stream)

        if error := landed.exception():
            self._refuse(arrival, error)
        elif self._relay.is_active:
            self._worker.submit(forward)
        else:
            self._finish(arrival, stream)

    def _apply(self, arrival: _Arrival) -> None:
        """On the worker's thread: all the patches that are waiting, since a GPU takes many at a time."""
        while arrival.patches:
            waiting = [arrival.patches.popleft() for _ in range(min(len(arrival.patches), NOTES_AT_ONCE))]
            with self._storing:
                if self._arrival is not arrival:
                    return
                try:
                    for base in {stream.base for stream, _ in waiting} if self.fits else ():
                        patches = [patch for stream, some in waiting if stream.base == base for patch in some]
                        self._patcher(arrival, base).apply(patches)
                except Exception as error:  # The streams go on, for the sake of the replicas behind this one.
                    logger.warning("version %d must be sent dense: %s", arrival.offer.version, error)
                    self.fits = False
            for stream, _ in waiting:
                self._finish(arrival, stream)

    def _patcher(self, arrival: _Arrival, base: int) -> Patcher:
        if base not in arrival.bases:
            raise TransportError(f"its patches are for version {base}, which this rank no longer holds")
        if base not in arrival.patchers:
            arrival.patchers[base] = Patcher(arrival.bases[base], arrival.spare)
        return arrival.patchers[base]

    def _finish(self, arrival: _Arrival, stream: _Stream) -> None:
        with self._lock:
            stream.unfinished -= 1
            if self._arrival is arrival:
                self.moved += 1
                if not stream.unfinished:
                    self._counter.add(immediate(arrival.offer.version))

    def _refuse(self, arrival: _Arrival, error: BaseException) -> None:
        with self._station:
            if self._arrival is arrival and not self._station.closed:
                arrival.refuse(Failure.of(error))

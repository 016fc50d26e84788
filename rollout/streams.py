"""The rollout's side of streams (deltas/notes.py): it applies patches, checks dense pieces, and passes both on."""

import logging
import threading
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass, field
from functools import partial

from weightsync.channel.station import Station
from weightsync.channel.worker import Worker
from weightsync.deltas import Patcher, notes
from weightsync.deltas.notes import Ask, Kind, Note
from weightsync.engine import Descriptor, Link
from weightsync.engine.counter import count_locally
from weightsync.engine.link import join
from weightsync.errors import TransportError
from weightsync.protocol.messages import Failure, Offer, immediate
from weightsync.rollout.modes import Memory
from weightsync.rollout.relay import Relay

logger = logging.getLogger(__name__)

# `close` waits for the patches of this many notes.
NOTES_AT_ONCE = 16
# In place of a base: the spare buffer as it is.
_LANDED = -1
_MISRELAYED = 'a relayed piece is wrong; a replica that changes its weights after a swap should use mode="copy"'


@dataclass(eq=False)
class _Stream:
    base: int
    is_relayed: bool
    next: int = 1
    pieces: int = 0
    unfinished: int = 1
    """Its patches, pieces and checks, and its end."""
    landings: list[Future[None]] = field(default_factory=list)
    """What the next check must wait for."""
    link: Link | None = None
    """To its writer, once that has asked."""


@dataclass(eq=False)
class _Arrival:
    """One attempt at one version."""

    offer: Offer
    target: Descriptor
    spare: Memory
    bases: dict[int, Memory]
    refuse: Callable[[Failure], None]
    streams: dict[int, _Stream] = field(default_factory=dict)
    pieces: deque[tuple[_Stream, bytes, int]] = field(default_factory=deque)
    """To pass on, with their immediates."""
    patches: deque[tuple[_Stream, int, list[bytes | memoryview], Ask | None]] = field(default_factory=deque)
    """To apply, with their base, and what to answer then."""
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
            streams = list(self._arrival.streams.values()) if self._arrival else []
            for stream in streams:
                stream.landings = []  # Their callbacks make a cycle, which would hold the memory.
            self._arrival = None
        with self._storing:
            self._relay.stop()
            for stream in streams:
                if stream.link:
                    stream.link.close()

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
                arrival.streams[note.writer] = _Stream(base, any(each.key == arrival.target.key for each in chain[1:]))
                self._relay.start(arrival.target, arrival.spare, chain)
            self._relay.pass_on(data)
            if not stream:
                return
            stream.next += 1
            if note.kind == Kind.CHECK and not stream.is_relayed:
                return
            stream.unfinished += note.kind != Kind.END
            if note.kind == Kind.DENSE:  # Under the lock, or the expectation could outlive the version.
                imm = notes.piece_immediate(note.writer, stream.pieces)
                stream.pieces, landed = stream.pieces + 1, self._counter.expect(imm)
        if note.kind == Kind.PATCH:
            self._queue(arrival, stream, stream.base, notes.decode_patches(note.body))
        elif note.kind == Kind.ASK:
            self._queue(arrival, stream, stream.base, [], Ask.decode(note.body))
        elif note.kind == Kind.DENSE:
            stream.landings.append(landed)
            landed.add_done_callback(partial(self._piece_landed, arrival, stream, imm, note.body))
        elif note.kind == Kind.CHECK:  # A relay may have read the pieces from weights that its user was changing.
            digests, stream.landings = notes.decode_patches(note.body), [join(stream.landings)]
            stream.landings[0].add_done_callback(partial(self._pieces_landed, arrival, stream, digests))
        else:
            self._finish(arrival, stream)

    def _piece_landed(
        self, arrival: _Arrival, stream: _Stream, imm: int, piece: bytes | memoryview, landed: Future[None]
    ) -> None:
        if error := landed.exception():
            self._refuse(arrival, error)
        elif self._relay.is_active:
            arrival.pieces.append((stream, bytes(piece), imm))
            self._worker.submit(partial(self._work, arrival))
        else:
            self._finish(arrival, stream)

    def _pieces_landed(
        self, arrival: _Arrival, stream: _Stream, digests: list[bytes | memoryview], landed: Future[None]
    ) -> None:
        if not landed.exception():
            self._queue(arrival, stream, _LANDED, digests)

    def _queue(
        self, arrival: _Arrival, stream: _Stream, base: int, patches: list[bytes | memoryview], ask: Ask | None = None
    ) -> None:
        arrival.patches.append((stream, base, patches, ask))
        self._worker.submit(partial(self._work, arrival))

    def _work(self, arrival: _Arrival) -> None:
        """On the worker's thread. Pieces are passed on first, since the rest of the chain waits for them."""
        while arrival.pieces or arrival.patches:
            with self._storing:
                if self._arrival is not arrival:
                    return
                done = self._forward(arrival) if arrival.pieces else self._apply(arrival)
            for stream, ask in done:
                if ask:
                    self._answer(arrival, stream, ask)
                self._finish(arrival, stream)

    def _forward(self, arrival: _Arrival) -> list[tuple[_Stream, Ask | None]]:
        stream, piece, imm = arrival.pieces.popleft()
        self._relay.forward(piece, imm)
        return [(stream, None)]

    def _apply(self, arrival: _Arrival) -> list[tuple[_Stream, Ask | None]]:
        """Many of the patches that are waiting, since a GPU takes many at a time."""
        waiting = [arrival.patches.popleft() for _ in range(min(len(arrival.patches), NOTES_AT_ONCE))]
        for base in {base for _, base, some, _ in waiting if some}:
            try:
                if self.fits:
                    patches = [patch for _, its_base, some, _ in waiting if its_base == base for patch in some]
                    self._patcher(arrival, base).apply(patches)
            except Exception as error:  # The streams go on, for the sake of the replicas behind this one.
                cause = f"{_MISRELAYED} ({error})" if base == _LANDED else error
                logger.warning("version %d must be sent dense: %s", arrival.offer.version, cause)
                self.fits = False
        return [(stream, ask) for stream, _, _, ask in waiting]

    def _answer(self, arrival: _Arrival, stream: _Stream, ask: Ask) -> None:
        def fail(error: BaseException | None) -> None:
            if error:
                with self._station.lock:
                    if stream.unfinished:  # A writer does not wait for the last answer, and may have gone.
                        self._refuse(arrival, TransportError(f"cannot ask a trainer rank for more patches: {error}"))

        try:
            with self._storing:
                if self._arrival is not arrival:
                    return
                stream.link = stream.link or self._station.engine.connect(ask.mailbox)
                sent = stream.link.send(ask.answer)
            sent.add_done_callback(lambda done: fail(done.exception()))
        except TransportError as error:
            fail(error)

    def _patcher(self, arrival: _Arrival, base: int) -> Patcher:
        if (memory := arrival.spare if base == _LANDED else arrival.bases.get(base)) is None:
            raise TransportError(f"its patches are for version {base}, which this rank no longer holds")
        if base not in arrival.patchers:
            arrival.patchers[base] = Patcher(memory, arrival.spare)
        return arrival.patchers[base]

    def _finish(self, arrival: _Arrival, stream: _Stream) -> None:
        with self._lock:
            stream.unfinished -= 1
            if self._arrival is arrival:
                self.moved += 1
                if not stream.unfinished:
                    count_locally(self._counter, immediate(arrival.offer.version))

    def _refuse(self, arrival: _Arrival, error: BaseException) -> None:
        with self._station:
            if self._arrival is arrival and not self._station.closed:
                arrival.refuse(Failure.of(error))

"""Streams (weightsync/deltas/notes.py) as a trainer rank sends them: one route, piece by piece, as patches or dense."""

from collections import deque
from collections.abc import Sequence
from concurrent.futures import Future
from functools import partial

from weightsync.deltas import Voucher, notes
from weightsync.deltas.notes import Ask, Kind, Note
from weightsync.engine import Batch, Descriptor, Link
from weightsync.engine.link import join
from weightsync.protocol.messages import Write
from weightsync.trainers.background import Lease
from weightsync.trainers.deltas.scans import Cut, Patches, Section

# Of a stream that asks, at most this many bytes of patches are on their way or wait to be applied.
WINDOW_BYTES = 2 << 20


class StreamRoute:
    """A route's sections on one link. A dense piece is prepared when it is first needed."""

    def __init__(self, link: Link, cut: Cut) -> None:
        self.link, self.cut, self.sections = link, cut, cut.sections
        self._batches: dict[tuple[Section, int], tuple[Batch, bytes]] = {}

    def dense(self, section: Section, index: int) -> tuple[Batch, bytes]:
        """Its batch, and what tells a relay where it lands."""
        if (section, index) not in self._batches:
            piece = section.pieces[index]
            batch = self.link.prepare(piece, owner=section, device=section.place, ordered=False)
            self._batches[section, index] = batch, notes.encode_piece(piece)
        return self._batches[section, index]


class Stream:
    """One version along a `StreamRoute`. It works on the reader's thread.

    With `ask`, it asks after each half of the window, and holds its notes back while two answers are owed.
    """

    def __init__(
        self, route: StreamRoute, writer: int, order: Write, chain: list[Descriptor], lease: Lease, ask: Ask | None
    ) -> None:
        self.nbytes = 0
        self.sent: Future[None] = Future()
        self._route, self._order, self._writer, self._chain = route, order, writer, chain
        self._notes = self._dense_pieces = 0
        self._heard = dict.fromkeys(route.sections, 0)
        self._left = sum(len(section.pieces) for section in route.sections)
        self._futures: list[Future[None]] = []
        self._backlog: deque[tuple[Section, int, Sequence[Patches]]] = deque()
        """Pieces that can be sent, with the index of the first. Unless it is empty, a step is queued."""
        self._ask, self._unasked_bytes, self._answers_owed = ask, 0, 0
        self._held: deque[Note] = deque()
        self._lease = lease
        lease.at_end(self._held.clear)
        lease.submit(self._start)

    def take_answer(self) -> None:
        """On any thread."""
        self._lease.submit(self._resume)

    def _resume(self) -> None:
        if self.sent.done():
            return
        self._answers_owed -= 1
        try:
            self._release()
        except Exception as error:
            self.sent.set_exception(error)

    def _start(self) -> None:
        for section in self._route.sections:
            if section.scan and section.reader:
                section.scan.follow(section.reader, self._lease, self._order.version, partial(self._hear, section))
            else:
                self._hear(section, [None] * len(section.pieces))

    def _hear(self, section: Section, news: Sequence[Patches] | BaseException) -> None:
        if self.sent.done() or not news:
            return
        if isinstance(news, BaseException):
            self.sent.set_exception(news)
            return
        # A chain's pieces are digested a few at a time, so that all routes move on in turn.
        voucher, first, is_idle = section.digests.voucher, self._heard[section], not self._backlog
        stride = voucher.stride if self._chain and voucher else len(news)
        self._backlog.extend((section, first + at, news[at : at + stride]) for at in range(0, len(news), stride))
        self._heard[section] += len(news)
        if is_idle:
            self._step()

    def _step(self) -> None:
        if self.sent.done():
            return
        try:
            self._send(*self._backlog.popleft())
        except Exception as error:
            self.sent.set_exception(error)
        if self._backlog:
            self._lease.submit(self._step)

    def _send(self, section: Section, first: int, found: Sequence[Patches]) -> None:
        if not self._notes:
            self._note(Kind.START, notes.encode_start(self._order.base, self._chain))
        fits = section.scan and section.scan.fits(self._order.base)
        for body in notes.encode_patches(patch for patches in found if fits for patch in patches or ()):
            if self._ask and self._unasked_bytes + len(body) > WINDOW_BYTES // 2:
                self._note(Kind.ASK, self._ask.encode())
                self._unasked_bytes = 0
            self._unasked_bytes += len(body)
            self._note(Kind.PATCH, body)
        dense = [index for index, patches in enumerate(found, first) if not fits or patches is None]
        for index in dense:
            batch, whereabouts = self._route.dense(section, index)
            self._futures.append(batch.submit(imm=notes.piece_immediate(self._writer, self._dense_pieces)))
            self._note(Kind.DENSE, whereabouts if self._chain else b"")
            self._dense_pieces += 1
            self.nbytes += batch.nbytes
        if dense and self._chain:  # After the pieces, which thus wait for no digest.
            if isinstance(section.reader, Voucher):
                digests = [patch for patches in found for patch in patches or ()]
            else:
                digests = section.digests.of(dense, self._lease)
            for body in notes.encode_patches(digests):
                self._note(Kind.CHECK, body)
        self._left -= len(found)
        if not self._left:
            self._note(Kind.END)

    def _note(self, kind: Kind, body: bytes = b"") -> None:
        self._held.append(Note(kind, self._order.attempt, self._writer, self._notes, self._order.version, body))
        self._notes += 1
        self._release()

    def _release(self) -> None:
        while self._held and self._answers_owed < 2:
            data = (note := self._held.popleft()).encode()
            if note.kind == Kind.PATCH:
                self.nbytes += len(data)
            self._answers_owed += note.kind == Kind.ASK
            self._futures.append(self._route.link.send(data))
            if note.kind == Kind.END:
                join(self._futures).add_done_callback(partial(_pass_on, self.sent))


def _pass_on(sent: Future[None], joined: Future[None]) -> None:
    """No method, since futures keep their callbacks, and the cycle would hold the baselines."""
    if error := joined.exception():
        sent.set_exception(error)
    else:
        sent.set_result(None)

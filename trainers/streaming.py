"""The trainer's side of streams (notes.py): one route, piece by piece, as patches or dense."""

from collections.abc import Sequence
from concurrent.futures import Future
from functools import partial

from weightsync import notes
from weightsync.engine import Batch, Descriptor, Link
from weightsync.engine.link import join
from weightsync.notes import Kind, Note
from weightsync.protocol.messages import Write
from weightsync.trainers.scanning import Cut, Patches, Section
from weightsync.trainers.shift import Shift


class Course:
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
    """One version along a course. It works on the shift's thread."""

    def __init__(self, course: Course, writer: int, order: Write, chain: list[Descriptor], shift: Shift) -> None:
        self.nbytes = 0
        self.sent: Future[None] = Future()
        self._course, self._order, self._writer, self._chain = course, order, writer, chain
        self._notes = self._dense_pieces = 0
        self._heard = dict.fromkeys(course.sections, 0)
        self._left = sum(len(section.pieces) for section in course.sections)
        self._futures: list[Future[None]] = []
        self._has_failed = False
        shift.submit(partial(self._start, shift))

    def _start(self, shift: Shift) -> None:
        for section in self._course.sections:
            if section.scan and section.reader:
                section.scan.follow(section.reader, shift, self._order.version, partial(self._hear, section))
            else:
                self._hear(section, [None] * len(section.pieces))

    def _hear(self, section: Section, news: Sequence[Patches] | BaseException) -> None:
        if self._has_failed or not news:
            return
        try:
            if isinstance(news, BaseException):
                raise news
            self._send(section, news)
        except Exception as error:
            self._has_failed = True
            self.sent.set_exception(error)

    def _send(self, section: Section, found: Sequence[Patches]) -> None:
        if not self._notes:
            self._note(Kind.START, notes.encode_start(self._order.base, self._chain))
        fits = section.scan and section.scan.fits(self._order.base)
        for body in notes.encode_patches(patch for patches in found if fits for patch in patches or ()):
            self.nbytes += self._note(Kind.PATCH, body)
        for index, patches in enumerate(found, self._heard[section]):
            if fits and patches is not None:
                continue
            batch, whereabouts = self._course.dense(section, index)
            self._futures.append(batch.submit(imm=notes.piece_immediate(self._writer, self._dense_pieces)))
            self._note(Kind.DENSE, whereabouts if self._chain else b"")
            self._dense_pieces += 1
            self.nbytes += batch.nbytes
        self._heard[section] += len(found)
        self._left -= len(found)
        if not self._left:
            self._note(Kind.END)
            join(self._futures).add_done_callback(self._finish)

    def _note(self, kind: Kind, body: bytes = b"") -> int:
        data = Note(kind, self._order.attempt, self._writer, self._notes, self._order.version, body).encode()
        self._notes += 1
        self._futures.append(self._course.link.send(data))
        return len(data)

    def _finish(self, joined: Future[None]) -> None:
        if error := joined.exception():
            self.sent.set_exception(error)
        else:
            self.sent.set_result(None)

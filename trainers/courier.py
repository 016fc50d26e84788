"""Sending a version along this rank's routes."""

import itertools
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from weakref import WeakValueDictionary

from weightsync.channel.station import Station
from weightsync.channel.worker import Worker
from weightsync.deltas.notes import ANSWER_PREFIX, Ask
from weightsync.engine import Link
from weightsync.errors import TransportError
from weightsync.protocol.messages import Failure, Write
from weightsync.trainers.errand import Errand
from weightsync.trainers.paths import Plain
from weightsync.trainers.placement import Placement
from weightsync.trainers.routes import Need, Replica, Routes
from weightsync.trainers.shift import Shift
from weightsync.trainers.streaming import Course, Stream

_TOO_LATE = "it joined after sync_async() had let go of the weights, and gets the next version"


@dataclass
class Tally:
    """What this rank has done in one sync."""

    sent: list[Plain | Stream] = field(default_factory=list)
    began_at: float | None = None
    ended_at: float | None = None

    @property
    def nbytes(self) -> int:
        """Not counted on completion, which a replica's acknowledgement may overtake."""
        return sum(each.nbytes for each in self.sent)


@dataclass(eq=False)
class _Write:
    replica: Replica
    errand: Errand
    links: list[Link] | None = None
    """None while it is being prepared."""


class Courier:
    """The protocol's `Writer`. Public methods are called inside `with station:`, unless they say otherwise."""

    def __init__(self, station: Station, rank: int, routes: Routes) -> None:
        self.worker = Worker("reader")
        self._station, self._rank, self._routes = station, rank, routes
        self._writes: dict[int, _Write] = {}
        """Those that have yet to end, by replica."""
        self._shift: Shift | None = None
        self._tally = Tally()
        self._tokens = itertools.count()
        self._askers: WeakValueDictionary[bytes, Stream] = WeakValueDictionary()
        """By the answer that they expect."""
        station.listen(ANSWER_PREFIX, self._take_answer)

    def close(self) -> None:
        """After the station."""
        self._writes, self._shift, self._tally = {}, None, Tally()

    def shift(self, placement: Placement) -> Shift:
        return Shift(self.worker, placement)

    @contextmanager
    def working(self, shift: Shift) -> Iterator[Tally]:
        """Around a round, and outside `with station:`."""
        self._shift, self._tally = shift, Tally()
        try:
            yield self._tally
        finally:
            shift.end()
            self._routes.end_round()

    @property
    def is_writing(self) -> bool:
        return bool(self._writes)

    def keep(self, replicas: Sequence[int]) -> None:
        for key in self._writes.keys() - set(replicas):
            self.abort(key)
        self._routes.keep(replicas)

    def write(
        self,
        order: Write,
        onward: Sequence[Write],
        done: Callable[[Failure | None], None],
        on_start: Callable[[Errand, Replica, Placement], None] | None = None,
    ) -> None:
        """`on_start` is told where the routes read, and may add steps that the write then waits for."""
        replica, shift = self._routes.replica(order.replica), self._shift
        assert shift
        plain = shift.placement

        def finish(error: Exception | None) -> None:
            del self._writes[order.replica]
            self._tally.ended_at = time.monotonic()
            done(Failure.of(error) if error else None)

        def fill(routes: list[Plain | Course]) -> None:
            assert replica.supply
            if shift.is_scanned and not (replica.supply.has_filled(shift) and _are_scanned(routes, shift)):
                raise TransportError(_TOO_LATE)
            if filled := replica.supply.fill(order.version, shift):
                errand.then(filled, lambda _: start(routes))
            else:
                start(routes)

        def start(routes: list[Plain | Course]) -> None:
            assert replica.supply
            self._routes.share_cuts(replica, order.followers)
            if on_start:
                on_start(errand, replica, replica.supply.place(plain))
            self._send(write, routes, [order, *onward], shift)

        self._cancel(order.replica)
        errand = Errand(self._station, finish)
        write = self._writes[order.replica] = _Write(replica, errand)
        # Frozen weights need only be vouched for, once the replica has them.
        need = Need(plain, order.targets, bool(onward or (order.base and plain.frozen)), bool(onward))
        if (routes := self._routes.prepared(replica, need)) is not None:
            errand.begin(partial(fill, routes))
        else:
            errand.then(self._routes.prepare(replica, need, errand), fill)

    def moved(self, replica: int) -> int | None:
        write = self._writes.get(replica)
        if not write or self.hindrance(replica):
            return 0
        if write.links is None or not self._shift:
            return None
        return sum(link.steps for link in write.links) + self._shift.steps

    def hindrance(self, replica: int) -> str | None:
        write = self._writes.get(replica)
        return write.replica.supply.hindrance if write and write.replica.supply and write.links is None else None

    def abort(self, replica: int) -> None:
        self._cancel(replica)
        self._routes.disconnect(replica)

    def _cancel(self, replica: int) -> None:
        if write := self._writes.pop(replica, None):
            write.errand.cancel()

    def _send(self, write: _Write, routes: list[Plain | Course], chain: list[Write], shift: Shift) -> None:
        write.links, tally = [route.link for route in routes], self._tally
        tally.began_at = tally.began_at or time.monotonic()
        members = write.replica.charge.result().group.members
        for rank, route in zip(write.replica.routes, routes, strict=True):
            if isinstance(route, Plain):
                tally.sent.append(route)
                write.errand.then(route.send(chain[0].version))
            else:
                targets = [each.targets[rank] for each in chain] if len(chain) > 1 else []
                # One that is written in place cannot relay. In a chain, a window would hold all to the slowest.
                ask = None if members[rank].can_relay else Ask(next(self._tokens), self._station.engine.mailbox)
                tally.sent.append(stream := Stream(route, self._rank, chain[0], targets, shift, ask))
                if ask:
                    self._askers[ask.answer] = stream
                write.errand.then(stream.sent)

    def _take_answer(self, answer: bytes) -> None:
        with self._station.lock:
            stream = self._askers.get(answer)
        if stream:
            stream.take_answer()


def _are_scanned(routes: Sequence[Plain | Course], shift: Shift) -> bool:
    return all(isinstance(each, Course) and each.cut.is_scanned(shift) for each in routes)

"""The trainers' side of `verify=True`: next to each write, a rank says what it holds of the replica's weights."""

import hashlib
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from itertools import starmap
from weakref import WeakKeyDictionary, WeakValueDictionary

from weightsync._native.copies import Copies
from weightsync._native.kernels import Digester
from weightsync.channel.station import Station
from weightsync.channel.worker import Worker
from weightsync.engine import Link
from weightsync.errors import WeightSyncError
from weightsync.manifest import Ints, Manifest
from weightsync.plan.boxes import Boxes
from weightsync.plan.parts import Part
from weightsync.protocol.messages import Failure, Write
from weightsync.trainers.background import Task
from weightsync.trainers.briefs import Briefing
from weightsync.trainers.placement import Placement
from weightsync.trainers.routes import Replica, Routes
from weightsync.trainers.writer import RouteWriter
from weightsync.verify import claims
from weightsync.verify.digests import Reader, Readings


@dataclass(eq=False)
class _Holding:
    """What this rank holds of a rollout rank's weights. Its likes in other replicas share it, and so its digests."""

    pieces: Boxes
    reading: Copies
    resolved: WeakKeyDictionary[Placement, Readings] = field(default_factory=WeakKeyDictionary)
    latest: tuple[int, Ints] | None = None

    def claims(self, version: int, placement: Placement, digester: Reader) -> Ints:
        if not self.latest or self.latest[0] != version:
            if placement not in self.resolved:
                self.resolved[placement] = Readings(*placement.resolve(self.reading))
            self.latest = version, claims.table(self.pieces, digester.run(self.resolved[placement]))
        return self.latest[1]


@dataclass(eq=False)
class _Replica:
    holdings: list[_Holding] = field(default_factory=list)
    """By rollout rank."""
    planned_for: Manifest | None = None
    links: dict[int, Link] = field(default_factory=dict)
    """To the mailboxes, by rollout rank."""


@dataclass(eq=False)
class _Claiming:
    """One version's claims, for one replica and the chain that it heads."""

    digester: Reader
    is_digesting: bool = True


Messages = list[list[bytes]]
"""For one replica, by rollout rank."""


class VerifyingWriter:
    """A `Writer` that adds claims to another's writes. Its methods are called inside `with station:`."""

    def __init__(self, station: Station, rank: int, routes: Routes, writer: RouteWriter) -> None:
        self.worker = Worker("verify")
        self._station, self._rank, self._routes, self._writer = station, rank, routes, writer
        self._replicas: dict[int, _Replica] = {}
        self._open: dict[int, _Claiming] = {}
        self._holdings: WeakValueDictionary[bytes, _Holding] = WeakValueDictionary()

    def keep(self, replicas: Sequence[int]) -> None:
        for key in self._replicas.keys() - set(replicas):
            self.abort(key)
            del self._replicas[key]
        self._writer.keep(replicas)

    def write(self, order: Write, onward: Sequence[Write], done: Callable[[Failure | None], None]) -> None:
        """Claims are small, and also come from ranks that have no stream to put them in. So they are not relayed."""
        chain = [order, *onward]
        known, *_ = [self._replicas.setdefault(each.replica, _Replica()) for each in chain]
        briefings = [self._routes.replica(each.replica).briefing for each in onward]
        this = self._open[order.replica] = _Claiming(Reader(Digester()))

        def start(task: Task, replica: Replica, placement: Placement) -> None:
            def digest(_: object = None) -> None:
                task.then(self.worker.submit(partial(self._digest, known, this, chain, placement)), send)

            def send(messages: list[Messages]) -> None:
                this.is_digesting = False
                for sent in self._send(known, replica.briefing.result(), messages[0]):
                    task.then(sent)
                for follower, briefing, its in zip(onward, briefings, messages[1:], strict=True):
                    self._station.when_done(briefing, partial(self._send_onward, follower.replica, its))

            if known.planned_for == placement.manifest:
                digest()
            else:
                part = replica.briefing.result().brief.part
                task.then(self._routes.planner.submit(partial(self._plan, known, part, placement.manifest)), digest)

        def finish(failure: Failure | None) -> None:
            self._end(order.replica)
            done(failure)

        self._writer.write(order, onward, finish, start)

    def moved(self, replica: int) -> int | None:
        """Digesting waits for nobody, so like planning it cannot stall."""
        this, moved = self._open.get(replica), self._writer.moved(replica)
        if not this or moved is None or self.hindrance(replica):
            return moved
        return None if this.is_digesting else moved + sum(link.steps for link in self._replicas[replica].links.values())

    def hindrance(self, replica: int) -> str | None:
        return self._writer.hindrance(replica)

    def abort(self, replica: int) -> None:
        self._writer.abort(replica)
        self._end(replica)
        if known := self._replicas.get(replica):
            while known.links:
                known.links.popitem()[1].close()

    def _end(self, replica: int) -> None:
        if this := self._open.pop(replica, None):
            this.digester.stop()

    def _send(self, replica: _Replica, briefing: Briefing, messages: Messages) -> list[Future[None]]:
        sent = []
        for rank, parts in enumerate(messages):
            if rank in replica.links and replica.links[rank].broken.done():
                replica.links.pop(rank).close()
            if rank not in replica.links:
                replica.links[rank] = self._station.engine.connect(briefing.group.members[rank].mailbox)
            sent += [replica.links[rank].send(part) for part in parts]
        return sent

    def _send_onward(self, replica: int, messages: Messages, briefing: Future[Briefing]) -> None:
        """Nothing that happens to it is a failure of the chain's head. The lead sees that it is late."""
        if (known := self._replicas.get(replica)) and not briefing.exception():
            with suppress(WeightSyncError):
                self._send(known, briefing.result(), messages)

    def _plan(self, replica: _Replica, part: Part, held: Manifest) -> None:
        """On the planner's thread."""
        holdings = list(starmap(partial(self._share, held), part.readings(held)))
        with self._station.lock:
            replica.holdings, replica.planned_for = holdings, held

    def _share(self, held: Manifest, pieces: Boxes, reading: Copies) -> _Holding:
        """By content, since the manifests of like replicas differ in their addresses."""
        content = b"".join(array.tobytes() for array in (pieces.shards, pieces.offsets, pieces.sizes, reading))
        # FP8 in two formats may have the same addresses, and holdings of nothing differ only in their width.
        content += f"{held.digest} {pieces.offsets.shape}".encode()
        return self._holdings.setdefault(hashlib.sha256(content).digest(), _Holding(pieces, reading))

    def _digest(self, head: _Replica, this: _Claiming, chain: list[Write], placement: Placement) -> list[Messages]:
        """On the worker's thread."""
        version = chain[0].version
        tables = [holding.claims(version, placement, this.digester) for holding in head.holdings]
        return [
            [
                claims.encode(table, key=target.key, version=version, rank=self._rank)
                for table, target in zip(tables, order.targets, strict=True)
            ]
            for order in chain
        ]

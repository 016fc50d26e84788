"""The trainers' side of `verify=True`: next to each write, a rank says what it holds of the replica's weights."""

import hashlib
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field
from functools import partial
from itertools import starmap
from typing import TypeVar
from weakref import WeakKeyDictionary, WeakValueDictionary

from weightsync import claims
from weightsync._native.copies import Copies
from weightsync._native.kernels import Digester
from weightsync.channel.station import Station
from weightsync.channel.worker import Worker
from weightsync.digests import Reader, Readings
from weightsync.engine import Descriptor, Link
from weightsync.manifest import Ints, Manifest
from weightsync.plan.boxes import Boxes
from weightsync.protocol.messages import Failure, Peer, Write
from weightsync.trainers.placement import Placement
from weightsync.trainers.routes import Routes, Survey

T = TypeVar("T")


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
    ranks: list[tuple[Peer, _Holding]] = field(default_factory=list)
    planned_for: Manifest | None = None
    links: dict[int, Link] = field(default_factory=dict)
    """To the mailboxes, by rollout rank."""


@dataclass(eq=False)
class _Testimony:
    """One version's write to one replica, and its claims."""

    version: int
    targets: Sequence[Descriptor]
    done: Callable[[Failure | None], None]
    digester: Reader
    is_digesting: bool = True
    unfinished: int = 2
    """The write, the digests, and then each message."""


class Witness:
    """A `Writer` that adds claims to another's writes. Its methods are called inside `with station:`."""

    def __init__(self, station: Station, rank: int, routes: Routes) -> None:
        self.worker = Worker("witness")
        self._station, self._rank, self._routes = station, rank, routes
        self._replicas: dict[int, _Replica] = {}
        self._open: dict[int, _Testimony] = {}
        self._holdings: WeakValueDictionary[bytes, _Holding] = WeakValueDictionary()

    def keep(self, replicas: Sequence[int]) -> None:
        for key in self._replicas.keys() - set(replicas):
            self.abort(key)
            del self._replicas[key]
        self._routes.keep(replicas)

    def write(self, order: Write, onward: Sequence[Write], done: Callable[[Failure | None], None]) -> None:
        replica = order.replica
        known = self._replicas.setdefault(replica, _Replica())
        this = self._open[replica] = _Testimony(order.version, order.targets, done, Reader(Digester()))

        def start(survey: Survey) -> None:
            def digest(_: object = None) -> None:
                self._then(replica, this, self.worker.submit(partial(self._digest, known, this, survey)), send)

            if known.planned_for == survey.placement.manifest:
                digest()
            else:
                self._then(replica, this, self._routes.planner.submit(partial(self._plan, known, survey)), digest)

        def send(messages: list[list[bytes]]) -> None:
            this.is_digesting = False
            for rank, parts in enumerate(messages):
                link = self._link(known, rank)
                this.unfinished += len(parts)
                for part in parts:
                    self._then(replica, this, link.send(part), lambda _: self._finish_one(replica, this, None))
            self._finish_one(replica, this, None)

        self._routes.write(order, onward, partial(self._finish_one, replica, this), start)

    def moved(self, replica: int) -> int | None:
        """Digesting waits for nobody, so like planning it cannot stall."""
        this, moved = self._open.get(replica), self._routes.moved(replica)
        if not this or moved is None or self.hindrance(replica):
            return moved
        return None if this.is_digesting else moved + sum(link.steps for link in self._replicas[replica].links.values())

    def hindrance(self, replica: int) -> str | None:
        return self._routes.hindrance(replica)

    def abort(self, replica: int) -> None:
        self._routes.abort(replica)
        if this := self._open.pop(replica, None):
            this.digester.stop()
        if known := self._replicas.get(replica):
            while known.links:
                known.links.popitem()[1].close()

    def _then(self, replica: int, this: _Testimony, future: Future[T], step: Callable[[T], None]) -> None:
        """Takes the next step with the future's result, unless the write has ended by then."""

        def go_on(_: object) -> None:
            if self._open.get(replica) is not this:
                return
            try:
                step(future.result())
            except Exception as error:
                self._finish_one(replica, this, Failure.of(error))

        self._station.when_done(future, go_on)

    def _finish_one(self, replica: int, this: _Testimony, failure: Failure | None) -> None:
        this.unfinished -= 1
        if self._open.get(replica) is this and (failure or not this.unfinished):
            del self._open[replica]
            this.digester.stop()
            this.done(failure)

    def _link(self, replica: _Replica, rank: int) -> Link:
        if rank in replica.links and replica.links[rank].broken.done():
            replica.links.pop(rank).close()
        if rank not in replica.links:
            replica.links[rank] = self._station.engine.connect(replica.ranks[rank][0])
        return replica.links[rank]

    def _plan(self, replica: _Replica, survey: Survey) -> None:
        """On the planner's thread."""
        part, placement, peers = survey
        holdings = starmap(partial(self._share, placement.manifest), part.readings(placement.manifest))
        ranks = list(zip(peers, holdings, strict=True))
        with self._station.lock:
            replica.ranks, replica.planned_for = ranks, placement.manifest

    def _share(self, held: Manifest, pieces: Boxes, reading: Copies) -> _Holding:
        """By content, since the manifests of like replicas differ in their addresses."""
        content = b"".join(array.tobytes() for array in (pieces.shards, pieces.offsets, pieces.sizes, reading))
        # FP8 in two formats may have the same addresses, and holdings of nothing differ only in their width.
        content += f"{held.digest} {pieces.offsets.shape}".encode()
        return self._holdings.setdefault(hashlib.sha256(content).digest(), _Holding(pieces, reading))

    def _digest(self, replica: _Replica, this: _Testimony, survey: Survey) -> list[list[bytes]]:
        """On this witness's thread: the messages for each rollout rank."""
        tables = (holding.claims(this.version, survey.placement, this.digester) for _, holding in replica.ranks)
        return [
            claims.encode(table, key=target.key, version=this.version, rank=self._rank)
            for table, target in zip(tables, this.targets, strict=True)
        ]

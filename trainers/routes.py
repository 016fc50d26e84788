"""This rank's routes to each replica: planned once, in the background, and replayed at every sync."""

import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple, TypeVar
from weakref import WeakKeyDictionary

from weightsync import plan
from weightsync._native.copies import Copies
from weightsync.channel.descriptors import LINKS_PER_ROUTE, require_links
from weightsync.channel.rendezvous import Listing
from weightsync.channel.station import Station
from weightsync.channel.worker import Worker
from weightsync.engine import Batch, Descriptor, Link, Share, split
from weightsync.errors import TransportError
from weightsync.manifest import Manifest
from weightsync.protocol.messages import Failure, Peer, immediate
from weightsync.trainers.placement import Placement
from weightsync.trainers.supply import Supplies, Supply

T = TypeVar("T")


@dataclass
class Tally:
    """What this rank has done in one sync."""

    nbytes: int = 0
    began_at: float | None = None
    ended_at: float | None = None


class Survey(NamedTuple):
    """What a write to a replica is planned from, and where it reads."""

    sources: plan.Sources
    placement: Placement
    peers: list[Peer]
    manifests: list[Manifest]


@dataclass(eq=False)
class _Path:
    """A link to one region, and the route along it, prepared for each place where the weights have been read.

    A route has a batch for the weights on the host, and one for those on each GPU. They share one count.
    """

    link: Link
    batches: WeakKeyDictionary[Placement, list[Batch]] = field(default_factory=WeakKeyDictionary)


@dataclass(eq=False)
class _Replica:
    ranks: Future[tuple[list[Peer], list[Manifest]]]
    routes: dict[int, Copies] = field(default_factory=dict)
    """By rollout rank, for those that this rank writes to."""
    supply: Supply | None = None
    """What they read."""
    paths: dict[int, dict[int, _Path]] = field(default_factory=dict)
    """By rollout rank and region key, the oldest first."""
    writing: list[Link] | None = None
    """None while the write is being prepared."""
    ticket: object = None
    """Identifies the write that may still start or finish."""


class Routes:
    """The protocol's `Writer`. Public methods are called inside `with station:`, unless they say otherwise."""

    def __init__(self, station: Station, rank: int, listing: Listing) -> None:
        self._station, self._rank, self._supplies = station, rank, Supplies(station, rank, listing)
        self.planner = Worker("planner")
        self.workers = self.planner, self._supplies.worker
        self._replicas: dict[int, _Replica] = {}
        self._placement: Placement | None = None
        self._tally = Tally()

    @contextmanager
    def reading(self, placement: Placement) -> Iterator[Tally]:
        """Around a round, and outside `with station:`. Its writes read from there."""
        self._placement, self._tally = placement, Tally()
        with self._supplies.shift():
            yield self._tally

    @property
    def is_writing(self) -> bool:
        return any(replica.ticket for replica in self._replicas.values())

    def transport(self, key: int) -> str | None:
        """What this rank reaches a replica over."""
        replica = self._replicas.get(key)
        if not replica or not replica.ranks.done() or replica.ranks.exception():
            return None
        peers = replica.ranks.result()[0]
        used = {path.link.transport for paths in replica.paths.values() for path in paths.values()}
        return "+".join(sorted(used)) or self._station.engine.transport_to(peers[0])

    def prove(self, key: int) -> tuple[int, ...]:
        """On the planner's thread: how many trainer ranks write to each of a replica's ranks."""
        peers, manifests = self._fetched(self._fetch(key))
        self._station.engine.transport_to(peers[0])
        return tuple(map(len, plan.prove(self._supplies.sources_for(manifests), manifests)))

    # ---- Writer ----

    def keep(self, replicas: Sequence[int]) -> None:
        for key in self._replicas.keys() - set(replicas):
            self.abort(key)
            del self._replicas[key]
        for key in set(replicas) - self._replicas.keys():
            self.planner.submit(partial(self._route, self._replica(key)))

    def write(
        self,
        replica: int,
        version: int,
        targets: Sequence[Descriptor],
        done: Callable[[Failure | None], None],
        on_start: Callable[[Survey], None] | None = None,
    ) -> None:
        station, known, plain = self._station, self._replica(replica), self._placement
        assert plain
        known.ticket, known.writing = (ticket := object()), None

        def finish(error: BaseException | None) -> None:
            if known.ticket is ticket:
                known.ticket, self._tally.ended_at = None, time.monotonic()
                done(Failure.of(error) if error else None)

        def after(future: Future[T], step: Callable[[T], None]) -> None:
            def go_on(_: object) -> None:
                if error := future.exception():
                    finish(error)
                elif known.ticket is ticket:
                    step(future.result())

            station.when_done(future, go_on)

        def fill(routes: list[list[Batch]]) -> None:
            assert known.supply
            if filled := known.supply.fill(version, plain):
                after(filled, lambda _: start(routes))
            else:
                start(routes)

        def start(routes: list[list[Batch]]) -> None:
            assert known.supply
            if on_start:
                on_start(Survey(known.supply.sources, known.supply.place(plain), *known.ranks.result()))
            self._submit(known, routes, version, finish)

        if (routes := self._prepared(known, plain, targets)) is not None:
            fill(routes)
        else:
            after(self.planner.submit(lambda: self._prepare(known, plain, targets, ticket)), fill)

    def moved(self, replica: int) -> int | None:
        known = self._replicas.get(replica)
        if not known or self.hindrance(replica):
            return 0
        return None if known.writing is None else sum(link.steps for link in known.writing)

    def hindrance(self, replica: int) -> str | None:
        known = self._replicas.get(replica)
        return known.supply.hindrance if known and known.supply and known.writing is None else None

    def abort(self, replica: int) -> None:
        if known := self._replicas.get(replica):
            paths, known.paths, known.ticket = known.paths, {}, None
            for path in (path for each in paths.values() for path in each.values()):
                path.link.close()

    # ---- Replaying ----

    def _prepared(
        self, replica: _Replica, placement: Placement, targets: Sequence[Descriptor]
    ) -> list[list[Batch]] | None:
        if not replica.supply or replica.supply.plain != placement.manifest:
            return None
        try:
            paths = [replica.paths[rank][targets[rank].key] for rank in replica.routes]
            return (
                None if any(path.link.broken.done() for path in paths) else [path.batches[placement] for path in paths]
            )
        except LookupError:
            return None

    def _submit(
        self, replica: _Replica, routes: list[list[Batch]], version: int, finish: Callable[[BaseException | None], None]
    ) -> None:
        replica.writing = [batches[0].link for batches in routes]
        self._tally.began_at = self._tally.began_at or time.monotonic()
        tally, left = self._tally, {batch for batches in routes for batch in batches}

        def written(batch: Batch, future: Future[None]) -> None:
            left.remove(batch)
            if future.exception() or not left:
                finish(future.exception())

        imm = immediate(version)
        for batches in routes:
            shares: Sequence[int | Share] = split(imm, len(batches)) if len(batches) > 1 else [imm]
            for batch, share in zip(batches, shares, strict=True):
                tally.nbytes += batch.nbytes
                self._station.when_done(batch.submit(imm=share), partial(written, batch))
        if not routes:
            finish(None)

    # ---- Planning, on the planner's thread ----

    def _replica(self, key: int) -> _Replica:
        known = self._replicas.get(key)
        if not known or (known.ranks.done() and known.ranks.exception()):
            known = self._replicas[key] = _Replica(self._fetch(key))
        return known

    def _fetch(self, key: int) -> Future[tuple[list[Peer], list[Manifest]]]:
        directory = self._station.directory

        def fetch() -> tuple[list[Peer], list[Manifest]]:
            group = directory.group(key)
            return group.mailboxes, directory.manifests(group)

        return self._station.store_worker.submit(fetch)

    def _fetched(self, ranks: Future[tuple[list[Peer], list[Manifest]]]) -> tuple[list[Peer], list[Manifest]]:
        try:
            return ranks.result(self._station.node.timeout_s)
        except TimeoutError:
            raise TransportError("the store does not answer, and its manifests are there") from None

    def _route(self, replica: _Replica) -> Supply:
        if not replica.supply or replica.supply.plain != self._supplies.own:
            wanted = self._fetched(replica.ranks)[1]
            supply = self._supplies.supply_for(wanted)
            by_manifest = {each: plan.route(supply.sources, self._rank, each) for each in set(wanted)}
            # Each trainer rank starts at another rollout rank, so that none has all writers at once.
            turn = self._rank % len(wanted)
            order = [*range(turn, len(wanted)), *range(turn)]
            with self._station.lock:
                replica.routes = {rank: route for rank in order if len(route := by_manifest[wanted[rank]])}
                replica.supply = supply
        return replica.supply

    def _prepare(
        self, replica: _Replica, placement: Placement, targets: Sequence[Descriptor], ticket: object
    ) -> list[list[Batch]]:
        self._supplies.follow(placement.manifest)
        supplied = self._route(replica).place(placement)
        if not replica.paths:
            require_links(self._station.engine, self._links_to_come(replica))
        batches = []
        for rank, route in replica.routes.items():
            with self._station.lock:
                if replica.ticket is not ticket:
                    return []
                path = self._path(replica.paths.setdefault(rank, {}), targets[rank])
            if placement not in path.batches:
                copies, places = supplied.resolve(route)
                path.batches[placement] = [
                    path.link.prepare(copies[rows], device=device, ordered=False) for device, rows in places.items()
                ]
            batches.append(path.batches[placement])
        return batches

    def _links_to_come(self, newcomer: _Replica) -> int:
        """With those that the replicas before it have yet to open, so that it cannot take their descriptors."""
        with self._station.lock:
            replicas = [newcomer, *(each for each in self._replicas.values() if each.paths)]
            return sum(LINKS_PER_ROUTE - len(each.paths.get(rank, ())) for each in replicas for rank in each.routes)

    def _path(self, paths: dict[int, _Path], target: Descriptor) -> _Path:
        for key in [key for key, path in paths.items() if path.link.broken.done()]:
            paths.pop(key).link.close()
        known = paths.pop(target.key, None)
        paths[target.key] = known or _Path(self._station.engine.connect(target))
        if len(paths) > LINKS_PER_ROUTE:  # A link to an older region leads nowhere.
            paths.pop(next(iter(paths))).link.close()
        return paths[target.key]

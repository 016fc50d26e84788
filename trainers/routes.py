"""This rank's routes to each replica: planned once, in the background, and replayed at every sync."""

import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple, TypeVar

from weightsync._native.copies import Copies
from weightsync.channel.descriptors import LINKS_PER_ROUTE, require_links
from weightsync.channel.rendezvous import Listing
from weightsync.channel.station import Station
from weightsync.channel.worker import Worker
from weightsync.engine import Descriptor, Link
from weightsync.errors import TransportError, WeightSyncError
from weightsync.plan.parts import Part
from weightsync.protocol.messages import Failure, Peer, Write
from weightsync.trainers.briefing import Briefer, Briefing, Charge
from weightsync.trainers.office import Case, Office
from weightsync.trainers.paths import Path, Plain
from weightsync.trainers.placement import Placement
from weightsync.trainers.scanning import Cut, Scans
from weightsync.trainers.shift import Shift
from weightsync.trainers.streaming import Course, Stream
from weightsync.trainers.supply import Supplies, Supply

T = TypeVar("T")

# Without the roster, `sync_async` takes a snapshot.
ROSTER_PATIENCE_S = 0.2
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


class Survey(NamedTuple):
    """What a write to a replica is planned from, and where it reads."""

    part: Part
    placement: Placement
    peers: list[Peer]


@dataclass(eq=False)
class _Replica:
    charge: Future[Charge]
    routes: dict[int, Copies] = field(default_factory=dict)
    """By rollout rank, for those that this rank writes to, in the order of writing."""
    supply: Supply | None = None
    """What they read."""
    cuts: dict[int, Cut] = field(default_factory=dict)
    """The last that were used, which keep their baselines alive."""
    paths: dict[int, dict[int, Path]] = field(default_factory=dict)
    """By rollout rank and region key, the oldest first."""
    writing: list[Link] | None = None
    """None while the write is being prepared."""
    ticket: object = None
    """Identifies the write that may still start or finish."""


class Routes:
    """The protocol's `Writer`. Public methods are called inside `with station:`, unless they say otherwise."""

    def __init__(self, station: Station, rank: int, listing: Listing, scans: Scans) -> None:
        self._station, self._rank = station, rank
        self._office, self._briefing = Office(station, listing), Briefing(station, rank, listing)
        self._supplies, self._scans = Supplies(station, rank, listing.own, self._briefing.neighbours), scans
        self.planner, self._reader = Worker("planner"), Worker("reader")
        self.workers = [self.planner, self._reader]
        self._replicas: dict[int, _Replica] = {}
        self._shift: Shift | None = None
        self._tally = Tally()

    def host(self, briefer: Briefer) -> None:
        """On rank 0, before any replica is known."""
        self._briefing.briefer = briefer
        self.workers.append(briefer.worker)

    def close(self) -> None:
        """After the station. Frees the baselines and the quantised copies."""
        self._replicas, self._shift, self._tally = {}, None, Tally()

    def shift(self, placement: Placement) -> Shift:
        return Shift(self._reader, placement)

    @contextmanager
    def working(self, shift: Shift) -> Iterator[Tally]:
        """Around a round, and outside `with station:`."""
        self._shift, self._tally = shift, Tally()
        try:
            yield self._tally
        finally:
            shift.end()
            self._supplies.end_round()

    def baselines(self, placement: Placement, min_replicas: int) -> list[Cut]:
        """Outside `with station:`. All routes, if each keeps a baseline and no replica is known to be without one."""
        station = self._station
        with station.lock:
            replicas = dict(self._replicas)
            paths = [path for each in replicas.values() for by_key in each.paths.values() for path in by_key.values()]
        if not paths or len(replicas) < min_replicas:
            return []
        if not all(self._scans.keeps_baseline(path.link.transport) for path in paths):
            return []
        try:
            roster = station.store_worker.submit(station.directory.roster).result(ROSTER_PATIENCE_S)
        except (WeightSyncError, TimeoutError):
            return []
        if any(entry.lead.key not in replicas for entry in roster.replicas.values()):
            return []
        return self.planner.submit(partial(self._cut_all, list(replicas.values()), placement)).result()

    @property
    def is_writing(self) -> bool:
        return any(replica.ticket for replica in self._replicas.values())

    def transport(self, key: int) -> str | None:
        """What this rank reaches a replica over."""
        replica = self._replicas.get(key)
        if not replica or not replica.charge.done() or replica.charge.exception():
            return None
        lead = replica.charge.result().group.lead
        used = {path.link.transport for paths in replica.paths.values() for path in paths.values()}
        return "+".join(sorted(used)) or self._station.engine.transport_to(lead)

    def prove(self, key: int) -> Case:
        """On the planner's thread."""
        return self._office.prove(key)

    # ---- Writer ----

    def keep(self, replicas: Sequence[int]) -> None:
        for key in self._replicas.keys() - set(replicas):
            self.abort(key)
            del self._replicas[key]
        if briefer := self._briefing.briefer:
            briefer.cases = {key: case for key, case in briefer.cases.items() if key in replicas}
        for key in set(replicas) - self._replicas.keys():
            self.planner.submit(partial(self._route, self._replica(key)))

    def write(
        self,
        order: Write,
        onward: Sequence[Write],
        done: Callable[[Failure | None], None],
        on_start: Callable[[Survey], None] | None = None,
    ) -> None:
        station, known, shift = self._station, self._replica(order.replica), self._shift
        assert shift
        known.ticket, known.writing, plain = (ticket := object()), None, shift.placement
        # Frozen weights need only be vouched for, once the replica has them.
        needs_stream = bool(onward or (order.base and plain.frozen))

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

        def fill(routes: list[Plain | Course]) -> None:
            assert known.supply
            is_scanned = all(isinstance(each, Course) and each.cut.is_scanned(shift) for each in routes)
            if shift.is_scanned and (known.supply.quantises or not is_scanned):
                finish(TransportError(_TOO_LATE))
            elif filled := known.supply.fill(order.version, plain, shift):
                after(filled, lambda _: start(routes))
            else:
                start(routes)

        def start(routes: list[Plain | Course]) -> None:
            assert known.supply
            if on_start:
                group, brief = known.charge.result()
                on_start(Survey(brief.part, known.supply.place(plain), group.mailboxes))
            self._send(known, routes, [order, *onward], shift, finish)

        if (routes := self._prepared(known, plain, order.targets, needs_stream)) is not None:
            fill(routes)
        else:
            after(self.planner.submit(partial(self._prepare, known, plain, order.targets, needs_stream, ticket)), fill)

    def moved(self, replica: int) -> int | None:
        known = self._replicas.get(replica)
        if not known or self.hindrance(replica):
            return 0
        if known.writing is None or not self._shift:
            return None
        return sum(link.steps for link in known.writing) + self._shift.steps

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
        self, replica: _Replica, placement: Placement, targets: Sequence[Descriptor], needs_stream: bool
    ) -> list[Plain | Course] | None:
        if not replica.supply or replica.supply.plain != placement.manifest:
            return None
        try:
            paths = [replica.paths[rank][targets[rank].key] for rank in replica.routes]
            if any(path.link.broken.done() for path in paths):
                return None
            return [path.prepared[placement][needs_stream or self._keeps_baseline(path)] for path in paths]
        except LookupError:
            return None

    def _keeps_baseline(self, path: Path) -> bool:
        return self._scans.keeps_baseline(path.link.transport)

    def _send(
        self,
        replica: _Replica,
        routes: list[Plain | Course],
        chain: list[Write],
        shift: Shift,
        finish: Callable[[BaseException | None], None],
    ) -> None:
        replica.writing = [route.link for route in routes]
        self._tally.began_at = self._tally.began_at or time.monotonic()
        tally, left = self._tally, len(routes)

        def written(future: Future[None]) -> None:
            nonlocal left
            left -= 1
            if future.exception() or not left:
                finish(future.exception())

        for rank, route in zip(replica.routes, routes, strict=True):
            if isinstance(route, Plain):
                tally.sent.append(route)
                self._station.when_done(route.send(chain[0].version), written)
            else:
                targets = [each.targets[rank] for each in chain] if len(chain) > 1 else []
                stream = Stream(route, self._rank, chain[0], targets, shift)
                tally.sent.append(stream)
                self._station.when_done(stream.sent, written)
        if not routes:
            finish(None)

    # ---- Planning, on the planner's thread ----

    def _replica(self, key: int) -> _Replica:
        known = self._replicas.get(key)
        if not known or (known.charge.done() and known.charge.exception()):
            known = self._replicas[key] = _Replica(self.planner.submit(partial(self._briefing.fetch, key)))
        return known

    def _route(self, replica: _Replica) -> Supply:
        if not replica.supply or replica.supply.plain != self._supplies.own:
            brief = replica.charge.result().brief
            supply = self._supplies.supply_for(brief.duty)
            routes = brief.part.routes(supply.held)
            with self._station.lock:
                replica.routes, replica.supply = routes, supply
        return replica.supply

    def _prepare(
        self, replica: _Replica, placement: Placement, targets: Sequence[Descriptor], needs_stream: bool, ticket: object
    ) -> list[Plain | Course]:
        self._supplies.follow(placement.manifest)
        supplied = self._route(replica).place(placement)
        if not replica.paths:
            require_links(self._station.engine, self._links_to_come(replica))
        routes = []
        for rank, route in replica.routes.items():
            with self._station.lock:
                if replica.ticket is not ticket:
                    return []
                path = self._path(replica.paths.setdefault(rank, {}), targets[rank])
            prepared, is_stream = path.prepared.setdefault(placement, {}), needs_stream or self._keeps_baseline(path)
            if is_stream and is_stream not in prepared:
                prepared[is_stream] = Course(path.link, self._cut(replica, rank, supplied, path.link.transport))
            elif is_stream not in prepared:
                prepared[is_stream] = Plain(path.link, route, supplied)
            routes.append(prepared[is_stream])
        return routes

    def _cut(self, replica: _Replica, rank: int, supplied: Placement, transport: str) -> Cut:
        wanted = replica.charge.result().group.members[rank].manifest
        cut = replica.cuts[rank] = self._scans.cut(replica.routes[rank], wanted, supplied, transport)
        return cut

    def _cut_all(self, replicas: Sequence[_Replica], placement: Placement) -> list[Cut]:
        """Quantising takes the other ranks, and so cannot be done ahead of the round."""
        self._supplies.follow(placement.manifest)
        if any(not each.supply or self._route(each).quantises for each in replicas):
            return []
        transport_to = self._station.engine.transport_to
        routes = [
            (each, rank, transport_to(each.charge.result().group.members[rank].mailbox))
            for each in replicas
            for rank in each.routes
        ]
        if not all(self._scans.keeps_baseline(transport) for _, _, transport in routes):
            return []
        cuts = [self._cut(each, rank, placement, transport) for each, rank, transport in routes]
        return cuts if all(cut.is_kept for cut in cuts) else []

    def _links_to_come(self, newcomer: _Replica) -> int:
        """With those that the replicas before it have yet to open, so that it cannot take their descriptors."""
        with self._station.lock:
            replicas = [newcomer, *(each for each in self._replicas.values() if each.paths)]
            return sum(LINKS_PER_ROUTE - len(each.paths.get(rank, ())) for each in replicas for rank in each.routes)

    def _path(self, paths: dict[int, Path], target: Descriptor) -> Path:
        for key in [key for key, path in paths.items() if path.link.broken.done()]:
            paths.pop(key).link.close()
        known = paths.pop(target.key, None)
        paths[target.key] = known or Path(self._station.engine.connect(target))
        if len(paths) > LINKS_PER_ROUTE:  # A link to an older region leads nowhere.
            paths.pop(next(iter(paths))).link.close()
        return paths[target.key]

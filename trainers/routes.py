"""This rank's routes to each replica: planned once, in the background, and kept ready to be replayed."""

from collections.abc import Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple

from weightsync._native.copies import Copies
from weightsync.channel.descriptors import LINKS_PER_ROUTE, require_links
from weightsync.channel.rendezvous import Listing
from weightsync.channel.station import Station
from weightsync.channel.worker import Worker
from weightsync.engine import Descriptor
from weightsync.trainers.briefing import Briefer, Briefing, Charge
from weightsync.trainers.errand import Errand
from weightsync.trainers.office import Case, Office
from weightsync.trainers.paths import Path, Plain
from weightsync.trainers.placement import Placement
from weightsync.trainers.scanning import Cut, Scans
from weightsync.trainers.streaming import Course
from weightsync.trainers.supply import Supplies, Supply


@dataclass(eq=False)
class Replica:
    charge: Future[Charge]
    routes: dict[int, Copies] = field(default_factory=dict)
    """By rollout rank, for those that this rank writes to, in the order of writing."""
    supply: Supply | None = None
    """What they read."""
    cuts: dict[int, Cut] = field(default_factory=dict)
    """The last that were used for it or for the head of its chain, which keep their baselines alive."""
    paths: dict[int, dict[int, Path]] = field(default_factory=dict)
    """By rollout rank and region key, the oldest first."""


class Need(NamedTuple):
    """What one write asks of a replica's routes."""

    placement: Placement
    targets: Sequence[Descriptor]
    is_stream: bool
    """Even where no baseline is kept."""
    is_chain: bool


class Routes:
    """Public methods are called inside `with station:`, unless they say otherwise."""

    def __init__(self, station: Station, rank: int, listing: Listing, scans: Scans) -> None:
        self.replicas: dict[int, Replica] = {}
        self.planner = Worker("planner")
        self.workers = [self.planner]
        self._station = station
        self._office, self._briefing = Office(station, listing), Briefing(station, rank, listing)
        self._supplies, self._scans = Supplies(station, rank, listing.own, self._briefing.neighbours), scans

    def host(self, briefer: Briefer) -> None:
        """On rank 0, before any replica is known."""
        self._briefing.briefer = briefer
        self.workers.append(briefer.worker)

    def close(self) -> None:
        """After the station. Frees the baselines and the quantised copies."""
        self.replicas = {}

    def end_round(self) -> None:
        """Outside `with station:`."""
        self._supplies.end_round()

    def keep(self, replicas: Sequence[int]) -> None:
        """Plans for these replicas, and drops what it has for any other."""
        for key in self.replicas.keys() - set(replicas):
            self.disconnect(key)
            del self.replicas[key]
        if briefer := self._briefing.briefer:
            briefer.cases = {key: case for key, case in briefer.cases.items() if key in replicas}
        for key in set(replicas) - self.replicas.keys():
            self.planner.submit(partial(self._route, self.replica(key)))

    def replica(self, key: int) -> Replica:
        """Asks for its brief, unless that has come or is on its way."""
        known = self.replicas.get(key)
        if not known or (known.charge.done() and known.charge.exception()):
            known = self.replicas[key] = Replica(self.planner.submit(partial(self._briefing.fetch, key)))
        return known

    def disconnect(self, key: int) -> None:
        if known := self.replicas.get(key):
            paths, known.paths = known.paths, {}
            for path in (path for each in paths.values() for path in each.values()):
                path.link.close()

    def transport(self, key: int) -> str | None:
        """What this rank reaches a replica over."""
        replica = self.replicas.get(key)
        if not replica or not replica.charge.done() or replica.charge.exception():
            return None
        lead = replica.charge.result().group.lead
        used = {path.link.transport for paths in replica.paths.values() for path in paths.values()}
        return "+".join(sorted(used)) or self._station.engine.transport_to(lead)

    def prepared(self, replica: Replica, need: Need) -> list[Plain | Course] | None:
        """For each of its routes, unless some must first be prepared."""
        if not replica.supply or replica.supply.plain != need.placement.manifest:
            return None
        try:
            paths = [replica.paths[rank][need.targets[rank].key] for rank in replica.routes]
            if any(path.link.broken.done() for path in paths):
                return None
            routes = [path.prepared[need.placement][self._is_stream(replica, path, need)] for path in paths]
        except LookupError:
            return None
        if need.is_chain and not all(isinstance(each, Course) and each.cut.can_vouch for each in routes):
            return None
        return routes

    def prepare(self, replica: Replica, need: Need, errand: Errand) -> Future[list[Plain | Course]]:
        """It opens no link once the errand has ended."""
        return self.planner.submit(partial(self._prepare, replica, need, errand))

    def share_cuts(self, head: Replica, followers: Sequence[int]) -> None:
        """So that the baselines outlast the head of a chain."""
        for key in self.replicas.keys() & followers:
            self.replicas[key].cuts.update(head.cuts)

    def _is_stream(self, replica: Replica, path: Path, need: Need) -> bool:
        return need.is_stream or self._scans.keeps_baseline(replica.charge.result().group, path.link.transport)

    # ---- On the planner's thread ----

    def prove(self, key: int) -> Case:
        return self._office.prove(key)

    def supply(self, replica: Replica, placement: Placement) -> Supply:
        """With it, the replica's routes are those for these weights."""
        self._supplies.follow(placement.manifest)
        return self._route(replica)

    def cut(self, replica: Replica, rank: int, supplied: Placement, transport: str) -> Cut:
        group = replica.charge.result().group
        wanted, baseline = group.members[rank].manifest, self._scans.keeps_baseline(group, transport)
        cut = replica.cuts[rank] = self._scans.cut(replica.routes[rank], wanted, supplied, baseline)
        return cut

    def _route(self, replica: Replica) -> Supply:
        if not replica.supply or replica.supply.plain != self._supplies.own:
            brief = replica.charge.result().brief
            supply = self._supplies.supply_for(brief.duty)
            routes = brief.part.routes(supply.held)
            with self._station.lock:
                replica.routes, replica.supply = routes, supply
        return replica.supply

    def _prepare(self, replica: Replica, need: Need, errand: Errand) -> list[Plain | Course]:
        supplied = self.supply(replica, need.placement).place(need.placement)
        if not replica.paths:
            require_links(self._station.engine, self._links_to_come(replica))
        routes = []
        for rank, route in replica.routes.items():
            with self._station.lock:
                if not errand.is_open:
                    return []
                path = self._path(replica.paths.setdefault(rank, {}), need.targets[rank])
            prepared, is_stream = path.prepared.setdefault(need.placement, {}), self._is_stream(replica, path, need)
            if is_stream and is_stream not in prepared:
                prepared[is_stream] = Course(path.link, self.cut(replica, rank, supplied, path.link.transport))
            elif is_stream not in prepared:
                prepared[is_stream] = Plain(path.link, route, supplied)
            routes.append(ready := prepared[is_stream])
            if need.is_chain and isinstance(ready, Course):
                ready.cut.prepare_to_vouch()
        return routes

    def _links_to_come(self, newcomer: Replica) -> int:
        """With those that the replicas before it have yet to open, so that it cannot take their descriptors."""
        with self._station.lock:
            replicas = [newcomer, *(each for each in self.replicas.values() if each.paths)]
            return sum(LINKS_PER_ROUTE - len(each.paths.get(rank, ())) for each in replicas for rank in each.routes)

    def _path(self, paths: dict[int, Path], target: Descriptor) -> Path:
        for key in [key for key, path in paths.items() if path.link.broken.done()]:
            paths.pop(key).link.close()
        known = paths.pop(target.key, None)
        paths[target.key] = known or Path(self._station.engine.connect(target))
        if len(paths) > LINKS_PER_ROUTE:  # A link to an older region leads nowhere.
            paths.pop(next(iter(paths))).link.close()
        return paths[target.key]

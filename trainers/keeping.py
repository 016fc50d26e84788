"""Baselines as the snapshot of `sync_async`: whether they can hold all that a round will send, and filling them."""

from collections.abc import Collection, Iterable
from dataclasses import dataclass, field
from functools import partial

from weightsync.channel.directory import Group
from weightsync.channel.station import Station
from weightsync.errors import WeightSyncError
from weightsync.trainers.placement import Placement
from weightsync.trainers.routes import Replica, Routes
from weightsync.trainers.scanning import Cut, Scans
from weightsync.trainers.shift import Shift
from weightsync.trainers.supply import Supply

# Without the roster, `sync_async` takes a snapshot.
ROSTER_PATIENCE_S = 0.2


@dataclass(eq=False)
class Keep:
    """All that the routes read, and their baselines."""

    supplies: set[Supply] = field(default_factory=set)
    cuts: set[Cut] = field(default_factory=set)

    def fill(self, shift: Shift) -> None:
        """Afterwards the weights may change."""
        shift.is_scanned = True
        # Held for the round, since a replica may leave just as one of its layout joins.
        shift.at_end(self.supplies.clear)
        shift.at_end(self.cuts.clear)
        for supply in self.supplies:
            supply.fill_alone(shift)
        for cut in self.cuts:
            cut.scan(shift)


class Keeper:
    """Its methods are called outside `with station:`."""

    def __init__(self, station: Station, routes: Routes, scans: Scans, min_replicas: int) -> None:
        self.unplannable: Collection[int] = ()
        """The keys of replicas that will never be written, and so need no snapshot."""
        self._station, self._routes, self._scans, self._min_replicas = station, routes, scans, min_replicas

    @property
    def may_keep_all(self) -> bool:
        """Whether there are replicas, and nothing is yet known of them that calls for a snapshot."""
        with self._station.lock:
            replicas = self._routes.replicas
            try:
                return bool(replicas) and all(self._may_keep(key, each) for key, each in replicas.items())
            except WeightSyncError:
                return False

    def keep(self, placement: Placement) -> Keep | None:
        """None if the next round needs a snapshot. What goes wrong here is for that round to report."""
        if not self.may_keep_all:
            return None
        station = self._station
        with station.lock:
            replicas = dict(self._routes.replicas)
        try:
            roster = station.store_worker.submit(station.directory.roster).result(ROSTER_PATIENCE_S)
            listed = {entry.lead.key for entry in roster.followers.values()}.difference(self.unplannable)
            # A newcomer may be like the others, but only rank 0 may read the list of its ranks, and has yet to tell.
            if len(listed) < self._min_replicas or not listed <= replicas.keys():
                return None
            return self._routes.planner.submit(partial(self._cut, replicas.values(), placement)).result()
        except (WeightSyncError, TimeoutError):
            return None

    def _may_keep(self, key: int, replica: Replica) -> bool:
        """Quantising that takes other ranks cannot be done ahead of the round."""
        if replica.supply and replica.supply.trades:
            return False
        transports = self._routes.transport(key)
        if transports and not self._keeps(replica.charge.result().group, transports.split("+")):
            return False
        return self._scans.is_on and all(cut.is_kept for cut in [*replica.cuts.values()])

    def _keeps(self, group: Group, transports: Iterable[str]) -> bool:
        return all(self._scans.keeps_baseline(group, each) for each in transports)

    def _cut(self, replicas: Collection[Replica], placement: Placement) -> Keep | None:
        """On the planner's thread. A replica that joins later will find the cuts of its layout scanned."""
        transport_to, keep = self._station.engine.transport_to, Keep()
        for replica in replicas:
            group = replica.charge.result().group
            keep.supplies.add(supply := self._routes.supply(replica, placement))
            transports = {rank: transport_to(group.members[rank].mailbox) for rank in replica.routes}
            if supply.trades or not self._keeps(group, transports.values()):
                return None
            supplied = supply.place(placement)
            keep.cuts.update(self._routes.cut(replica, rank, supplied, each) for rank, each in transports.items())
        return keep if all(cut.is_kept for cut in keep.cuts) else None

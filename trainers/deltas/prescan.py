"""`sync_async` without a snapshot: if the baselines can hold all that a round will send, it is scanned beforehand."""

from collections.abc import Collection, Iterable
from dataclasses import dataclass, field
from functools import partial

from weightsync.channel.directory import Group
from weightsync.channel.station import Station
from weightsync.errors import WeightSyncError
from weightsync.trainers.background import Lease
from weightsync.trainers.deltas.scans import Cut, Cutter
from weightsync.trainers.fp8.copies import Fp8Copy
from weightsync.trainers.placement import Placement
from weightsync.trainers.routes import Replica, Routes

# Without the roster, `sync_async` takes a snapshot.
ROSTER_PATIENCE_S = 0.2


@dataclass(eq=False)
class Prescan:
    """All that the routes read, and their baselines."""

    fp8_copies: set[Fp8Copy] = field(default_factory=set)
    cuts: set[Cut] = field(default_factory=set)

    def run(self, lease: Lease) -> None:
        """Afterwards the weights may change."""
        lease.is_scanned = True
        # Held for the round, since a replica may leave just as one of its layout joins.
        lease.at_end(self.fp8_copies.clear)
        lease.at_end(self.cuts.clear)
        for fp8 in self.fp8_copies:
            fp8.fill_alone(lease)
        for cut in self.cuts:
            cut.scan(lease)


class Prescanner:
    """Its methods are called outside `with station:`."""

    def __init__(self, station: Station, routes: Routes, cutter: Cutter, min_replicas: int) -> None:
        self.unplannable: Collection[int] = ()
        """The keys of replicas that will never be written, and so need no snapshot."""
        self._station, self._routes, self._cutter, self._min_replicas = station, routes, cutter, min_replicas

    @property
    def may_suffice(self) -> bool:
        """Whether there are replicas, and nothing is yet known of them that calls for a snapshot."""
        with self._station.lock:
            replicas = self._routes.replicas
            try:
                return bool(replicas) and all(self._may_suffice_for(key, each) for key, each in replicas.items())
            except WeightSyncError:
                return False

    def plan(self, placement: Placement) -> Prescan | None:
        """None if the next round needs a snapshot. What goes wrong here is for that round to report."""
        if not self.may_suffice:
            return None
        station = self._station
        with station.lock:
            replicas = dict(self._routes.replicas)
        try:
            roster = station.ask_store(station.directory.roster, ROSTER_PATIENCE_S)
            listed = {entry.lead.key for entry in roster.followers.values()}.difference(self.unplannable)
            # A newcomer may be like the others, but only rank 0 may read the list of its ranks, and has yet to tell.
            if len(listed) < self._min_replicas or not listed <= replicas.keys():
                return None
            return self._routes.planner.submit(partial(self._cut, replicas.values(), placement)).result()
        except WeightSyncError:
            return None

    def _may_suffice_for(self, key: int, replica: Replica) -> bool:
        """Quantising that takes other ranks cannot be done ahead of the round."""
        if replica.fp8 and replica.fp8.trades:
            return False
        transports = self._routes.transport(key)
        if transports and not self._keeps_baselines(replica.group, transports.split("+")):
            return False
        return self._cutter.is_on and all(cut.is_kept for cut in [*replica.cuts.values()])

    def _keeps_baselines(self, group: Group, transports: Iterable[str]) -> bool:
        return all(self._cutter.keeps_baseline(group, each) for each in transports)

    def _cut(self, replicas: Collection[Replica], placement: Placement) -> Prescan | None:
        """On the planner's thread. A replica that joins later will find the cuts of its layout scanned."""
        transport_to, prescan = self._station.engine.transport_to, Prescan()
        for replica in replicas:
            self._routes.plan(replica, placement)
            transports = {rank: transport_to(replica.group.members[rank].mailbox) for rank in replica.routes}
            if (replica.fp8 and replica.fp8.trades) or not self._keeps_baselines(replica.group, transports.values()):
                return None
            if replica.fp8:
                prescan.fp8_copies.add(replica.fp8)
            read = replica.reads(placement)
            prescan.cuts.update(self._routes.cut(replica, rank, read, each) for rank, each in transports.items())
        return prescan if all(cut.is_kept for cut in prescan.cuts) else None

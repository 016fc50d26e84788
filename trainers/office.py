"""The plans of a trainer group. Its rank 0 reads the manifests and proves each layout once, for all ranks."""

from collections.abc import Callable
from functools import cached_property
from typing import NamedTuple, TypeVar
from weakref import WeakValueDictionary

from weightsync.channel.directory import Group
from weightsync.channel.rendezvous import Listing
from weightsync.channel.station import Station
from weightsync.engine.topology.interfaces import is_on_link
from weightsync.errors import TransportError
from weightsync.manifest import Manifest
from weightsync.plan import Plan, Planner
from weightsync.protocol.delivery import Proof
from weightsync.protocol.relays import Site

T = TypeVar("T")


class Case(NamedTuple):
    """A replica, and the plan that it shares with its likes."""

    group: Group
    plan: Plan
    proof: Proof


class Office:
    """Its methods run on the planner's thread. Any rank but 0 uses it only to list the faults of a sync that failed."""

    def __init__(self, station: Station, listing: Listing) -> None:
        self._station, self._listing = station, listing
        self._plans: WeakValueDictionary[str, Plan] = WeakValueDictionary()

    def prove(self, replica: int) -> Case:
        """Raises `PlanError` with every fault."""
        group = self._group(replica)
        transport = self._station.engine.transport_to(group.lead)
        if not (plan := self._plans.get(group.layout)):
            plan = self._plans[group.layout] = self._planner.plan(self._manifests(group))
        site = None
        if transport != "shm" and all(member.can_relay for member in group.members):
            is_far = transport == "tcp" and not is_on_link(group.lead.host)
            trainers_gbps = self._listing.group.gbps(transport)
            site = Site(group.layout, group.lead.host, group.gbps(transport), trainers_gbps, is_far)
        return Case(group, plan, Proof(plan.assignment.counts, site, group.keeps_base))

    @cached_property
    def _planner(self) -> Planner:
        return Planner(self._listing.manifests or self._manifests(self._group(self._listing.entry.lead.key)))

    def _group(self, lead: int) -> Group:
        return self._read(lambda: self._station.directory.group(lead))

    def _manifests(self, group: Group) -> list[Manifest]:
        return self._read(lambda: self._station.directory.manifests(group))

    def _read(self, call: Callable[[], T]) -> T:
        try:
            return self._station.store_worker.submit(call).result(self._station.node.timeout_s)
        except TimeoutError:
            raise TransportError("the store does not answer, and its manifests are there") from None

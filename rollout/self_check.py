"""Says why a rank cannot take a version, where its peers would otherwise only wait for it and time out."""

from weightsync.channel.file_limit import LINKS_PER_ROUTE, require_links
from weightsync.channel.station import UPKEEP_S, Station
from weightsync.errors import TransportError
from weightsync.protocol.messages import Failure, Message, Order, Peer
from weightsync.protocol.node import Letter
from weightsync.protocol.replica_rank import ReplicaRank

_INTERRUPTED = Failure(
    "SyncTimeout", "its swap() was interrupted, and it has yet to take that call's version; call swap() on all ranks"
)


class SelfCheck:
    """A machine that runs before the rank's, and fails that one for as long as a cause lasts.

    There are two: too few file descriptors for the writers' links, and a version that Ctrl-C kept `swap()` from taking.
    """

    def __init__(self, station: Station, lead: Peer, rank: int, machine: ReplicaRank) -> None:
        self.was_interrupted = False
        """Whether the last `swap()` ended without a verdict."""
        self._station, self._lead, self._rank, self._machine = station, lead, rank, machine
        self._swap_meeting = 0
        self._links_wanted = self._links_allowed = 0
        self._shortage: Failure | None = None
        self._retry_at = 0.0
        self._failure: Failure | None = None

    def receive(self, sender: int, message: Message) -> None:
        if isinstance(message, Order) and sender == self._lead.key:
            self._swap_meeting = message.swap.meeting
            if (offer := message.offer) and self._rank < len(offer.counts):
                self._links_wanted = LINKS_PER_ROUTE * offer.counts[self._rank] + offer.witnesses

    def advance(self) -> list[Letter]:
        self._check_descriptors()
        # The spare buffer holds that version, and the weights change only inside `swap()`.
        owes_a_swap = self.was_interrupted and self._swap_meeting > self._machine.served.meeting
        if self._machine.failure is None or self._machine.failure is self._failure:
            self._machine.failure = self._failure = _INTERRUPTED if owes_a_swap else self._shortage
        return []

    def _check_descriptors(self) -> None:
        """Before a grant, since the writers' links can only be accepted afterwards."""
        now = self._station.node.now
        if self._links_wanted <= self._links_allowed:
            self._shortage = None
        elif now >= self._retry_at:
            try:
                require_links(self._station.engine, self._links_wanted - self._links_allowed)
                self._links_allowed, self._shortage = self._links_wanted, None
            except TransportError as error:
                self._retry_at, self._shortage = now + UPKEEP_S, Failure.of(error)

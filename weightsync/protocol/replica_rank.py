"""One rank of a replica: it opens its spare buffer when told to, counts, and asks which version to serve."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Protocol

from weightsync.engine import Descriptor
from weightsync.protocol.messages import Failure, Message, Offer, Order, Peer, Status, Swap, meets
from weightsync.protocol.node import Letter, Node

MIN_HOLD_S = 1.0
# A shortage of memory or descriptors may pass.
FENCE_RETRY_S = 1.0
# How often the lead may hear that streams are moving.
NEWS_S = 0.1

_TORN = "a transfer into the weights broke off; call swap(min_version=...) until a whole version has landed"


class Spare(Protocol):
    """The memory that versions land in. Callbacks come later, as inputs of their own."""

    @property
    def is_in_use(self) -> bool:
        """Whether the caller's kernels or the rank's own filling may still touch it. The end of that is an input."""

    @property
    def moved(self) -> int:
        """Grows while streams of the open version arrive."""

    @property
    def fits(self) -> bool:
        """Once a version has landed: whether its patches, if it had any, gave what the trainers hold."""

    def open(self, offer: Offer, count: int, landed: Callable[[Failure | None], None]) -> Descriptor:
        """Starts to count the writes of a version, and says where they go."""

    def fence(self, replaced: Callable[[Failure | None], None]) -> None:
        """Gives up memory that a writer may still reach, at once, and then finds new memory."""

    def halt(self) -> None:
        """Stops filling it from the archive."""

    def prefetch(self, offer: Offer, done: Callable[[], None]) -> None:
        """Downloads a version to the disk, if it can. The next call, or `open`, stops that."""


@dataclass(slots=True, eq=False)
class Wait:
    """A call of `swap` or `wait` that has not returned."""

    wants: int
    since: float
    timeout_s: float | None
    is_exact: bool = False
    lack: str = ""
    """What each tier lacked. The lead forgets that as soon as it has decided the meeting."""

    def is_met_by(self, version: int) -> bool:
        return meets(version, self.wants, self.is_exact)


class ReplicaRank:
    """Calls of `swap()` are meetings, numbered alike on all ranks.

    A rank whose count is not full leaves a meeting without a word, in microseconds. That is safe because it later tells
    the lead how many meetings it had left by then, and the lead swaps in none of those.
    """

    def __init__(self, node: Node, lead: Peer, rank: int, spare: Spare, *, inplace: bool, follow: bool = True) -> None:
        self.served = Swap()
        self.failure: Failure | None = None
        """Set it to take no further part."""
        self._node, self._lead, self._rank, self._spare, self._inplace = node, lead, rank, spare, inplace
        self._follow = follow
        self._order = Order()

        self._opened: Offer | None = None
        self._last_number = 0
        self._prefetching = self._prefetched = 0
        self._is_misfit = False
        self._moved, self._moved_at = 0, node.now
        self._target: Descriptor | None = None
        self._landed_after: int | None = None
        self._refusal = 0, ""
        self._fencing = False
        self._fence_failure: Failure | None = None
        self._fenced_at = 0.0

        self._meetings_left = 0
        self._meeting: Wait | None = None
        self._is_leaving = False
        """Whether the caller has been told to keep its version, and has yet to leave the meeting."""
        self._waits: list[Wait] = []
        self._claimed = 0
        """The number of the last offer that a caller has looked for, which is then held for the next `swap()`."""
        self._swapped_at = node.now
        self._swap_interval_s = 0.0

    # ---- swap() ----

    def enter(self, min_version: int | None, timeout_s: float | None, *, is_exact: bool = False) -> bool:
        """Starts a meeting, and says whether the lead must decide it. If not, it is over and nothing changes."""
        now = self._node.now
        self._swap_interval_s, self._swapped_at = now - self._swapped_at, now
        wants = min_version or 0
        if self._order.torn and min_version is not None and not is_exact:
            wants = max(wants, self.served.version + 1)
        if meets(self.served.version, wants, is_exact) and self._landed_after is None and not self._order.torn:
            self._count_meeting()
            return False
        self._meeting = Wait(wants, now, timeout_s, is_exact)
        return True

    def verdict(self) -> Swap | None:
        """What to serve after this meeting, or None while that is undecided."""
        assert self._meeting
        if self._must_swap():
            return self._order.swap
        if not self._must_keep() and not self._gives_up(self._meeting):
            return None
        self._is_leaving = True
        return self.served

    def leave(self, served: Swap) -> Failure | None:
        """Ends the meeting, with or without a verdict. Returns what `swap()` must raise."""
        meeting = self._meeting
        assert meeting
        is_agreed = served != self.served or self._must_keep()
        self.served, self._meeting, self._is_leaving = served, None, False
        self._count_meeting()
        if not self._is_met(meeting) or not is_agreed:
            return self._why_not(meeting)
        if self._is_torn():
            return Failure("TransportError", f"no weights to serve: {_TORN}")
        return None

    def _must_swap(self) -> bool:
        return self._swap_is_due() and self._order.swap.meeting <= self._meetings_left + 1

    def _must_keep(self) -> bool:
        """Whether this meeting is over, and no rank can have a new version from it."""
        meeting, number = self._meeting, self._meetings_left + 1
        assert meeting
        if self._order.decided >= number:
            return not self._must_swap()
        if self._landed_after is not None:
            return self._landed_after >= number
        # While the weights are torn, only the lead knows whether a writer was ever told of them.
        return self._is_met(meeting) or (self._has_expired(meeting) and not self._order.torn)

    def _is_met(self, wait: Wait) -> bool:
        return wait.is_met_by(self.served.version) and not (wait.is_exact and self._order.torn)

    def _gives_up(self, meeting: Wait) -> bool:
        """A lead that can be heard may still be unable to hear this rank."""
        return self._lead_is_silent() or self._has_expired(meeting, grace_s=self._node.timeout_s)

    def _count_meeting(self) -> None:
        self._meetings_left += 1
        if self._order.offer:
            self._claimed = self._order.offer.number  # It came too early for this version, so keep it for the next.

    # ---- wait() ----

    def start_wait(self, min_version: int, timeout_s: float | None) -> Wait:
        self._waits.append(Wait(min_version, self._node.now, timeout_s))
        return self._waits[-1]

    def poll_wait(self, wait: Wait) -> int | Failure | None:
        newest = max(self._order.ready, 0 if self._order.torn else self._order.swap.version)
        if newest >= wait.wants:
            return newest
        return self._why_not(wait) if self._has_expired(wait) or self._lead_is_silent() else None

    def end_wait(self, wait: Wait) -> None:
        self._waits.remove(wait)

    # ---- The machine ----

    def receive(self, sender: int, message: Message) -> None:
        if not isinstance(message, Order) or sender != self._lead.key:
            return
        if not message.offer or self._rank < len(message.offer.counts):
            if self._meeting and self._order.lack:
                self._meeting.lack = self._order.lack
            self._order = message

    def advance(self) -> Iterator[Letter]:
        offer, coming, meeting = self._order.offer, self._order.coming, self._meeting
        may_write = not self.failure and (not self._inplace or meeting is not None)
        if self._opened and not self._swap_is_due():
            landed = self._landed_after is not None or self._is_misfit
            if not offer or offer.number != self._opened.number or not (may_write or landed):
                # Closing frees the buffer. After any other failure it may be used again.
                is_closing = self.failure and self.failure.kind == "ChannelClosed"
                self._close(fence=not landed and not is_closing)
        if self._fence_failure and not self._fencing and self._node.now - self._fenced_at >= FENCE_RETRY_S:
            self._fence()
        is_free = not (self._opened or self._fencing or self._fence_failure or self._swap_is_due())
        if offer and offer.number > self._last_number and is_free and may_write and not self._spare.is_in_use:
            self._open(offer)
        if self._inplace and coming and not offer and coming.tier == "storage" and coming.version != self._prefetching:
            self._prefetching = coming.version
            self._spare.prefetch(coming, lambda: setattr(self, "_prefetched", coming.version))
        if self._opened and self._node.now - self._moved_at >= NEWS_S:
            self._moved, self._moved_at = self._spare.moved, self._node.now
        if offer and any(wait.wants <= offer.version for wait in self._waits):
            self._claimed = offer.number

        claimed = self._opened and self._claimed == self._opened.number
        yield (
            self._lead,
            Status(
                opened=self._opened.number if self._opened else 0,
                target=self._target,
                landed_after=self._landed_after,
                refusal=self._refusal,
                hold_s=max(MIN_HOLD_S, 2 * self._swap_interval_s) if claimed and self._landed_after is not None else 0,
                meeting=self._meetings_left + 1 if meeting else 0,
                wants=meeting.wants if meeting else 0,
                expired=bool(meeting and self._has_expired(meeting)),
                failure=self.failure or self._fence_failure,
                is_misfit=self._is_misfit,
                moved=self._moved,
                is_exact=bool(meeting and meeting.is_exact),
                awaited=0 if self._follow else max((wait.wants for wait in self._waits), default=0),
                prefetched=self._prefetched,
            ),
        )

    def _open(self, offer: Offer) -> None:
        def landed(failure: Failure | None) -> None:
            if self._opened is not offer:
                return
            if failure:
                self._refusal = offer.number, failure.text
                self._close(fence=True)
            elif self._spare.fits:
                self._landed_after = self._meetings_left + self._is_leaving
            else:  # It stays open, since the other ranks' streams may have yet to be passed on.
                self._is_misfit = True

        self._opened, self._last_number = offer, offer.number
        self._moved, self._moved_at = 0, self._node.now
        self._target = self._spare.open(offer, offer.counts[self._rank], landed)

    def _close(self, *, fence: bool) -> None:
        is_archived = self._opened and self._opened.is_archived
        self._opened, self._target, self._landed_after, self._is_misfit = None, None, None, False
        if is_archived:
            self._spare.halt()
        elif fence:  # Only a full count shows that every writer is finished with the buffer.
            self._fence()

    def _fence(self) -> None:
        self._fencing = True
        self._spare.fence(self._fenced)

    def _fenced(self, failure: Failure | None) -> None:
        self._fencing, self._fence_failure, self._fenced_at = False, failure, self._node.now

    def _swap_is_due(self) -> bool:
        return self._order.swap.meeting > self.served.meeting

    def _is_torn(self) -> bool:
        """Weights written in place are also unfit while they hold a version that only a later meeting will serve."""
        return self._order.torn or (self._inplace and self._swap_is_due())

    def _lead_is_silent(self) -> bool:
        return self._node.is_silent(self._lead.key)

    def _has_expired(self, wait: Wait, grace_s: float = 0.0) -> bool:
        failure, waited_s = self._order.failure, self._node.now - wait.since - grace_s
        if failure and self._is_final(failure, wait):
            return waited_s >= 0
        if wait.timeout_s is not None:
            return waited_s >= wait.timeout_s
        return failure is not None and waited_s >= self._node.timeout_s

    def _is_final(self, failure: Failure, wait: Wait) -> bool:
        coming = self._order.coming
        is_outlived = failure.kind == "ChannelClosed" and coming and wait.is_met_by(coming.version)
        return failure.kind != "SyncTimeout" and not is_outlived

    def _why_not(self, wait: Wait) -> Failure:
        order = self._order
        missed = "cannot agree on a swap" if self._is_met(wait) else f"version {wait.wants} did not arrive"
        lack = order.lack or wait.lack
        more = (f"; {lack}" if lack else "") + (f"; meanwhile {_TORN}" if self._is_torn() else "")
        if order.failure and order.failure.kind == "PlanError":
            return order.failure
        if order.failure and order.failure.kind != "SyncTimeout":
            return Failure(order.failure.kind, f"{missed}: {order.failure.text}{more}")
        if self._lead_is_silent():
            cause = f"rank 0 of this replica {self._node.describe_silence(self._lead.key)}"
        elif order.failure:
            cause = order.failure.text
        elif order.offer and order.offer.tier and (self._inplace or not order.ready):
            cause = f"version {order.offer.version} is still being loaded from {order.offer.tier}"
        elif not self._follow:
            cause = "its peers and the archive have yet to give it"
        elif order.offer and not order.ready:
            cause = f"the trainers are still writing version {order.offer.version}"
        else:
            cause = f"the trainers have sent nothing newer than version {max(order.ready, order.swap.version)}"
        return Failure("SyncTimeout", f"{missed} within {self._node.now - wait.since:.1f} s: {cause}{more}")

"""A replica's lead: it puts grants and swaps in one order, so that all ranks serve the same whole version."""

from collections.abc import Iterator, Sequence
from functools import partial

from weightsync.protocol.messages import Failure, Message, Offer, Order, Peer, Reply, Request, Status, Swap
from weightsync.protocol.node import Letter, Node, name_ranks


class ReplicaLead:
    def __init__(self, node: Node, ranks: Sequence[Peer], channel: str, *, inplace: bool) -> None:
        self.epoch = self.highest = 0
        """The newest trainer group and version that this replica has seen."""
        self.failure: Failure | None = None
        """Set it to take no further part."""
        self._node, self._ranks, self._channel, self._inplace = node, ranks, channel, inplace
        self._statuses = {peer.key: Status() for peer in ranks}
        self._request: Request | None = None
        self._superseded: Peer | None = None

        self._offer: Offer | None = None
        self._accepted = self._attempt = self._acknowledged = 0
        self._granted = self._whole = self._is_misfit = False
        self._held_since: float | None = None
        self._torn = self._was_torn = False

        self._decided = 0
        self._swap = Swap()

    @property
    def served(self) -> Swap:
        """The last swap that was decided."""
        return self._swap

    @property
    def held(self) -> int:
        """The newest version that is whole on all ranks, served or not."""
        return self._offer.version if self._offer and self._whole else self._swap.version

    def receive(self, sender: int, message: Message) -> None:
        if isinstance(message, Status) and sender in self._statuses:
            self._statuses[sender] = message
        elif isinstance(message, Request) and self._is_sound(sender, message):
            if self._is_stale(message):
                self._superseded = message.reply_to
                return
            if message.epoch != self.epoch:
                self.epoch, self._accepted, self._acknowledged = message.epoch, 0, 0
            self._request = message

    def advance(self) -> Iterator[Letter]:
        statuses = list(self._statuses.values())
        failure = self.failure or self._failure_of_ranks(statuses)
        if self._offer and not self._whole:
            self._follow_transfer(self._offer, statuses, failure)
        self._decide(statuses)
        wanted, is_held = self._wanted(), self._is_held(statuses)
        if wanted and not failure and not is_held and not self._is_busy(statuses):
            self._accept(wanted)

        offer = self._offer
        # Weights that are written in place can only become whole inside `swap()`, so an offer is the cue to call it.
        ready = offer if self._whole else (wanted or offer) if self._inplace else None
        order = Order(
            offer, ready.version if ready else 0, self._decided, self._swap, self._torn, failure or self._drought()
        )
        for peer in self._ranks:
            yield peer, order
        if self._request:
            yield self._request.reply_to, self._reply(statuses, failure)
        if self._superseded and self._node.is_silent(self._superseded.key):
            self._superseded = None
        if self._superseded:
            yield self._superseded, Reply(self.epoch, self.highest)

    # ---- Grants ----

    def _is_sound(self, sender: int, request: Request) -> bool:
        return sender == request.reply_to.key and (not request.offer or len(request.offer.counts) == len(self._ranks))

    def _is_stale(self, request: Request) -> bool:
        return request.epoch < self.epoch

    def _wanted(self) -> Offer | None:
        """The trainers' offer, if it is new."""
        request = self._request
        if not request or not request.offer or self._node.is_silent(request.reply_to.key):
            return None
        offer = request.offer
        is_retry = offer.version == self._accepted > self._swap.version and offer.attempt > self._attempt
        return offer if offer.version > self.highest or (is_retry and self._acknowledged != offer.version) else None

    def _is_held(self, statuses: Sequence[Status]) -> bool:
        """Whether the whole version must wait a little longer for its `swap()`, before a grant discards it."""
        hold_s = max(status.hold_s for status in statuses) if self._whole else 0
        if not hold_s:
            return False
        if self._held_since is None:
            self._held_since = self._node.now
        return self._node.now - self._held_since < min(hold_s, self._patience_s() / 2)

    def _is_busy(self, statuses: Sequence[Status]) -> bool:
        return self._inplace and not all(
            status.meeting > self._decided and status.wants > self._swap.version for status in statuses
        )

    def _accept(self, offer: Offer) -> None:
        self._end_offer()
        self._offer = offer
        self._accepted = self.highest = offer.version
        self._attempt, self._is_misfit = offer.attempt, False
        self._was_torn, self._torn = self._torn, self._inplace

    def _follow_transfer(self, offer: Offer, statuses: Sequence[Status], failure: Failure | None) -> None:
        assert self._request
        opened = [status for status in statuses if _has_opened(status, offer)]
        if self._has_landed(opened):
            self._whole = True
            if self._accepted == offer.version:
                self._acknowledged = offer.version
            return
        withdrawn = self._request.offer != offer or self._accepted != offer.version
        abandoned = self._node.is_silent(self._request.reply_to.key)
        spoiled = self._granted and len(opened) < len(statuses)
        self._is_misfit = self._accepted == offer.version and len(statuses) == sum(
            status.is_misfit or status.landed_after is not None for status in opened
        )
        if failure or self._is_misfit or withdrawn or abandoned or spoiled or self._is_busy(statuses):
            self._drop(unused=self._request.unused == offer.version == self._accepted)
        elif len(opened) == len(statuses):
            self._granted = True

    def _has_landed(self, opened: Sequence[Status]) -> bool:
        return sum(status.landed_after is not None for status in opened) == len(self._ranks)

    def _drop(self, *, unused: bool = False) -> None:
        if unused or not self._granted:
            self._torn = self._was_torn
        self._end_offer()

    def _end_offer(self) -> None:
        self._offer, self._granted, self._whole, self._held_since = None, False, False, None

    # ---- Swaps ----

    def _decide(self, statuses: Sequence[Status]) -> None:
        """Decides each meeting as soon as its first rank asks."""
        for asker in sorted((each for each in statuses if each.meeting), key=lambda each: each.meeting):
            if asker.meeting <= self._decided:
                continue
            offer = self._offer if self._whole else None
            # A rank that left this meeting before its count was full has kept its version, so all must.
            possible = offer and all(asker.meeting > (each.landed_after or 0) for each in statuses)
            if offer and possible and (offer.version >= asker.wants or (self._inplace and asker.expired)):
                self._swap = Swap(offer.version, offer.step, asker.meeting)
                self._decided, self._torn = asker.meeting, False
                self._end_offer()
            elif asker.expired or asker.wants <= self._swap.version:
                self._decided = asker.meeting
                if self._inplace and self._offer and not self._whole:
                    self._drop()

    # ---- What it says ----

    def _patience_s(self) -> float:
        """The shorter of this replica's timeout and the trainers'."""
        contact = self._request and self._node.contacts.get(self._request.reply_to.key)
        return contact.timeout_s if contact else self._node.timeout_s

    def _failure_of_ranks(self, statuses: Sequence[Status]) -> Failure | None:
        patience_s = self._patience_s()
        for rank, (peer, status) in enumerate(zip(self._ranks, statuses, strict=True)):
            if status.failure:
                return Failure(status.failure.kind, f"rollout rank {rank}: {status.failure.text}")
            if self._node.is_silent(peer.key, patience_s):
                return Failure("SyncTimeout", f"rollout rank {rank} has died or gone silent")
        return None

    def _drought(self) -> Failure | None:
        """Why the trainers cannot be expected to send anything."""
        if not self._request:
            return Failure(
                "SyncTimeout",
                f"no trainer has appeared on channel {self._channel!r}; "
                "check that one is running, with the same channel name and the same store or Ray namespace",
            )
        if self._request.failure:
            return self._request.failure
        if self._node.silence_s(self._request.reply_to.key) >= self._node.timeout_s:
            return Failure("SyncTimeout", f"the trainers' rank 0, at {self._request.reply_to.host}, has gone silent")
        return None

    def _reply(self, statuses: Sequence[Status], failure: Failure | None) -> Reply:
        wanted, offer = self._wanted(), self._offer
        reply = partial(Reply, self.epoch, self.highest, self._accepted, attempt=self._attempt)
        busy_for = wanted.version if wanted and self._is_busy(statuses) else 0
        if self._accepted and self._acknowledged == self._accepted:
            return reply("whole", busy_for=busy_for, failure=failure)
        if not offer or offer.version != self._accepted:
            if self._accepted and self._is_misfit:
                return reply("misfit", busy_for=busy_for, failure=failure)
            refusals = (
                f"rollout rank {rank}: {each.refusal[1]}"
                for rank, each in enumerate(statuses)
                if self._accepted and each.refusal[0] == self._accepted
            )
            return reply("dropped", detail=next(refusals, ""), busy_for=busy_for, failure=failure)
        if not self._granted:
            late = name_ranks(rank for rank, each in enumerate(statuses) if not _has_opened(each, offer))
            return reply("opening", detail=late)
        targets = tuple(each.target for each in statuses if each.target)
        return reply("granted", targets, moved=sum(each.moved for each in statuses))


def _has_opened(status: Status, offer: Offer) -> bool:
    return (status.opened, status.attempt) == (offer.version, offer.attempt)

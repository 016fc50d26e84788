"""One rank of the trainer group: it enters a round, writes where it is told to, and waits for the outcome."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Protocol

from weightsync.protocol.messages import Failure, Message, Outcome, Peer, Progress, Round, Write, clip
from weightsync.protocol.node import Letter, Node

_MAX_REASON_BYTES = 160
# A write that has moved this recently is still moving. It spans two ticks of the clock.
_MOVING_S = 0.5


class Writer(Protocol):
    """This rank's routes. Callbacks come later, as inputs of their own."""

    def keep(self, replicas: Sequence[int]) -> None:
        """Plans for these replicas, and drops what it has for any other."""

    def write(self, order: Write, onward: Sequence[Write], done: Callable[[Failure | None], None]) -> None:
        """`onward` is the rest of the chain, which the replica is told to pass the version on to."""

    def moved(self, replica: int) -> int | None:
        """A number that grows while the write makes progress, or None while it is being planned."""

    def hindrance(self, replica: int) -> str | None:
        """What a write that stands still is waiting for, if that is not the replica."""

    def abort(self, replica: int) -> None:
        """Closes the links, but keeps the plan. A write stops at once, and reads no more of the weights."""


@dataclass(slots=True)
class _Writing:
    patience_s: float
    moved: int | None
    moved_at: float
    has_followers: bool


class TrainerRank:
    def __init__(self, node: Node, lead: Peer, writer: Writer) -> None:
        self.failure: Failure | None = None
        """Set it to fail the rounds that this rank is in, or is needed for."""
        self._node, self._lead, self._writer = node, lead, writer
        self._told = Round()
        self._round = 0
        self._waiting = False
        self._step: int | None = None
        self._writing: dict[int, _Writing] = {}
        self._ended: dict[int, Failure | None] = {}
        self._orders: dict[tuple[int, int], Write] = {}
        """This round's, by replica and attempt."""
        self._attempts: dict[int, int] = {}
        """The last that was begun."""

    def enter(self, step: int | None) -> None:
        """The weights may be read from now until `leave`."""
        self._round += 1
        self._waiting, self._step, self._ended = True, step, {}
        self._orders, self._attempts = {}, {}

    def skip(self, failure: Failure) -> None:
        """Fails a round without entering it. Every call must count, or the ranks would mix their steps."""
        self._round += 1
        self.failure = failure

    def outcome(self) -> Outcome | None:
        outcome, lead = self._told.outcome, self._lead.key
        if outcome.round == self._round:
            return outcome
        if outcome.round > self._round:
            return Outcome(
                failure=Failure("SyncTimeout", "the other trainer ranks gave this sync up without this rank")
            )
        if self._node.is_silent(lead):
            return Outcome(failure=Failure("SyncTimeout", f"trainer rank 0 {self._node.describe_silence(lead)}"))
        return None

    def leave(self) -> None:
        """Ends the round, with or without an outcome."""
        outcome = self._told.outcome
        delivered = {replica for _, replica in outcome.delivered} if outcome.round == self._round else set()
        for replica in self._writing.keys() - delivered:
            self._writer.abort(replica)
        self._waiting, self._writing = False, {}

    def receive(self, sender: int, message: Message) -> None:
        if sender != self._lead.key:
            return
        if isinstance(message, Round):
            if message.replicas != self._told.replicas:
                self._writer.keep(message.replicas)
            for replica in set(message.silent).difference(self._told.silent, self._writing):
                self._writer.abort(replica)  # Its memory must not stay mapped here.
            self._told = message
        elif isinstance(message, Write) and self._waiting and message.round == self._round:
            self._orders[message.replica, message.attempt] = message
            for order in filter(self._can_start, self._orders.values()):
                self._start(order)

    def advance(self) -> Iterator[Letter]:
        for replica, writing in list(self._writing.items()):
            moved = self._writer.moved(replica)
            if moved is None or moved != writing.moved:
                writing.moved, writing.moved_at = moved, self._node.now
            elif self._node.now - writing.moved_at >= writing.patience_s:
                cause = self._writer.hindrance(replica) or "no byte has moved"
                self._end(replica, Failure("SyncTimeout", f"{cause} for {writing.patience_s:g} s"))

        ended = self._ended.items() if self._waiting else ()
        heads = {key: each for key, each in self._writing.items() if each.has_followers}
        lately = self._node.now - _MOVING_S
        yield (
            self._lead,
            Progress(
                round=self._round,
                waiting=self._waiting,
                step=self._step,
                written=tuple(replica for replica, failure in ended if not failure),
                unwritable=tuple((replica, failure) for replica, failure in ended if failure),
                failure=self.failure,
                attempts=tuple(each for each in self._attempts.items() if each[1]),
                preparing=tuple(key for key, each in heads.items() if each.moved is None),
                feeding=tuple(key for key, each in heads.items() if each.moved and each.moved_at > lately),
            ),
        )

    def _can_start(self, order: Write) -> bool:
        is_new = order.attempt > self._attempts.get(order.replica, -1) and not order.is_relayed
        return is_new and all((each, order.attempt) in self._orders for each in order.followers)

    def _start(self, order: Write) -> None:
        def done(failure: Failure | None) -> None:
            if self._writing.get(order.replica) is writing:
                self._end(order.replica, failure)

        if order.replica in self._writing:
            self._writer.abort(order.replica)
        self._ended.pop(order.replica, None)
        self._attempts[order.replica] = order.attempt
        patience_s = order.patience_s or self._node.timeout_s
        writing = self._writing[order.replica] = _Writing(patience_s, None, self._node.now, bool(order.followers))
        self._writer.write(order, [self._orders[each, order.attempt] for each in order.followers], done)

    def _end(self, replica: int, failure: Failure | None) -> None:
        del self._writing[replica]
        if failure:
            self._writer.abort(replica)
        self._ended[replica] = failure and Failure(failure.kind, clip(failure.text, _MAX_REASON_BYTES))

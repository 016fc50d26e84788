"""How the ranks of one group find each other, and take their place on the roster."""

import logging
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future, wait
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from typing import TypeVar

from pydantic import BaseModel

from weightsync.channel.directory import Directory, Group, Member, Seat
from weightsync.channel.long_wait import LongWait
from weightsync.channel.store import StoreDown
from weightsync.channel.worker import Worker
from weightsync.errors import SyncTimeout, TransportError, WeightSyncError
from weightsync.manifest import Manifest
from weightsync.protocol.messages import MAX_REPLICAS, Peer
from weightsync.protocol.node import name_ranks
from weightsync.protocol.roster import Entry, Roster

logger = logging.getLogger(__name__)

T = TypeVar("T")
Check = Callable[[Sequence[Peer]], None]
"""Raises `TransportError` unless this rank can talk to these siblings."""
# Every rank reads the call again and again, so it must not grow with the group.
_MAX_NAMED = 8
# How often a call that the store has yet to answer is looked in on.
_ANSWER_S = 1.0


class _Refusal(BaseModel):
    """Why ranks that have all answered cannot be a group."""

    text: str
    is_about_links: bool

    def error(self) -> Exception:
        return TransportError(self.text) if self.is_about_links else ValueError(self.text)


class _Call(BaseModel):
    """Rank 0's call to its siblings. They answer under its key, so answers to an earlier life are never read."""

    lead: Peer
    world_size: int
    missing: tuple[int, ...] = ()
    """The first of the ranks that have not answered."""
    absent: str = ""
    """All of them, in words."""
    refused: tuple[int, ...] = ()
    """The mailbox keys of ranks that `refusal` is for."""
    refusal: _Refusal | None = None


class _Answer(BaseModel):
    member: Member
    obstacle: str = ""
    """What keeps this rank from talking to rank 0."""


@dataclass
class Listing:
    """A group's place on the channel. Its rank 0 has all that the store holds of it, and so can put it back."""

    replica: str | None
    """Its name, or None for the trainers."""
    entry: Entry
    world_size: int
    own: Manifest
    group: Group = field(default_factory=lambda: Group(members=()))
    manifests: Sequence[Manifest] = ()
    """On the other ranks, these two are empty."""
    _is_cut_off: bool = False

    def keep_up(self, directory: Directory, change: Callable[[Roster], Roster]) -> Roster | None:
        """Changes the roster, and lists the group again if the store has lost it. None while the store is down."""

        def relist(roster: Roster) -> Roster:
            listed = roster.listing(self.replica, self.entry)
            if listed is not roster:
                directory.put_group(self.group, self.manifests)
                directory.put_seats(self.group, self.entry)
            return change(listed)

        try:
            roster = directory.update(relist)
        except WeightSyncError as error:
            if not self._is_cut_off:
                logger.warning("going on without the store: %s", error)
            self._is_cut_off = True
            return None
        if self._is_cut_off:
            logger.warning("the store is back")
        self._is_cut_off = False
        return roster

    def withdraw(self, directory: Directory) -> None:
        directory.update(lambda roster: roster.without({self.entry.lead.key}))
        directory.delete_group(self.entry.lead.key)


class Rendezvous:
    def __init__(self, directory: Directory, worker: Worker, replica: str | None, timeout_s: float) -> None:
        self._directory, self._worker, self._replica, self._timeout_s = directory, worker, replica, timeout_s
        self._key = "forming/trainers" if replica is None else f"forming/replica/{replica}"
        who = "the trainer group" if replica is None else f"replica {replica!r}"
        self._who = f"{who} on channel {directory.channel!r}"
        self._long_wait = LongWait()

    def meet(self, me: Member, manifest: Manifest, rank: int, world_size: int, check: Check) -> Listing:
        """Returns once all ranks are here and the group is on the roster.

        Listing a group supersedes the one before it, so it comes only after every rank's `check`.
        """
        if rank == 0:
            return self._lead(me, manifest, world_size, check)
        return self._follow(me, manifest, rank, world_size, check)

    def until(self, attempt: Callable[[], T | None], late: Callable[[], str] = str) -> T:
        """Repeats a call on the store's thread until it gives something. The store may not be up yet."""
        deadline, pause_s = time.monotonic() + self._timeout_s, 0.002
        running: list[Future[T | None]] = []  # At most one. A variable would be in a cycle with the error raised.
        while True:
            if not running:
                running, submitted_at = [self._worker.submit(attempt)], time.monotonic()
            try:
                if not wait(running, min(self._timeout_s, _ANSWER_S)).done:
                    cause = "the store does not answer"
                elif (result := running.pop().result()) is not None:
                    return result
                else:
                    cause = late()
            except StoreDown as error:
                cause = str(error)
            if time.monotonic() >= (submitted_at + self._timeout_s if running else deadline):
                raise SyncTimeout(f"{self._who} gave up waiting after {self._timeout_s:g} s: {cause}")
            if self._long_wait.is_due():
                logger.warning("%s is still waiting: %s", self._who, cause)
            time.sleep(pause_s)
            pause_s = min(2 * pause_s, 0.1)

    def _do(self, action: Callable[[], None]) -> None:
        def attempt() -> bool:
            action()
            return True

        self.until(attempt)

    def _lead(self, me: Member, manifest: Manifest, world_size: int, check: Check) -> Listing:
        directory, lead, answers = self._directory, me.mailbox, {0: _Answer(member=me)}

        def missing() -> tuple[int, ...]:
            return tuple(rank for rank in range(world_size) if rank not in answers)

        def gather() -> int | None:
            named, absent = missing()[:_MAX_NAMED], _absent(missing(), world_size)
            directory.set(self._key, _Call(lead=lead, world_size=world_size, missing=named, absent=absent))
            new = {rank: directory.get(f"forming/{lead.key}/{rank}", _Answer) for rank in missing()}
            answers.update((rank, answer) for rank, answer in new.items() if answer)
            return sum(map(bool, new.values())) or None

        while missing():  # Each arrival starts the timeout again.
            self.until(gather, lambda: _absent(missing(), world_size))
        group = Group(members=tuple(answers[rank].member for rank in range(world_size)))
        answers[0].obstacle = _obstacle(check, group.mailboxes[1:])
        if refusal := self._refusal(answers):
            keys = tuple(peer.key for peer in group.mailboxes)
            call = _Call(lead=lead, world_size=world_size, refused=keys, refusal=refusal)
            self._do(partial(directory.set, self._key, call))
            raise refusal.error()
        self._do(partial(directory.put_manifest, lead.key, manifest))
        manifests = self.until(partial(directory.manifests_at, lead.key, group))
        entry = self.until(partial(self._list, group, manifests))
        self._do(partial(directory.put_seats, group, entry))
        return Listing(self._replica, entry, world_size, manifest, group, manifests)

    def _refusal(self, answers: dict[int, _Answer]) -> _Refusal | None:
        terms = answers[0].member.terms
        for rank, answer in sorted(answers.items()):
            if answer.member.terms != terms:
                text = f"{self._who}: rank 0 has {terms}, but rank {rank} has {answer.member.terms}"
                return _Refusal(text=text, is_about_links=False)
            if answer.obstacle:
                return _Refusal(text=f"{self._who}: rank {rank}: {answer.obstacle}", is_about_links=True)
        return None

    def _list(self, group: Group, manifests: Sequence[Manifest]) -> Entry:
        directory, lead = self._directory, group.lead
        directory.put_group(group, manifests)
        previous: Entry | None = None

        def enter(roster: Roster) -> Roster:
            nonlocal previous
            previous = roster.entry(self._replica)
            if self._replica is not None and not previous and len(roster.replicas) >= MAX_REPLICAS:
                raise WeightSyncError(f"{self._who}: a channel has at most {MAX_REPLICAS} replicas; use another")
            follows = group.members[0].follows
            return roster.listing(self._replica, Entry(epoch=roster.mint(time.time()), lead=lead, follows=follows))

        entry = directory.update(enter).entry(self._replica)
        assert entry
        with suppress(StoreDown):
            if previous and previous.lead != lead:
                directory.delete_group(previous.lead.key)
            for rank in range(1, len(group.members)):
                directory.delete(f"forming/{lead.key}/{rank}")
            directory.delete_manifests(lead.key, group)
            directory.delete(self._key)
        return entry

    def _follow(self, me: Member, manifest: Manifest, rank: int, world_size: int, check: Check) -> Listing:
        directory = self._directory
        call: _Call | None = None
        answered: int | None = None

        def join() -> Listing | _Call | None:
            """The listing once it is there, or a call that shows progress."""
            nonlocal call, answered
            before, call = call, directory.get(self._key, _Call) or call
            if not call or call.world_size != world_size:
                return None
            if call.refusal and me.mailbox.key in call.refused:
                raise call.refusal.error()
            lead = call.lead.key
            if seat := directory.get(f"seat/{lead}/{rank}", Seat):
                return Listing(self._replica, seat.entry, world_size, manifest) if seat.key == me.mailbox.key else None
            if answered != lead:
                directory.put_manifest(lead, manifest)
                # Not raised here: the others must hear of it, and the call may be a dead rank 0's.
                directory.set(f"forming/{lead}/{rank}", _Answer(member=me, obstacle=_obstacle(check, [call.lead])))
                answered = lead
                return None
            return call if call != before else None

        def late() -> str:
            if call and call.world_size != world_size:
                return f"rank {rank} has world_size={world_size}, but the last rank 0 had {call.world_size}"
            if call and call.missing and rank not in call.missing:
                return call.absent
            return f"rank 0 did not start, or another process has joined it as rank {rank}"

        while not isinstance(joined := self.until(join, late), Listing):
            pass  # Each arrival starts the timeout again.
        return joined


def _obstacle(check: Check, siblings: Sequence[Peer]) -> str:
    try:
        check(siblings)
    except TransportError as error:
        return str(error)
    return ""


def _absent(ranks: Sequence[int], world_size: int) -> str:
    return f"{name_ranks(ranks)} of {world_size} did not join"

"""How the ranks of one group find each other, and take their place on the roster."""

import logging
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import TypeVar

from pydantic import BaseModel

from weightsync.channel.directory import Directory, Group, Member
from weightsync.channel.store import StoreDown
from weightsync.channel.worker import Worker
from weightsync.errors import SyncTimeout, WeightSyncError
from weightsync.manifest import Manifest
from weightsync.protocol.messages import MAX_REPLICAS
from weightsync.protocol.node import name_ranks
from weightsync.protocol.roster import Entry, Roster

logger = logging.getLogger(__name__)

T = TypeVar("T")


class _Call(BaseModel):
    """Rank 0's call to its siblings. They answer under its key, so answers to an earlier life are never read."""

    lead: int
    world_size: int
    missing: tuple[int, ...] = ()
    """The ranks that have not answered."""
    refused: tuple[int, ...] = ()
    """The mailbox keys of ranks that answered but cannot be a group, for the reason in `refusal`."""
    refusal: str = ""


@dataclass
class Listing:
    """All that the store holds of one group, so that rank 0 can put it back."""

    replica: str | None
    """Its name, or None for the trainers."""
    entry: Entry
    group: Group
    manifests: list[Manifest]
    _is_cut_off: bool = False

    def keep_up(self, directory: Directory, change: Callable[[Roster], Roster]) -> Roster | None:
        """Changes the roster, and lists the group again if the store has lost it. None while the store is down."""

        def relist(roster: Roster) -> Roster:
            listed = roster.listing(self.replica, self.entry)
            if listed is not roster:
                directory.put_group(self.group, self.manifests)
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

    def meet(self, me: Member, manifest: Manifest, rank: int, world_size: int) -> Listing:
        """Returns once all ranks are here and the group is on the roster."""
        return self._lead(me, manifest, world_size) if rank == 0 else self._follow(me, manifest, rank, world_size)

    def until(self, attempt: Callable[[], T | None], late: Callable[[], str] = str) -> T:
        """Repeats a call on the store's thread until it gives something. The store may not be up yet."""
        deadline, pause_s = time.monotonic() + self._timeout_s, 0.002
        while True:
            try:
                if (result := self._worker.submit(attempt).result(self._timeout_s)) is not None:
                    return result
                cause = late()
            except StoreDown as error:
                cause = str(error)
            except TimeoutError:
                cause = "the store does not answer"
            if time.monotonic() >= deadline:
                raise SyncTimeout(f"{self._who} was not complete after {self._timeout_s:g} s: {cause}")
            time.sleep(pause_s)
            pause_s = min(2 * pause_s, 0.1)

    def _do(self, action: Callable[[], None]) -> None:
        def attempt() -> bool:
            action()
            return True

        self.until(attempt)

    def _lead(self, me: Member, manifest: Manifest, world_size: int) -> Listing:
        directory, lead, members = self._directory, me.mailbox.key, {0: me}

        def missing() -> tuple[int, ...]:
            return tuple(rank for rank in range(world_size) if rank not in members)

        def gather() -> int | None:
            directory.set(self._key, _Call(lead=lead, world_size=world_size, missing=missing()))
            answers = {rank: directory.get(f"forming/{lead}/{rank}", Member) for rank in missing()}
            members.update((rank, member) for rank, member in answers.items() if member)
            return sum(map(bool, answers.values())) or None

        while missing():  # Each arrival starts the timeout again.
            self.until(gather, lambda: _absent(missing(), world_size))
        for rank, member in members.items():
            if member.terms != me.terms:
                refusal = f"{self._who}: rank 0 has {me.terms}, but rank {rank} has {member.terms}"
                keys = tuple(each.mailbox.key for each in members.values())
                call = _Call(lead=lead, world_size=world_size, refused=keys, refusal=refusal)
                self._do(partial(directory.set, self._key, call))
                raise ValueError(refusal)
        self._do(partial(directory.put_manifest, lead, manifest))
        return self.until(lambda: self._list(Group(members=tuple(members[rank] for rank in range(world_size)))))

    def _list(self, group: Group) -> Listing:
        directory, lead = self._directory, group.lead
        manifests = directory.manifests(group)
        directory.put_group(group, ())
        previous: Entry | None = None

        def enter(roster: Roster) -> Roster:
            nonlocal previous
            previous = roster.entry(self._replica)
            if self._replica is not None and not previous and len(roster.replicas) >= MAX_REPLICAS:
                raise WeightSyncError(f"{self._who}: a channel has at most {MAX_REPLICAS} replicas; use another")
            return roster.listing(self._replica, Entry(epoch=roster.mint(time.time()), lead=lead))

        entry = directory.update(enter).entry(self._replica)
        assert entry
        with suppress(StoreDown):
            if previous and previous.lead != lead:
                directory.delete_group(previous.lead.key)
            for rank in range(1, len(group.members)):
                directory.delete(f"forming/{lead.key}/{rank}")
            directory.delete(self._key)
        return Listing(self._replica, entry, group, manifests)

    def _follow(self, me: Member, manifest: Manifest, rank: int, world_size: int) -> Listing:
        directory = self._directory
        call: _Call | None = None
        answered: int | None = None

        def join() -> Listing | _Call | None:
            """The listing once it is there, or a call that shows progress."""
            nonlocal call, answered
            before, call = call, directory.get(self._key, _Call) or call
            if not call or call.world_size != world_size:
                return None
            if me.mailbox.key in call.refused:
                raise ValueError(call.refusal)
            entry = directory.roster().entry(self._replica)
            if entry and entry.lead.key == call.lead:
                group = directory.group(call.lead)
                return Listing(self._replica, entry, group, directory.manifests(group)) if me in group.members else None
            if answered != call.lead:
                directory.put_manifest(call.lead, manifest)
                directory.set(f"forming/{call.lead}/{rank}", me)
                answered = call.lead
                return None
            return call if call != before else None

        def late() -> str:
            if call and call.world_size != world_size:
                return f"rank {rank} has world_size={world_size}, but the last rank 0 had {call.world_size}"
            if call and call.missing and rank not in call.missing:
                return _absent(call.missing, world_size)
            return f"rank 0 did not start, or another process has joined it as rank {rank}"

        while not isinstance(joined := self.until(join, late), Listing):
            pass  # Each arrival starts the timeout again.
        return joined


def _absent(ranks: Sequence[int], world_size: int) -> str:
    return f"{name_ranks(ranks)} of {world_size} did not join"

"""A replica, whose ranks drive the protocol as `Receiver` does."""

import itertools
from contextlib import suppress
from dataclasses import dataclass
from functools import partial

from tests.simulator.loads import Finder
from tests.simulator.memory import Memory
from tests.simulator.process import Interrupted, Process
from tests.simulator.referee import require
from weightsync.protocol.messages import Failure, Request
from weightsync.protocol.replica_lead import ReplicaLead
from weightsync.protocol.replica_rank import ReplicaRank


@dataclass(frozen=True)
class Call:
    """One meeting's arguments, which all ranks share, and when the first rank comes to it."""

    at: float
    min_version: int | None
    timeout_s: float | None
    is_exact: bool = False


@dataclass(eq=False)
class _Deadline:
    what: str
    timeout_s: float | None
    since: float


class Replica:
    def __init__(
        self,
        world,
        name,
        *,
        size=1,
        mode="flip",
        shm=True,
        striped=True,
        host=None,
        timeout_s=4.0,
        pause_s=0.3,
        whimsical=False,
        archive=False,
        follow=True,
    ):
        self.name, self.mode, self.inplace, self.pause_s = name, mode, mode == "inplace", pause_s
        self.is_mapped, self.is_striped = shm and not self.inplace, striped
        self.can_relay, self.layout, self.host = not (shm or self.inplace), f"{size} {striped}", host or name
        self.is_whimsical = whimsical
        """Whether its caller varies its arguments, and also calls `wait()`."""
        self.has_archive, self.follows = archive, follow
        self.pin = None
        """If it does not follow: the version that its caller asks for. Otherwise that is any recent one."""
        self._world, self._clock, self._calls = world, world.clock, []
        self._life = f"{name}.{len(world.replicas)}"
        self.ranks = [Rollout(world, self, rank, timeout_s) for rank in range(size)]
        self.entry = world.store.enter(name, self.ranks[0].node.me, follows=follow)
        for rank in self.ranks:
            rank.start() if self.entry else rank.kill()

    def __repr__(self):
        return self._life

    @property
    def is_whole(self):
        return all(rank.is_alive for rank in self.ranks) and not self.ranks[0].lead.failure

    def serves(self, version):
        return all(rank.version == version for rank in self.ranks)

    def call(self, meeting, served):
        """The first rank to get here chooses. No barrier holds it back, so ranks drift many meetings apart."""
        if meeting > len(self._calls):
            choice, at = self._clock.random.choice, self._clock.now + self.pause_s * self._clock.spread(0.5, 1.5)
            min_version, timeout_s = served + 1 if self.inplace else None, 3 if self.inplace else None
            if self.is_whimsical:
                min_version = choice([min_version] * 4 + [None, served, served + 1, served + 2])
                timeout_s = choice([None, 0, self._clock.spread(1e-3, 3), self._clock.spread(0.3, 3)])
            is_exact = not self.follows and bool(self.pin or not self.is_whimsical or self._clock.chance(0.7))
            if is_exact:
                min_version = self.pin or max(self._world.store.roster.version - choice([0, 0, 1, 1, 2, 5]), 1)
            self._calls.append(Call(at, min_version, timeout_s, is_exact))
        return self._calls[meeting - 1]


class Rollout(Process):
    def __init__(self, world, replica, rank, timeout_s):
        super().__init__(world, f"{replica}/{rank}", timeout_s)
        self.replica, self.rank = replica, rank
        self.memory = Memory(self, replica.mode)
        self.version = 0
        self.lead = self.finder = None
        self._is_serving = True
        self._deadlines = []
        self._distractions = 0

    def start(self):
        replica = self.replica
        terms = {"inplace": replica.inplace, "follow": replica.follows}
        self.machine = ReplicaRank(self.node, replica.entry.lead, self.rank, self.memory, **terms)
        self.node.machines = [self.machine]
        if self.rank == 0:
            peers = [rank.node.me for rank in replica.ranks]
            self.finder = Finder(self)
            self.lead = ReplicaLead(self.node, peers, "policy", self.finder, **terms)
            self.node.machines += [self.lead, _Witness(self)]
            self.keep_up(self._keep_up)
        self.spawn(self._serve())
        if replica.is_whimsical and self.clock.chance(0.3):
            self.spawn(self._watch())

    def close(self):
        self.machine.failure = Failure("ChannelClosed", "its Receiver has been closed")
        self.node.step()
        if self.lead:
            self.world.store.withdraw(self.node.me.key)
        self.kill()

    def dawdle(self):
        """Keeps its caller from calling `swap()`. Returns what lets it go on."""
        self._distractions += 1

        def go_on():
            self._distractions -= 1

        return go_on

    def check_weights(self):
        if self._is_serving and self.is_alive:
            self.world.referee.serving(self)

    def check_deadlines(self):
        """Without a timeout, a call may wait for as long as a trainer lives, and then try the other tiers.

        Agreeing to give up takes time too.
        """
        now, has_trainer = self.node.now, any(group.ranks[0].is_alive for group in self.world.groups)
        for each in self._deadlines:
            if each.timeout_s is None and has_trainer:
                each.since = now
            allowed_s = (2 * self.node.timeout_s if each.timeout_s is None else each.timeout_s) + self.node.timeout_s
            require(now - each.since <= allowed_s + 2 * self.node.beat_s, "deadline", f"{self} hangs in {each.what}")

    # ---- The callers ----

    def _serve(self):
        for meeting in itertools.count(1):
            call = self.replica.call(meeting, self.version)
            yield max(call.at - self.clock.now, 0) + self.clock.spread(1e-4, 2e-2)
            while self._distractions:
                yield 0.2
            self.log(f"calls swap({call.min_version}, timeout={call.timeout_s}) number {meeting}")
            before, self._is_serving = self.version, not self.replica.inplace
            with suppress(Interrupted):
                failure = yield from self._swap(call)
                self.log(f"swap() ends with {failure or self.version}")
                if not failure:
                    self._is_serving = True
                    self.world.referee.swapped(self, meeting, before, call)

    def _swap(self, call):
        machine = self.machine
        if not machine.enter(call.min_version, call.timeout_s, is_exact=call.is_exact):
            return None
        served = machine.served
        try:
            verdict = yield from self._until("swap()", machine.verdict, call.timeout_s)
            self.node.step()
            yield self.clock.spread(1e-5, 2e-2)  # The lock is not held between the verdict and leaving.
            if verdict != served:
                self.memory.swap()
                served, self.version = verdict, verdict.version
                self.check_weights()
        finally:
            failure = machine.leave(served)
            self.node.step()
        return failure

    def _watch(self):
        while True:
            yield self.clock.spread(0.1, 3)
            wants, timeout_s = self.version + 1, self.clock.random.choice([None, self.clock.spread(1e-3, 3)])
            wait = self.machine.start_wait(wants, timeout_s)
            with suppress(Interrupted):
                result = yield from self._until("wait()", partial(self.machine.poll_wait, wait), timeout_s)
                self.log(f"wait({wants}) ends with {result}")
                if not isinstance(result, Failure):
                    require(result >= wants, "rising", f"{self} waited for {wants}, and got {result}")
                    held = (any(version == result for version, *_ in each.memory.held) for each in self.replica.ranks)
                    require(self.replica.inplace or all(held), "delivered", f"{self} was told that {result} is whole")
            self.machine.end_wait(wait)
            self.node.step()

    def _until(self, what, poll, timeout_s):
        self._deadlines.append(deadline := _Deadline(what, timeout_s, self.node.now))
        try:
            return (yield from self.until(poll, timeout_s))
        finally:
            self._deadlines.remove(deadline)

    def _keep_up(self):
        lead, name, entry = self.lead, self.replica.name, self.replica.entry
        if lead.failure:
            return
        store = self.world.store
        roster = yield from store.keep_up(self, name, entry, lambda each: each.knowing(lead.epoch, lead.highest))
        if roster and roster.entry(name) != entry:
            self.input(setattr, lead, "failure", Failure("Superseded", f"a newer replica has taken the name {name!r}"))


class _Witness:
    """A machine that says nothing, and tells the referee whose offers its replica's lead accepts."""

    def __init__(self, rank):
        self._rank, self._referee = rank, rank.world.referee
        self._offerers = {}
        self._highest = 0

    def receive(self, sender, message):
        if isinstance(message, Request):
            self._referee.heard(self._rank.replica, message.epoch)
            if message.offer:
                version = message.offer.version
                self._offerers[version] = max(message.epoch, self._offerers.get(version, 0))

    def advance(self):
        if self._rank.lead._taken != self._highest:
            self._highest = self._rank.lead._taken
            self._referee.offered(self._rank.replica, self._offerers[self._highest])
        return ()

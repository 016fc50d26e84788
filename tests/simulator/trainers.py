"""A trainer group, whose ranks drive the protocol as `Sender` and `Coordinator` do."""

from collections import Counter, defaultdict
from dataclasses import dataclass

from tests.simulator.cells import Content, cells_of
from tests.simulator.loads import Label
from tests.simulator.process import Interrupted, Process
from tests.simulator.referee import require
from tests.simulator.writer import Writer
from weightsync.protocol.delivery import Proof
from weightsync.protocol.messages import Failure, Outcome
from weightsync.protocol.relays import Site
from weightsync.protocol.trainer_lead import TrainerLead
from weightsync.protocol.trainer_rank import TrainerRank

# The store, joining, planning, the grant, the write and the count can each take one, though no run has them all.
TIMEOUTS_PER_SYNC = 6


@dataclass(frozen=True)
class Sync:
    outcome: Outcome
    seconds: float
    """Since the last rank called it."""

    @property
    def delivered(self):
        return {name for name, _ in self.outcome.delivered}


class Trainers:
    def __init__(
        self, world, name, *, size=1, min_replicas=1, timeout_s=4.0, pause_s=0.5, delta=False, dense_share=0, chains=1
    ):
        self.name, self.min_replicas, self.pause_s = name, min_replicas, pause_s
        self.delta, self.dense_share = delta, dense_share
        """Whether it keeps baselines, and the share of pieces whose patches would be no smaller."""
        self.chains = chains
        """How many replicas it can feed at full speed."""
        self.traffic = defaultdict(Counter)
        """By version: how many cells went to each replica's name, as "dense" or as "patch"."""
        self.called_at = 0.0
        self.rounds = float("inf")
        """How many times each rank calls `sync()`."""
        self.ranks = [Trainer(world, self, rank, timeout_s) for rank in range(size)]
        self.entry = world.store.enter(None, self.ranks[0].node.me)
        for rank in self.ranks:
            rank.start() if self.entry else rank.kill()

    def __repr__(self):
        return self.name

    @property
    def syncs(self):
        return self.ranks[0].syncs

    @property
    def is_whole(self):
        return all(rank.is_alive for rank in self.ranks) and not self.ranks[0].lead.failure


class Trainer(Process):
    def __init__(self, world, group, rank, timeout_s):
        super().__init__(world, f"{group}/{rank}", timeout_s)
        self.group, self.rank = group, rank
        self.source = None
        """The weights, while they may be read."""
        self.writer = Writer(self)
        self.round = 0
        self.syncs = []
        self.lead = None
        self._excused_at = 0.0
        self._is_at_store = False

    def start(self):
        group = self.group
        self.machine = TrainerRank(self.node, group.entry.lead, self.writer)
        self.node.machines = [self.machine]
        if self.rank == 0:
            peers = [rank.node.me for rank in group.ranks]
            self.lead = TrainerLead(self.node, peers, self, epoch=group.entry.epoch, min_replicas=group.min_replicas)
            self.node.machines.append(self.lead)
            self.keep_up(self._keep_up, lambda: self.lead.needs_replicas)
        self.spawn(self._train())

    def close(self):
        self.machine.failure = Failure("ChannelClosed", "its Sender has been closed")
        if self.lead and not self.lead.failure:
            self.lead.failure = Failure("ChannelClosed", "the trainer has finished and closed the channel")
        self.node.step()
        self.kill()

    # ---- The caller ----

    def _train(self):
        while True:
            yield self.group.pause_s * self.clock.random.uniform(0.5, 1.5)
            if self.round >= self.group.rounds:
                yield 0.1
                continue
            try:
                outcome = yield from self._sync()
            except Interrupted:
                continue
            if outcome.failure:
                yield 0.2
                if outcome.failure.kind == "Superseded":
                    return self.kill()

    def _sync(self):
        self.round += 1
        self.source = content = Content(self.group.name, self.round)
        self.log(f"calls sync() number {self.round}")
        self.group.called_at, self._excused_at = self.clock.now, self.node.now
        self.machine.enter(self.round)
        try:
            outcome = yield from self.until(self.machine.outcome)
        finally:
            self.machine.leave()
            self.node.step()
            self.source = None
        self.log(f"sync() ends with {outcome}")
        self.world.referee.synced(self, content, outcome)
        self.syncs.append(Sync(outcome, self.clock.now - self.group.called_at))
        if self.lead and not outcome.failure:
            self._archive(Label(self.group.entry.epoch, outcome.version, self.round), content)
        return outcome

    def _archive(self, label, content):
        self.world.referee.publish(label.version, content)
        self.clock.after(self.clock.spread(1e-2, 1), self.run, self.world.archive.contents.setdefault, label, content)

    def check_deadlines(self):
        """A sync may wait without end only for a live sibling, or for a live replica that is written in place."""
        if not self.source:
            return
        needs_sibling = any(rank.is_alive and rank.round < self.round for rank in self.group.ranks)
        needs_replica = any(each.inplace and each.is_whole for each in self.world.replicas)
        if needs_sibling or (needs_replica and self.group.min_replicas):
            self._excused_at = self.node.now
        waited_s = self.node.now - self._excused_at
        require(waited_s < TIMEOUTS_PER_SYNC * self.node.timeout_s, "deadline", f"{self} hangs in sync()")

    # ---- Coordinator ----

    def reserve(self, above, done):
        def thread():
            self.input(done, (yield from self._change(lambda each: each.reserving(self.group.entry.epoch, above))))

        self.spawn(thread())

    def prove(self, replica, done):
        def thread():
            plan = Failure("TransportError", "the store has lost the list of its ranks")
            if (yield from self.world.store.has_group(self, replica)):
                wanted, size = self.world.network.processes[replica].replica, len(self.group.ranks)
                counts = (
                    sum(bool(cells_of(wanted, rank, writer, size)) for writer in range(size))
                    for rank in range(len(wanted.ranks))
                )
                site = Site(wanted.layout, wanted.host, 1, self.group.chains)
                plan = Proof(tuple(counts), site if wanted.can_relay else None)
            self.input(done, plan)

        self.spawn(thread())

    def _keep_up(self):
        lead = self.lead
        if lead.failure:
            return
        gone, highest = lead.long_gone(), lead.highest
        if roster := (yield from self._change(lambda each: each.without(gone).knowing(0, highest))):
            self.input(lead.update, roster)

    def _change(self, change):
        while self._is_at_store:  # One thread makes all calls to the store.
            yield 0.02
        self._is_at_store = True
        roster = yield from self.world.store.keep_up(self, None, self.group.entry, change)
        self._is_at_store = False
        return roster

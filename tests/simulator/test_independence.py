"""A replica that is dead, stopped or cut off delays `sync()` once, and comes back by itself. Times are simulated."""

import pytest

from tests.simulator.world import World
from weightsync.protocol.backoff import MAX_REST_TIMEOUTS
from weightsync.protocol.trainer_lead import TIMEOUTS_TO_EVICT

TIMEOUT_S = 8.0
# More than any sync takes that waits for nobody.
PROMPT_S = 0.2
BOTH = {"healthy", "victim"}


class Job:
    def __init__(self, seed, *, min_replicas=1, inplace=False):
        self.world = world = World(seed)
        # They swap seldom, so that no sync waits for a version that is held.
        self.healthy = world.add_replica("healthy", timeout_s=TIMEOUT_S, pause_s=1e6)
        mode, pause_s = ("inplace", 0.05) if inplace else ("flip", 1e6)
        self.victim = world.add_replica("victim", size=2, timeout_s=TIMEOUT_S, pause_s=pause_s, mode=mode)
        self.trainers = world.add_trainers(size=2, timeout_s=TIMEOUT_S, min_replicas=min_replicas, pause_s=1)
        assert self.syncs_within(3)[-1].delivered == BOTH
        if seed % 2:
            world.run(2, until=lambda: all(rank.source for rank in self.trainers.ranks))
            world.run(world.clock.spread(5e-3, 3e-2))

    def syncs_within(self, seconds):
        before = len(self.trainers.syncs)
        self.world.run(seconds)
        return self.trainers.syncs[before:]

    def isolate(self, ranks):
        others = [each for each in (*self.world.network.processes.values(), self.world.store) if each not in ranks]
        mends = self.world.network.cut(ranks, others), self.world.network.cut(others, ranks)
        return lambda: [mend() for mend in mends]

    def cut_data_path(self):
        return self.world.network.cut(self.trainers.ranks[1:], self.victim.ranks[1:], data_only=True)

    def kill(self, rank, *, with_host):
        self.victim.ranks[rank].kill(with_host=with_host)
        return lambda: self.world.add_replica("victim", timeout_s=TIMEOUT_S)


FAULTS = {
    "rank 0 is killed": lambda job: job.kill(0, with_host=False),
    "rank 1 is killed": lambda job: job.kill(1, with_host=False),
    "rank 0 loses its host": lambda job: job.kill(0, with_host=True),
    "rank 1 loses its host": lambda job: job.kill(1, with_host=True),
    "rank 0 is stopped": lambda job: job.victim.ranks[0].freeze(),
    "rank 1 is stopped": lambda job: job.victim.ranks[1].freeze(),
    "rank 1 is cut off": lambda job: job.isolate(job.victim.ranks[1:]),
    "all ranks are cut off": lambda job: job.isolate(job.victim.ranks),
}


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("fault", FAULTS)
def test_a_lost_replica_delays_one_sync_and_comes_back(fault, seed):
    job = Job(seed, inplace=seed >= 2)
    mend = FAULTS[fault](job)
    syncs = job.syncs_within(2.5 * TIMEOUT_S)
    delays = [sync.seconds for sync in syncs if sync.seconds > PROMPT_S]
    assert len(delays) <= 1 and sum(delays) < 1.25 * TIMEOUT_S
    assert all("healthy" in sync.delivered for sync in syncs)
    assert [name for name, _ in syncs[-1].outcome.failed] == ["victim"]

    mend()
    assert BOTH in [sync.delivered for sync in job.syncs_within(TIMEOUT_S)]


def test_a_replica_that_was_struck_from_the_roster_comes_back():
    job = Job(0)
    wake = job.victim.ranks[0].freeze()
    assert job.syncs_within((TIMEOUTS_TO_EVICT + 1) * TIMEOUT_S)[-1].outcome.failed == ()
    assert set(job.world.store.roster.replicas) == {"healthy"}
    wake()
    assert job.syncs_within(TIMEOUT_S)[-1].delivered == BOTH


@pytest.mark.parametrize("seed", range(2))
def test_a_cut_data_path_costs_one_timeout_and_then_a_few_short_trials(seed):
    job = Job(seed)
    mend = job.cut_data_path()
    syncs = job.syncs_within(14 * TIMEOUT_S)
    first, *trials = [sync.seconds for sync in syncs if sync.seconds > PROMPT_S]
    assert first < 1.3 * TIMEOUT_S
    assert len(trials) <= 4 and max(trials) < 0.4 * TIMEOUT_S
    assert all("healthy" in sync.delivered for sync in syncs)
    assert "stalled" in dict(syncs[-1].outcome.failed)["victim"]

    mend()
    assert job.syncs_within((MAX_REST_TIMEOUTS + 1) * TIMEOUT_S)[-1].delivered == BOTH


def test_a_stalled_replica_is_not_skipped_while_min_replicas_needs_it():
    job = Job(0, min_replicas=2)
    mend = job.cut_data_path()
    assert all(sync.seconds >= TIMEOUT_S for sync in job.syncs_within(5 * TIMEOUT_S))
    mend()
    assert job.syncs_within(4)[-1].delivered == BOTH


def test_syncs_go_on_without_the_store_and_both_sides_register_again():
    job = Job(0)
    start = job.world.store.stop(loses_data=True)
    syncs = job.syncs_within(2 * TIMEOUT_S)
    assert syncs and all(sync.delivered == BOTH for sync in syncs)
    start()
    syncs = job.syncs_within(2 * TIMEOUT_S)
    roster = job.world.store.roster
    assert (set(roster.replicas), roster.trainer) == (BOTH, job.trainers.entry)
    assert roster.version >= syncs[-1].outcome.version

"""Patches and chains: what they save, and what it costs when they fail. Times are simulated."""

import pytest

from tests.simulator.cells import CELLS
from tests.simulator.network import Weather
from tests.simulator.referee import Violation
from tests.simulator.streams import Streams
from tests.simulator.world import World
from tests.simulator.writer import Writer
from weightsync.protocol.chaining import GATHER_S, STALL_S

TIMEOUT_S = 60.0
# More than any sync takes that waits for nobody.
PROMPT_S = 1.0
# To notice a stall, gather those behind it, and send them the version.
SOON_S = STALL_S + GATHER_S + 2 * PROMPT_S
RANKS = 2
COPY = RANKS * CELLS

seeds = pytest.mark.parametrize("seed", range(3))


class Job:
    """Replicas in the order of their names, and trainers that sync when they are told to."""

    def __init__(self, seed, names, *, mode="flip", relays=True, **trainers):
        self.world, self.replicas, self._options = World(seed), {}, {"mode": mode, "shm": not relays}
        for name in names:
            self.add(name)
        self.trainers = self.world.add_trainers(size=2, timeout_s=TIMEOUT_S, pause_s=1e-3, **trainers)
        self.trainers.rounds = 0
        assert self.sync().delivered == set(names)

    def add(self, name):
        options = {"size": RANKS, "timeout_s": TIMEOUT_S, "pause_s": 0.1, **self._options}
        self.replicas[name] = self.world.add_replica(name, **options)

    def begin(self):
        self.world.run(0.4)  # All swap, so that no grant waits for a version that is held.
        self.trainers.rounds += 1

    def end(self):
        syncs = [rank.syncs for rank in self.trainers.ranks]
        assert self.world.run(2 * TIMEOUT_S, until=lambda: min(map(len, syncs)) == self.trainers.rounds)
        return self.trainers.syncs[-1]

    def sync(self):
        self.begin()
        return self.end()

    def traffic(self):
        """Of the last sync, in whole copies."""
        return {key: cells / COPY for key, cells in self.trainers.traffic[self._version()].items()}

    def hold_next(self, names):
        return all(self.replicas[name].ranks[0].lead.held.version > self.trainers.rounds - 1 for name in names)

    def cut(self, sources, targets):
        return self.world.network.cut(sources, targets, data_only=True)

    def ranks(self, names):
        return [rank for name in names for rank in self.replicas[name].ranks]

    def _version(self):
        return self.trainers.syncs[-1].outcome.version


def patches(names):
    return {(name, "patch"): 1 for name in names}


# ---- Patches ----


@seeds
@pytest.mark.parametrize("mode", ["flip", "copy"])
def test_a_replica_that_is_new_behind_or_wrong_goes_dense_alone(mode, seed):
    job = Job(seed, "ab", mode=mode, relays=False, delta=True)
    job.add("c")
    assert job.sync().delivered == set("abc")
    assert job.traffic() == {**patches("ab"), ("c", "dense"): 1}

    wake = job.replicas["b"].ranks[0].freeze()
    assert job.sync().delivered == set("ac")
    wake()
    assert job.sync().delivered == set("abc")
    assert job.traffic() == {**patches("ac"), ("b", "dense"): 1}

    job.world.run(5)  # The rank that was stopped has many calls of swap() to make up.
    job.replicas["a"].ranks[1].memory.damage()
    sync = job.sync()
    assert sync.delivered == set("abc") and sync.seconds < PROMPT_S
    assert job.traffic() == {**patches("abc"), ("a", "dense"): 1}

    job.sync()
    assert job.traffic() == patches("abc")


@pytest.mark.parametrize("mode", ["flip", "copy"])
def test_a_replica_that_skips_swaps_keeps_getting_patches(mode):
    job = Job(0, "a", mode=mode, relays=False, delta=True)
    go_on = [rank.dawdle() for rank in job.ranks("a")]
    for _ in range(3):
        job.sync()
        assert job.traffic() == patches("a")
    for each in go_on:
        each()
    assert job.world.run(1, until=lambda: job.replicas["a"].serves(4))


def test_a_replica_that_is_always_wrong_is_seldom_patched():
    job, patched = Job(0, "a", relays=False, delta=True), 0
    for _ in range(16):
        job.replicas["a"].ranks[0].memory.damage()
        assert job.sync().delivered == {"a"}
        patched += ("a", "patch") in job.traffic()
    assert patched == 5


# ---- Chains ----


@seeds
@pytest.mark.parametrize("delta", [False, True])
def test_the_trainers_send_one_copy_for_all(delta, seed):
    job = Job(seed, "abcdef", delta=delta)
    for _ in range(2):
        assert job.sync().delivered == set("abcdef")
        assert job.traffic() == {("a", "patch" if delta else "dense"): 1}


FAULTS = {
    "is killed": lambda rank: rank.kill(),
    "loses its host": lambda rank: rank.kill(with_host=True),
    "is stopped": lambda rank: rank.freeze(),
}


@pytest.mark.parametrize(("relay", "rank"), [("a", 0), ("a", 1), ("b", 0), ("b", 1)])
@pytest.mark.parametrize("fault", FAULTS)
def test_those_behind_a_lost_relay_soon_get_the_same_version(fault, relay, rank):
    job = Job(rank, "abcde")
    victim, others = job.replicas[relay].ranks[rank], set("abcde") - {relay}
    job.begin()
    assert job.world.run(1, until=lambda: victim.memory.streams.is_forwarding)
    FAULTS[fault](victim)
    assert job.world.run(SOON_S, until=lambda: job.hold_next(others))
    assert job.end().delivered >= others
    assert sum(job.traffic().values()) <= 3

    assert job.sync().delivered == others
    sync = job.sync()
    assert sync.seconds < PROMPT_S and sum(job.traffic().values()) == 1


@seeds
@pytest.mark.parametrize("victim", "ab")
def test_a_replica_that_can_get_no_data_holds_the_others_up_once(victim, seed):
    job = Job(seed, "abcde")
    others = set("abcde") - {victim}
    job.cut(job.world.network.processes.values(), job.ranks(victim))
    for limit_s in SOON_S, PROMPT_S:
        job.begin()
        assert job.world.run(limit_s, until=lambda: job.hold_next(others))
        assert job.end().delivered == others
        assert sum(copies for (name, _), copies in job.traffic().items() if name != victim) <= 2


@pytest.mark.parametrize("relay", "ab")
def test_a_relay_that_cannot_pass_versions_on_is_seldom_tried(relay):
    job = Job(0, "abcde")
    job.cut(job.ranks(relay), job.ranks("abcde"))
    syncs = [job.sync() for _ in range(15)]
    assert all(sync.delivered == set("abcde") and sync.seconds < SOON_S for sync in syncs)
    assert [number for number, sync in enumerate(syncs, 1) if sync.seconds > PROMPT_S] == [1, 2, 4, 8]


def test_the_end_of_a_long_chain_is_not_waited_for_longer_than_its_start():
    job = Job(0, "abcdefgh")
    job.cut(job.ranks("g"), job.ranks("h"))
    assert job.sync().seconds < SOON_S


@seeds
def test_trainers_that_pause_cost_no_replica_its_place_in_the_chain(seed):
    job = Job(seed, "abc")
    for _ in range(2):
        job.begin()
        assert job.world.run(1, until=lambda: job.trainers.ranks[1].writer.is_writing)
        wake = job.trainers.ranks[1].freeze()
        job.world.run(1.5 * STALL_S)
        wake()
        assert job.end().delivered == set("abc")
    job.sync()
    assert job.traffic() == {("a", "dense"): 1}


@seeds
def test_a_wrong_relay_passes_everything_on_before_it_starts_again(seed):
    job = Job(seed, "abc", delta=True, dense_share=0.5)
    job.sync()
    for rank in job.ranks("a") * 9:
        rank.memory.damage()
    job.world.clock.after(0.9, job.cut(job.ranks("a"), job.ranks("b")))
    sync = job.sync()
    assert sync.delivered == set("abc") and sync.seconds < PROMPT_S
    assert {name for name, _ in job.traffic()} == {"a"} and sum(job.traffic().values()) == 2


@seeds
def test_a_newcomer_and_a_replica_that_starts_again_do_not_hold_each_other_up(seed):
    job = Job(seed, "a", delta=True)
    job.add("b")
    job.world.run(1.5)
    job.replicas["a"].ranks[0].memory.damage()
    job.world.clock.after(0.8, job.replicas["b"].ranks[1].freeze())
    sync = job.sync()
    assert sync.delivered == set("ab") and sync.seconds < PROMPT_S


@seeds
def test_a_slow_chain_that_moves_is_not_given_up(seed):
    job = Job(seed, "abcdefgh")
    job.world.network.weather = Weather(congestion_s=0.4)
    assert job.sync().seconds > STALL_S
    assert job.traffic() == {("a", "dense"): 1}


def test_a_chain_is_not_given_up_while_its_first_pieces_cross_a_slow_link(monkeypatch):
    job = Job(0, "abc")
    monkeypatch.setattr(Writer, "moved", lambda writer, replica: int(10 * job.world.clock.now))
    job.world.clock.after(4 * STALL_S, job.cut(job.trainers.ranks, job.ranks("a")))
    assert job.sync().seconds > 3 * STALL_S
    assert job.traffic() == {("a", "dense"): 1}


def grant_again_while_forwarding():
    """The follower hears of neither the end of its version nor the next one, which overwrites the relay's memory."""
    job = Job(0, "ab", mode="copy")
    world, relay, follower = job.world, job.replicas["a"], job.replicas["b"]
    mend = job.cut(relay.ranks, follower.ranks)
    job.begin()
    assert world.run(1, until=lambda: job.hold_next("a"))
    world.network.cut(job.trainers.ranks, follower.ranks)
    for rank in job.trainers.ranks:
        rank.run(rank.interrupt)
    job.begin()
    assert world.run(2, until=lambda: job.hold_next("a"))
    mend()
    world.run(1)
    return follower


def test_a_relay_that_is_granted_again_forwards_no_more(monkeypatch):
    assert grant_again_while_forwarding().serves(1)
    monkeypatch.setattr(Streams, "is_forwarding", False)
    with pytest.raises(Violation, match="atomic"):
        grant_again_while_forwarding()

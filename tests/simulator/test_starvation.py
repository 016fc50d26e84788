"""A trainer that syncs without pause starves no replica."""

import pytest

from tests.simulator.network import Weather
from tests.simulator.world import World
from weightsync.protocol.replica_lead import ReplicaLead

# The slow replica pauses for at most 1.2 simulated seconds.
THREE_SWAPS_S = 3.6


def longest_hunger_s(seed):
    """The longest that any rank serves one version, while transfers take nearly all of the time."""
    world = World(seed)
    world.network.weather = Weather(congestion_s=0.1)
    quick, slow = world.add_replica("quick", size=2, pause_s=0.1), world.add_replica("slow", size=3, pause_s=0.8)
    world.add_trainers(size=1 + seed % 2, pause_s=1e-4)
    first_served_at, longest_s = {}, 0
    while world.clock.now < 20:
        world.run(0.1)
        for rank in (*quick.ranks, *slow.ranks):
            since = first_served_at.setdefault((rank, rank.version), world.clock.now)
            longest_s = max(longest_s, world.clock.now - since)
    return longest_s


@pytest.mark.parametrize("seed", range(4))
def test_every_replica_keeps_getting_new_versions(seed):
    assert longest_hunger_s(seed) < THREE_SWAPS_S


def test_without_the_hold_a_replica_starves(monkeypatch):
    monkeypatch.setattr(ReplicaLead, "_is_held", lambda self, statuses: False)
    assert longest_hunger_s(1) > THREE_SWAPS_S


def test_a_replica_that_stops_swapping_holds_the_trainer_up_only_once():
    world = World()
    replica, trainers = world.add_replica("a"), world.add_trainers(pause_s=1e-3)
    world.run(2)
    replica.ranks[0].dawdle()
    world.run(0.1)
    before = len(trainers.syncs)
    world.run(4)
    syncs = trainers.syncs[before:]
    assert len(syncs) > 20
    assert sum(sync.seconds > 0.2 for sync in syncs) <= 1
    assert all(sync.delivered == {"a"} for sync in syncs)

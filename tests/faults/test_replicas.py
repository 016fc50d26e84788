"""Replicas join, leave, die and freeze, and the others do not notice."""

import pytest

from tests.faults.players import eventually
from tests.faults.stage import SHORT_TIMEOUT_S, serves
from weightsync import Superseded, WeightSyncError


@pytest.mark.parametrize("rank", [0, 1])
def test_a_replica_killed_mid_sync_is_named_and_the_others_get_their_version(stage, tripwire, rank):
    healthy, victim = stage.replica("healthy"), stage.replica("victim", 2)
    trainers = stage.trainers()
    assert stage.sync(trainers).delivered == ("healthy", "victim")

    stage.sync_halfway(trainers)
    victim[rank].crash()
    for synced in trainers.call("finish_sync"), stage.sync(trainers):
        assert (synced.delivered, list(synced.failed)) == (("healthy",), ["victim"])
    assert serves(healthy, synced)
    assert victim[1 - rank].call("serve").version == 0


@pytest.mark.parametrize("rank", [0, 1])
def test_a_replica_frozen_mid_sync_delays_one_sync_and_comes_back_by_itself(stage, tripwire, rank):
    healthy, victim = stage.replica("healthy"), stage.replica("victim", 2)
    trainers = stage.trainers(timeout=SHORT_TIMEOUT_S)
    first = stage.sync(trainers)
    assert serves(victim, first)

    stage.sync_halfway(trainers)
    victim[rank].freeze()
    synced = trainers.call("finish_sync")
    assert (synced.delivered, list(synced.failed)) == (("healthy",), ["victim"])
    assert serves(healthy, synced)

    def skips_the_victim():
        assert list(stage.sync(trainers).failed) == ["victim"]
        return trainers.call("report").seconds < SHORT_TIMEOUT_S  # A sync that waits for it takes a timeout.

    assert any(skips_the_victim() for _ in range(5))
    victim[rank].thaw()
    assert victim.call("serve").version == first.version
    assert serves(victim, stage.sync_until(trainers, "victim"))


def test_a_frozen_replica_does_not_keep_the_others_from_their_version(stage):
    healthy, victim = stage.replica("healthy"), stage.replica("victim")
    trainers = stage.trainers()
    version = stage.sync(trainers).version

    victim[0].freeze()
    (syncing,) = trainers.start("sync", step := next(stage.steps))
    assert healthy.call("swap", version + 1) == (version + 1, step)
    assert not syncing.done()
    victim[0].thaw()
    assert syncing.result().delivered == ("healthy", "victim")


def test_a_sync_raises_with_the_reason_when_its_only_replica_dies(stage, tripwire):
    victim, trainers = stage.replica("victim"), stage.trainers()
    stage.sync_halfway(trainers)
    victim[0].crash()
    with pytest.raises(WeightSyncError, match=r"reached 0 replicas.*\nreplica 'victim': .*died"):
        trainers.call("finish_sync")


def test_a_replacement_takes_a_dead_replicas_name_with_another_layout(stage):
    healthy, victim = stage.replica("healthy"), stage.replica("victim", 2, dim=1, mode="flip")
    trainers = stage.trainers(2)
    stage.sync(trainers)

    victim.close()
    replacement = stage.replica("victim", 3, dim=0, mode="copy")
    synced = stage.sync(trainers)
    assert (synced.delivered, synced.failed) == (("healthy", "victim"), {})
    assert serves(replacement, synced) and serves(healthy, synced)


def test_a_frozen_replica_that_was_replaced_keeps_its_weights_and_learns_of_it(stage):
    old, trainers = stage.replica("only"), stage.trainers()
    first = stage.sync(trainers)
    assert serves(old, first)

    old[0].freeze()
    new = stage.replica("only")
    second = stage.sync(trainers)
    old[0].thaw()
    with pytest.raises(Superseded, match="taken the name 'only'"):
        old.call("swap", second.version)
    assert old.call("serve").version == first.version
    assert serves(new, second)


def test_a_replica_that_joins_is_in_the_next_sync_and_one_that_leaves_is_in_none(stage):
    first, trainers = stage.replica("first"), stage.trainers()
    stage.sync(trainers)

    second = stage.replica("second", 2)
    synced = stage.sync(trainers)
    assert synced.delivered == ("first", "second")
    assert serves(first, synced)

    first.call("close")
    later = stage.sync(trainers)
    assert (later.delivered, later.failed) == (("second",), {})
    assert serves(second, later)
    assert first.call("serve").version == synced.version
    eventually(lambda: list(stage.roster().replicas) == ["second"], "the roster to drop the replica")

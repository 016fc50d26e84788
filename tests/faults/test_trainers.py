"""Trainer ranks die, freeze and are replaced, and replicas serve whole versions throughout."""

import pytest

from tests.faults.players import agreed
from tests.faults.stage import SHORT_TIMEOUT_S, serves
from weightsync import Superseded, SyncTimeout, TransportError


@pytest.mark.parametrize("rank", [0, 1])
def test_a_rank_killed_mid_sync_is_named_and_a_group_of_another_size_goes_on(stage, tripwire, rank):
    replicas = [stage.replica(mode, 2, mode=mode) for mode in ("flip", "copy")]
    trainers = stage.trainers(2)
    first = stage.sync(trainers)
    assert all(serves(replica, first) for replica in replicas)

    (survivor,) = stage.sync_halfway(trainers, rank)
    trainers[rank].crash()
    with pytest.raises(SyncTimeout, match=f"trainer rank {rank} has died"):
        survivor.result()
    for replica in replicas:
        assert replica.call("swap") == (first.version, first.step)

    synced = stage.sync(stage.trainers(3))
    assert synced.version == first.version + 2
    assert all(serves(replica, synced) for replica in replicas)


def test_a_rank_frozen_mid_sync_is_named_and_the_group_goes_on_when_it_wakes(stage, tripwire):
    replica, trainers = stage.replica("only"), stage.trainers(2, timeout=SHORT_TIMEOUT_S)
    (survivor,) = stage.sync_halfway(trainers, rank=1)
    trainers[1].freeze()
    with pytest.raises(SyncTimeout, match="trainer rank 1 has been silent"):
        survivor.result()
    assert replica.call("swap").version == 0

    trainers[1].thaw()
    with pytest.raises(SyncTimeout):
        trainers[1].call("finish_sync")
    assert serves(replica, stage.sync_until(trainers, "only"))


def test_weights_half_written_in_place_are_refused_until_a_whole_version_lands(stage, tripwire):
    replica, trainers = stage.replica("only", mode="inplace", timeout=SHORT_TIMEOUT_S), stage.trainers()
    swapping = replica.start("swap", 1)
    stage.sync_halfway(trainers)
    trainers[0].crash()
    with pytest.raises(SyncTimeout, match="broke off"):
        agreed(swapping)
    with pytest.raises(TransportError, match="no weights to serve"):
        replica.call("swap")

    successors = stage.trainers()
    swapping = replica.start("swap", 1)
    synced = stage.sync(successors)
    assert agreed(swapping) == (synced.version, synced.step)


@pytest.mark.parametrize("mode", ["flip", "copy"])
def test_a_writer_that_wakes_after_a_takeover_reaches_neither_buffer(stage, tripwire, mode):
    replica, old = stage.replica("only", 2, mode=mode), stage.trainers()
    stage.sync_halfway(old)
    old[0].freeze()

    new = stage.trainers(2)
    served = stage.sync(new)
    assert serves(replica, served)
    waiting = stage.sync(new)

    _wake_superseded(stage, old)
    assert replica.call("serve").version == served.version
    assert serves(replica, waiting)


def test_a_writer_that_wakes_after_a_takeover_cannot_reach_weights_written_in_place(stage, tripwire):
    replica, old = stage.replica("only", 2, mode="inplace"), stage.trainers()
    swapping = replica.start("swap", 1)
    stage.sync_halfway(old)
    old[0].freeze()

    synced = stage.sync(stage.trainers(2))
    assert agreed(swapping) == (synced.version, synced.step)

    _wake_superseded(stage, old)
    assert replica.call("swap") == (synced.version, synced.step)


def _wake_superseded(stage, trainers):
    trainers[0].thaw()
    with pytest.raises(Superseded):
        trainers.call("finish_sync")
    with pytest.raises(Superseded):
        stage.sync(trainers)

"""Weights are given other memory between syncs, and nothing is read from or written to the old."""

import pytest

from tests.faults.roles import Rollout, Trainer
from tests.faults.stage import serves
from weightsync import PlanError


class Moving:
    def reallocate(self):
        """The old memory stays mapped, with stale values, so that a stale pointer gives a wrong answer."""
        self._old = [shard.tensor.detach() for shard in self._part.shards]
        for shard in self._part.shards:
            shard.tensor.set_(shard.tensor.clone())


class MovingRollout(Moving, Rollout): ...


class MovingTrainer(Moving, Trainer):
    def offload(self):
        for shard in self._part.shards:
            shard.tensor.untyped_storage().resize_(0)

    def reload(self):
        for shard in self._part.shards:
            shard.tensor.untyped_storage().resize_(shard.tensor.nbytes)

    def sync_as_it_is(self):
        return self._send(0)


def test_a_sender_follows_weights_that_were_reallocated(stage):
    replica, trainers = stage.replica("only", 2), stage.cast(stage.group("trainer", 2), MovingTrainer)
    for rank in 0, 1:
        assert serves(replica, stage.sync(trainers))
        trainers[rank].call("reallocate")
    assert serves(replica, stage.sync(trainers))


def test_one_ranks_offloaded_weights_fail_the_sync_on_all_ranks_until_they_are_back(stage):
    replica, trainers = stage.replica("only"), stage.cast(stage.group("trainer", 2), MovingTrainer)
    first = stage.sync(trainers)

    trainers[1].call("offload")
    for syncing in trainers.start("sync_as_it_is"):
        with pytest.raises(PlanError, match="cast"):
            syncing.result()
    assert serves(replica, first)

    trainers[1].call("reload")
    assert serves(replica, stage.sync(trainers))


def test_a_replica_that_copies_follows_weights_that_were_reallocated(stage):
    replica = stage.cast(stage.group("only", 2), MovingRollout, replica="only", mode="copy")
    trainers = stage.trainers()
    assert serves(replica, stage.sync(trainers))
    synced = stage.sync(trainers)
    replica[1].call("reallocate")
    assert serves(replica, synced)


def test_a_replica_that_flips_refuses_to_swap_into_memory_that_its_weights_have_left(stage):
    replica = stage.cast(stage.group("only", 1), MovingRollout, replica="only", mode="flip")
    trainers = stage.trainers()
    assert serves(replica, first := stage.sync(trainers))
    replica.call("reallocate")
    with pytest.raises(PlanError, match=r'other memory.*mode="copy"'):
        replica.call("swap", stage.sync(trainers).version)
    assert replica.call("serve").version == first.version

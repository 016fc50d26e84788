"""A replica loads from peers that are killed or frozen in the middle of it."""

import pytest

from tests.channels import MODES
from tests.faults.players import PATIENCE_S, agreed
from tests.faults.roles import Rollout, Trainer
from tests.faults.stage import SHORT_TIMEOUT_S, serves
from tests.faults.tripwire import Tripwire
from weightsync import WeightSyncError


class Lender(Rollout):
    """It is written in place, so it lends private memory, which can be tripwired."""

    def __init__(self, rank, world_size, **options):
        super().__init__(rank, world_size, dim=0, mode="inplace", **options)

    def arm(self):
        weights = self._part.shards[0].tensor
        self._tripwire = Tripwire(weights[len(weights) // 2].data_ptr())

    def await_a_loan(self):
        assert self._tripwire.wait(PATIENCE_S)

    def release(self):
        self._tripwire.release()


def armed_lender(stage, trainers, **options):
    """It has the first version, and will be held halfway through its next loan."""
    lender = stage.cast(stage.group("lender", 1), Lender, replica="lender")
    stage.cast(trainers, Trainer, **options)
    swapping = lender.start("swap", 1)
    synced = stage.sync(trainers)
    assert agreed(swapping).version == synced.version
    lender.call("arm")
    return lender, synced


@pytest.mark.parametrize("mode", ["copy", "inplace"])
def test_with_the_trainers_dead_and_a_source_killed_it_turns_to_another(stage, tripwire, mode):
    healthy, trainers = stage.replica("healthy", 2), stage.group("trainer", 1)
    lender, first = armed_lender(stage, trainers, min_replicas=2)
    trainers[0].crash()
    healthy[0].freeze()  # So that the first try is the lender's.
    new = stage.replica("new", 2, mode=mode)
    swapping = new.start("swap", 1, PATIENCE_S)
    lender.call("await_a_loan")
    lender[0].crash()
    healthy[0].thaw()
    assert agreed(swapping) == (first.version, first.step)


@pytest.mark.slow
@pytest.mark.parametrize("mode", MODES)
def test_a_frozen_source_is_given_up_and_harms_nothing_when_it_wakes(stage, tripwire, mode):
    healthy, trainers = stage.replica("healthy"), stage.group("trainer", 1)
    lender, first = armed_lender(stage, trainers, min_replicas=2, timeout=SHORT_TIMEOUT_S)
    healthy[0].freeze()
    new = stage.replica("new", 2, mode=mode, timeout=SHORT_TIMEOUT_S)
    swapping = new.start("swap", 1, PATIENCE_S)
    lender.call("await_a_loan")
    lender[0].freeze()
    healthy[0].thaw()
    assert agreed(swapping) == (first.version, first.step)

    swapping = new.start("swap", 2, PATIENCE_S)
    stage.sync_until(trainers, "new")
    served = agreed(swapping)
    lender[0].thaw()
    lender.call("release")
    assert lender.call("swap", served.version, PATIENCE_S).version >= served.version
    assert new.call("serve") == served


def test_when_its_only_source_dies_it_keeps_its_weights_until_a_trainer_comes(stage, tripwire):
    lender, _ = armed_lender(stage, trainers := stage.group("trainer", 1))
    new = stage.replica("new", 2)
    lender.call("await_a_loan")
    lender[0].crash()
    with pytest.raises(WeightSyncError, match="version 1 did not arrive"):
        new.call("swap", 1, 0.5)
    assert new.call("serve").version == 0
    assert serves(new, stage.sync_until(trainers, "new"))


def test_a_source_outlives_the_replica_that_it_was_writing_to(stage, tripwire):
    lender, first = armed_lender(stage, stage.group("trainer", 1))
    victim = stage.replica("victim", 2)
    lender.call("await_a_loan")
    victim.close()
    lender.call("release")
    assert serves(stage.replica("new", 2), first)

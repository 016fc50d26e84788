"""The simulator finds bugs: each safeguard is removed in turn, and a run must then break the promise that it keeps."""

import pytest

from tests.simulator.chaos import simulate
from tests.simulator.memory import Memory
from tests.simulator.referee import Violation
from tests.simulator.writer import Writer
from weightsync.protocol.replica_lead import ReplicaLead
from weightsync.protocol.replica_rank import ReplicaRank

CLOSE, FENCE, DECIDE = ReplicaRank._close, Memory.fence, ReplicaLead._decide


def close_without_a_fence(self, *, fence):
    CLOSE(self, fence=False)


def close_the_region_but_keep_its_memory(self, version, replaced):
    cells = self._spare.cells
    FENCE(self, version, replaced)
    self._spare.cells = cells


def take_one_ranks_count_for_all(self, opened):
    return any(status.landed_after is not None for status in opened)


def swap_in_a_meeting_that_a_rank_has_left(self, statuses):
    DECIDE(self, [type(each)(meeting=each.meeting, wants=each.wants, expired=each.expired) for each in statuses])


SABOTAGES = {
    "the fence": (ReplicaRank, "_close", close_without_a_fence, {"atomic", "delivered"}),
    "new memory behind the fence": (Memory, "fence", close_the_region_but_keep_its_memory, {"atomic", "delivered"}),
    "the epoch check": (ReplicaLead, "_is_stale", lambda self, request: False, {"epoch"}),
    "the all-ranks rule": (ReplicaLead, "_has_landed", take_one_ranks_count_for_all, {"atomic", "delivered"}),
    "the count of meetings": (ReplicaLead, "_decide", swap_in_a_meeting_that_a_rank_has_left, {"meeting"}),
    "aborting writes": (Writer, "abort", lambda self, replica: None, {"source"}),
}


@pytest.mark.parametrize("safeguard", SABOTAGES)
def test_the_simulator_notices_the_loss_of(safeguard, monkeypatch):
    *patch, rules = SABOTAGES[safeguard]
    monkeypatch.setattr(*patch)
    with pytest.raises(Violation) as raised:
        for seed in range(1000):
            simulate(seed)
    assert raised.value.rule in rules

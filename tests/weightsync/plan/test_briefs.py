"""What a trainer rank is told, and what it refuses to be told."""

import numpy as np
import pytest
import torch

import weightsync as ws
from tests.channels import split
from tests.weightsync.plan.harness import manifests, meta, parts
from weightsync.plan.briefs import Brief, Planner
from weightsync.plan.order import write_order
from weightsync.plan.trades import Trade
from weightsync.shard import with_scales


def test_a_brief_does_not_grow_with_the_other_ranks():
    def brief_bytes(ranks):
        trainers = manifests(split({name: meta(8 * ranks, 64) for name in "abc"}, ranks))
        replica = manifests(split({name: meta(8 * ranks, 64) for name in "abc"}, 2, dim=1))
        return len(Planner(trainers).plan(replica).brief(1).encode())

    assert brief_bytes(4) == brief_bytes(64)


def test_a_damaged_brief_is_refused_or_reads_only_the_ranks_own_memory():
    trainers = manifests(split({"w": meta(24, 16), "bias": meta(24)}, 4))
    quantised = ws.Shard("w", meta(24, 16, dtype=torch.float8_e4m3fn), quant=ws.BlockFP8(meta(3, 2), (8, 8)))
    replica = manifests([with_scales([quantised, ws.Shard("bias", meta(24))])])
    sent = Planner(trainers).plan(replica).brief(1, verify=True).encode()
    assert len(Brief.decode(sent, trainers[1], 1, 4).duty.strips)
    for data, rank in (sent, 2), (sent[:-8], 1), (sent[:-1], 1), (b"", 1):
        with pytest.raises(ws.WeightSyncError, match="cannot read a brief"):
            Brief.decode(data, trainers[rank], rank, 4)

    accepted = 0
    for word in range(len(sent) // 8):
        for value in -1, 5, 2**63 - 1:
            damaged = np.frombuffer(sent, "<i8").copy()
            damaged[word] = value
            try:
                brief = Brief.decode(damaged.tobytes(), trainers[1], 1, 4)
            except ws.WeightSyncError:
                continue
            accepted += 1
            own, quantised = brief.held(trainers[1]), brief.duty.quantised(trainers[1])
            for copy in (copy for route in brief.part.routes(own).values() for copy in route):
                last = copy["src"] + ((copy["shape"] - 1) * copy["src_strides"]).sum()
                assert 0 <= copy["src"] <= last < own.nbytes
            trade = Trade.of(brief.duty.strips, 1, quantised)
            for entries in (*trade.sends.values(), *trade.receives.values()):
                assert ((entries >= 0) & (entries < quantised.num_blocks)).all()
    assert accepted


@pytest.mark.parametrize(("senders", "receivers"), [(4, 4), (3, 8), (16, 4), (10, 4)])
def test_at_every_turn_the_receivers_have_equally_many_senders(senders, receivers):
    for turn in np.array(write_order(np.ones((senders, receivers), bool))).T:
        assert np.ptp(np.bincount(turn, minlength=receivers)) <= 1


def test_ranks_that_share_only_some_receivers_start_apart():
    """Ranks 0 and 1 hold one tensor, which rollout ranks 4 and 5 want. The others hold what 0 to 3 want."""
    trainers = manifests([*split({"a": meta(4, 4)}, 2), *split({"b": meta(4, 4)}, 4)])
    replica = manifests([*split({"b": meta(4, 4)}, 4, dim=1), *split({"a": meta(4, 4)}, 2, dim=1)])
    orders = [list(part.routes(own)) for part, own in zip(parts(trainers, replica), trainers, strict=True)]
    assert [sorted(order) for order in orders] == [[4, 5]] * 2 + [[0, 1, 2, 3]] * 4
    assert sorted(order[0] for order in orders) == list(range(6))

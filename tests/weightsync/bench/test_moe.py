import json

import pytest
import torch
import torch.distributed as dist

from tests.rollout.moe.rig import Round, compute
from tests.transports import require
from weightsync.bench.errors import BenchError
from weightsync.bench.moe.gloo import GlooExchange
from weightsync.bench.moe.rank import Rank
from weightsync.bench.timing import Timing


def test_each_size_is_timed_beside_gloo(bench):
    report = json.loads(bench("moe --tokens=3,130 --rounds=2 --json"))
    assert [(case["tokens"], case["transport"]) for case in report["cases"]] == [(3, "shm"), (130, "shm")]
    for case, target in zip(report["cases"], report["targets"], strict=True):
        ours, gloo = (case["times"][method]["both"] for method in ("weightsync", "gloo"))
        assert 0 < ours["p50_seconds"] <= ours["p99_seconds"]
        assert case["speedup"]["vs_gloo"] == target["measured"] == gloo["p50_seconds"] / ours["p50_seconds"]
    assert report["speedup"]["vs_gloo"] == min(target["measured"] for target in report["targets"])


def test_the_table_has_a_row_for_each_method_and_a_network_has_no_target(bench):
    printed = bench(f"moe --tokens=2 --rounds=1 --transport={require('tcp')}")
    assert "2 ranks on tcp" in printed and "at least" not in printed
    rows = [line.split() for line in printed.splitlines()]
    assert [row[1] for row in rows if len(row) == 8 and row[0] == "2" and row[1].isalpha()] == ["weightsync", "gloo"]


@pytest.mark.parametrize(
    ("option", "status", "message"),
    [
        ("--tokens=0", 2, "give positive numbers"),
        ("--ranks=3", 2, "give a power of two"),
        ("--transport=nccl", 2, "give auto, shm"),
        ("--tokens=9999999", 1, "lower --tokens or --ranks"),
    ],
)
def test_bad_options_are_refused(bench, option, status, message):
    assert message in bench(f"moe {option}", status=status)


def play_gloo():
    rank, exchange = dist.get_rank(), GlooExchange(12, 3, 160, 20)
    for seed, routing in enumerate(["full", "one expert", "stay home"]):
        drawn = Round(3, seed, routing)
        batch = drawn.batches[rank]
        batch.weights = batch.weights.bfloat16()
        got = exchange.dispatch(batch.tokens, batch.experts)
        rows, counts = got.tokens, got.counts
        assert torch.equal(rows, drawn.rows_of(rank)[0])
        outputs = compute(rows, None, torch.arange(4 * rank, 4 * rank + 4).repeat_interleave(counts))
        sums = exchange.combine(exchange.outputs[: len(rows)].copy_(outputs), batch.weights)
        torch.testing.assert_close(sums, drawn.sums_of(rank))


def test_the_baseline_does_the_same_work(workers):
    workers.run(play_gloo, 3)


def play_with_a_stale_row(path):
    rank = Rank(0, 1, 4, "shm", path)
    try:
        rank.play("weightsync", 0)
        rank.gloo.outputs = rank.gloo.outputs.clone()  # So gloo sums what the last round left.
        rank.play("gloo", 1)
    finally:
        rank.close()


def test_wrong_sums_are_noticed(workers, tmp_path):
    with pytest.raises(BenchError, match="gloo: the sums are wrong"):
        workers[0].submit(play_with_a_stale_row, str(tmp_path / "store")).result()


@pytest.mark.parametrize(("seconds", "p50", "p99"), [(range(1, 1002), 501, 991), ([3, 1, 9], 3, 9)])
def test_percentiles(seconds, p50, p99):
    assert (Timing(seconds).p50_seconds, Timing(seconds).p99_seconds) == (p50, p99)

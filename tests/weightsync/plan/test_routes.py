import numpy as np
import pytest
import torch

from tests.weightsync.plan.harness import (
    SENTINEL,
    blank,
    count_writes,
    distinct,
    manifests,
    meta,
    part,
    routes_of,
    sync,
)
from weightsync._native.copies import nbytes
from weightsync.errors import PlanError
from weightsync.layout import Layout
from weightsync.plan import Sources, traffic
from weightsync.plan.parts import Assignment
from weightsync.shard import Shard


def dims(copy):
    return [copy[field][: copy["ndim"]].tolist() for field in ("shape", "src_strides", "dst_strides")]


@pytest.mark.parametrize("packed", [False, True])
@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize("parallel", ["ep", "tp"])
def test_fused_experts_arrive_gate_before_up(parallel, transposed, packed):
    gate_up = distinct(4, 8, 8)
    trainers = [[part("gate_up", gate_up, 0, 2 * rank, 2 * rank + 2)] for rank in range(2)]
    expected, weights, rollouts = [], [], []
    for rank in range(2):
        first_expert, experts, first_row, rows = (2 * rank, 2, 0, 4) if parallel == "ep" else (0, 4, 2 * rank, 2)
        w13 = blank(experts, 8, 2 * rows).mT if transposed else blank(experts, 2 * rows, 8)
        gate = Shard("gate_up", w13[:, :rows], (4, 8, 8), (first_expert, first_row, 0))
        up = Shard("gate_up", w13[:, rows:], (4, 8, 8), (first_expert, 4 + first_row, 0))
        order = [half + first_row + row for half in (0, 4) for row in range(rows)]
        expected.append(gate_up[first_expert : first_expert + experts, order])
        weights.append(w13)
        rollouts.append([gate, up])
    sync(trainers, rollouts, packed=packed)
    assert all(map(torch.equal, weights, expected))


def test_grouped_qkv_is_put_in_checkpoint_order():
    fused = torch.arange(16.0)[:, None].repeat(1, 8)
    trainers = [
        [
            Shard("q", local[:4], (8, 8), (4 * rank, 0)),
            Shard("k", local[4:6], (4, 8), (2 * rank, 0)),
            Shard("v", local[6:], (4, 8), (2 * rank, 0)),
        ]
        for rank, local in enumerate(fused.chunk(2))
    ]
    qkv = blank(16, 8)
    sync(trainers, [[Shard("q", qkv[:8]), Shard("k", qkv[8:12]), Shard("v", qkv[12:])]])
    assert qkv.T.tolist() == [[0, 1, 2, 3, 8, 9, 10, 11, 4, 5, 12, 13, 6, 7, 14, 15]] * 8


def test_replicated_kv_heads_come_only_from_their_holders():
    k = distinct(8, 32)
    rollouts = [[Shard("k", blank(4, 32), (8, 32), (4 * (rank // 2), 0))] for rank in range(4)]
    routes = sync([[part("k", k, 0, 0, 4)], [part("k", k, 0, 4, 8)]], rollouts)
    assert [[nbytes(copies).sum() for copies in row] for row in routes] == [[512, 512, 0, 0], [0, 0, 512, 512]]
    assert torch.equal(torch.cat([shard.tensor for [shard] in rollouts]), torch.cat([k[:4], k[:4], k[4:], k[4:]]))


def test_vocabulary_padding_neither_leaves_nor_is_written():
    padded = torch.cat([distinct(100, 4), torch.full((156, 4), torch.nan)])
    trainers = [[Shard("embed", padded[:100])], [Shard("embed", padded[128:128], (100, 4), (100, 0))]]
    parts = [blank(32, 4) for _ in range(4)]
    sync(trainers, [[Shard("embed", parts[rank][: 100 - 32 * rank], (100, 4), (32 * rank, 0))] for rank in range(4)])
    assert torch.equal(torch.cat(parts), torch.cat([distinct(100, 4), blank(28, 4)]))


def test_every_slot_of_a_redundant_expert_is_filled():
    experts, slots, placement = distinct(4, 4, 4), blank(6, 4, 4), [2, 3, 0, 1, 2, 3]
    sync(
        [[Shard(f"e{e}", experts[e]) for e in range(4)]], [[Shard(f"e{e}", slots[i]) for i, e in enumerate(placement)]]
    )
    assert torch.equal(slots, experts[placement])


@pytest.mark.parametrize("packed", [False, True])
def test_odd_tensors_survive_and_only_the_master_weight_is_rounded(packed):
    held = {
        "bf16": distinct(3, dtype=torch.bfloat16),
        "scalar": torch.tensor(2.5),
        "flag": torch.tensor([False]),
        "count": torch.tensor([2**40 + 1, 3]),
        "empty": torch.zeros(0, 4),
        "fp8": distinct(5, dtype=torch.float8_e4m3fn),
        "bias": 7 + distinct(64) / 1024,
        "master": 7 + distinct(4, 4) / 64,
    }
    wanted = {name: blank(*t.shape, dtype=torch.bfloat16 if name == "master" else t.dtype) for name, t in held.items()}
    sync([[Shard(*item) for item in held.items()]], [[Shard(*item) for item in wanted.items()]], packed=packed)
    for name, tensor in wanted.items():
        assert tensor.tolist() == held[name].to(tensor.dtype).tolist(), name


def test_ranks_with_no_shards_have_no_routes():
    weight = blank(3)
    routes = sync([[], [Shard("w", distinct(3))]], [[Shard("w", weight)], []])
    assert [[len(copies) for copies in row] for row in routes] == [[0, 0], [1, 0]]
    assert torch.equal(weight, distinct(3))


def test_a_strided_destination_is_one_copy_in_its_own_order():
    weight = blank(6, 1, 4).permute(2, 1, 0)
    [[copies]] = sync([[Shard("w", distinct(4, 1, 6))]], [[Shard("w", weight)]])
    assert [dims(copy) for copy in copies] == [[[6, 4], [4, 24], [16, 4]]]

    fused = blank(4, 10)
    [[copies]] = sync([[Shard("w", distinct(4, 6))]], [[Shard("w", fused[:, :6])]])
    assert [dims(copy) for copy in copies] == [[[4, 6], [24, 4], [40, 4]]]
    assert (fused[:, 6:] == SENTINEL).all()


@pytest.mark.parametrize("dim", [0, 1])
def test_neighbours_that_continue_on_both_sides_become_one_copy(dim):
    def thirds(fused):
        return [Shard(name, view) for name, view in zip("qkv", fused.split([4, 2, 2], dim), strict=True)]

    fused = blank(8, 8)
    [[copies]] = sync([thirds(distinct(8, 8))], [thirds(fused)[::-1]])
    assert [dims(copy) for copy in copies] == [[[64], [4], [4]]]
    assert torch.equal(fused, distinct(8, 8))


def test_neighbours_with_other_source_strides_stay_apart():
    held, fused = distinct(12), blank(8)
    sync([[Shard("a", held[:4]), Shard("b", held[4::2])]], [[Shard("a", fused[:4]), Shard("b", fused[4:])]])
    assert fused.tolist() == [0, 1, 2, 3, 4, 6, 8, 10]


def test_a_stride_that_happens_to_span_a_gap_does_not_merge_two_storages():
    trainer = [Shard(name, distinct(2, 16)[:, :8]) for name in "ab"]
    assert Layout.mirrored(trainer).manifest.addresses.tolist() == [0, 2 * 16 * 4]
    [[copies]] = sync([trainer], [[Shard(name, blank(2, 8)) for name in "ab"]], packed=True)
    assert len(copies) == 2


def test_adjacent_destinations_count_as_one_write():
    trainer = [Shard(f"w{i}", distinct(8, 8)) for i in range(5)]
    rollout = [Shard(f"w{i}", blank(8, 8)) for i in range(5)]
    [[apart]], [[together]] = sync([trainer], [rollout]), sync([trainer], [rollout], packed=True)
    assert (len(apart), count_writes(apart)) == (5, 5)
    assert (len(together), count_writes(together)) == (5, 1)


@pytest.mark.parametrize("shape", [(100_003,), (1, 100_003), (2, 50_001), (331, 307), (3, 5, 7001), (5, 149, 151)])
@pytest.mark.parametrize("world_size", [2, 3, 7])
def test_one_replicated_tensor_is_shared_evenly(shape, world_size):
    whole, weight = distinct(*shape), blank(*shape)
    routes = sync([[Shard("w", whole)]] * world_size, [[Shard("w", weight)]])
    loads = [nbytes(copies).sum() for [copies] in routes]
    assert torch.equal(weight, whole)
    assert max(loads) <= 1.08 * whole.nbytes / world_size
    assert [len(copies) for [copies] in routes] == [1] * world_size


def test_small_replicated_tensors_are_shared_evenly_without_being_cut():
    shards = [Shard(f"w{i}", meta(8, 8)) for i in range(402)]
    totals = traffic(Sources(manifests([shards] * 4)), manifests([shards]))
    assert set(totals.nbytes.ravel() / 256) == {100, 101}
    assert totals.writes.sum() == 402


def test_each_set_of_holders_is_balanced_by_itself():
    trainers = [[Shard("w", meta(512, 512), (1024, 512), (512 * (rank % 2), 0))] for rank in range(6)]
    loads = traffic(Sources(manifests(trainers)), manifests([[Shard("w", meta(1024, 512))]])).nbytes
    assert loads.sum() == 1024 * 512 * 4
    assert loads.max() <= 1.02 * loads.mean()


def test_boxes_that_overlap_share_only_the_overlap():
    whole, weight = distinct(96, 256), blank(96, 256)
    routes = sync([[part("w", whole, 0, 0, 64)], [part("w", whole, 0, 32, 96)]], [[Shard("w", weight)]])
    assert [nbytes(copies).sum() for [copies] in routes] == [48 * 1024, 48 * 1024]
    assert torch.equal(weight, whole)


def test_who_writes_what_does_not_depend_on_addresses_or_strides():
    def plain():
        return [Shard("a", meta(300, 70)), Shard("b", meta(50, 90))]

    flat = meta(30_000)
    moved = [Shard("a", flat[9000:].view(70, 300).T), Shard("b", flat[:4500].view(90, 50).T)]
    before = traffic(Sources(manifests([plain()] * 3)), manifests([plain()]))
    after = traffic(Sources(manifests([plain(), moved, plain()])), manifests([moved]))
    assert np.array_equal(before.nbytes, after.nbytes)


def test_addresses_past_four_gibibytes_do_not_wrap():
    shape = (65537, 65536)
    wanted = Layout.mirrored([Shard("w", meta(1, 65536, dtype=torch.uint8), shape, (65536, 0))]).manifest
    sources = Sources(manifests([[Shard("w", meta(*shape, dtype=torch.uint8))]]))
    assert routes_of(sources.manifests, [wanted])[0][0]["src"].tolist() == [2**32]
    assert traffic(sources, sources.manifests).nbytes.tolist() == [[65537 * 65536]]


def test_many_shards_of_one_tensor_are_not_compared_pairwise():
    count = 20_000  # All pairs of these would take gigabytes.
    rows = [Shard("w", row, (count, 8), (index, 0)) for index, row in enumerate(meta(count, 8).split(1))]
    [manifest] = manifests([rows])
    sources = Sources([manifest])
    assert Assignment(sources, [manifest, manifest]).counts == (1, 1)
    assert [dims(copy) for copy in routes_of([manifest], [manifest])[0][0]] == [[[count * 8], [4], [4]]]


def test_plans_are_frozen():
    [manifest] = manifests([[Shard("w", meta(4))]])
    totals = traffic(Sources([manifest]), [manifest])
    [[route]] = routes_of([manifest], [manifest])
    assert not any(a.flags.writeable for a in (totals.nbytes, totals.writes, route))


def test_a_group_without_ranks_is_refused():
    with pytest.raises(PlanError, match="at least one rank"):
        Sources([])

"""Real process groups. Ranks return their shards, and these are compared with the model before it was sharded."""

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed import tensor as dt
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import FullyShardedDataParallel, MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor.placement_types import _StridedShard

from tests.weightsync.weights.parallel import mesh_of, parallelised, together
from tests.weightsync.weights.reference import assert_holds, mlp, saved, snapshot, tiny
from weightsync import PlanError, Shard, shards
from weightsync.weights import Watch


def parallel_mlp(layout, hidden):
    model = parallelised(mlp(hidden), layout, ["0"], ["1"])
    found = shards(model)
    local = [getattr(parameter, "_local_tensor", parameter) for parameter in model.parameters()]
    assert {s.tensor.data_ptr() for s in found if s.tensor.numel()} == {t.data_ptr() for t in local if t.numel()}
    return found, shards(model.state_dict())


@pytest.mark.parametrize("hidden", [8, 5, 3])
@pytest.mark.parametrize(
    ("layout", "split", "unsplit"),
    [("ddp", 4, 4), ("fsdp", 1, 1), ("hsdp", 2, 2), ("tp", 1, 4), ("fsdp over tp", 1, 2)],
)
def test_ranks_hold_the_model_between_them(workers, layout, split, unsplit, hidden):
    expected = snapshot(mlp(hidden))
    copies = {name: split if name in ("0.weight", "0.bias", "1.weight") else unsplit for name in expected}
    for by_rank in zip(*workers.run(parallel_mlp, 4, layout, hidden), strict=True):
        assert_holds(together(by_rank), expected, copies)
        assert all([shard.name for shard in found] == list(expected) for found in by_rank)  # Empty ones too.


def distributed(shape, placements):
    tensor = torch.arange(float(torch.Size(shape).numel())).view(shape)
    return shards({"w": dt.distribute_tensor(tensor, mesh_of(a=2, b=2), placements, src_data_rank=None)})


@pytest.mark.parametrize(
    ("shape", "placements", "copies", "boxes"),
    [
        ((7, 3), [dt.Shard(0), dt.Shard(0)], 1, 4),
        ((3, 5), [dt.Shard(1), dt.Shard(0)], 1, 4),
        ((8, 3), [dt.Replicate(), _StridedShard(0, split_factor=2)], 2, 8),
        ((12, 8), [_StridedShard(0, split_factor=3), _StridedShard(1, split_factor=2)], 1, 24),
        ((), [dt.Replicate(), dt.Replicate()], 4, 4),
    ],
)
def test_any_placements_give_their_boxes(workers, shape, placements, copies, boxes):
    found = together(workers.run(distributed, 4, shape, placements))
    assert_holds(found, {"w": torch.arange(float(torch.Size(shape).numel())).view(shape)}, copies)
    assert len(found) == boxes


def fsdp_over_fused_tp():
    mesh, model = mesh_of(fsdp=2, tp=2), mlp()[0]
    for name, tensor in snapshot(model).items():
        local = torch.cat([half.chunk(2)[mesh["tp"].get_local_rank()] for half in tensor.chunk(2)])
        fused = dt.DTensor.from_local(local, mesh["tp"], [_StridedShard(0, split_factor=2)])
        setattr(model, name, nn.Parameter(fused))
    return shards(fully_shard(model, mesh=mesh["fsdp"]))


def test_fsdp_cuts_what_fused_tensor_parallelism_left(workers):
    assert_holds(together(workers.run(fsdp_over_fused_tp, 4)), snapshot(mlp()[0]))


def on_two_of_three_ranks():
    return shards({"w": dt.distribute_tensor(torch.arange(4.0), DeviceMesh("cpu", [0, 2]), [dt.Shard(0)])})


def test_a_rank_outside_the_mesh_holds_nothing(workers):
    by_rank = workers.run(on_two_of_three_ranks, 3)
    assert by_rank[1] == []
    assert_holds(together(by_rank), {"w": torch.arange(4.0)})


def refused(what):
    mesh = mesh_of(dp=2)
    match what:
        case "partial":
            shards({"w": dt.DTensor.from_local(torch.ones(2), mesh, [dt.Partial()])})
        case "not chunks":
            local = torch.ones(1 + 2 * dist.get_rank())
            shards({"w": dt.DTensor.from_local(local, mesh, [dt.Shard(0)], shape=(4,), stride=(1,))})
        case "descending":
            shards({"w": dt.distribute_tensor(torch.arange(4.0), DeviceMesh("cpu", [1, 0]), [dt.Shard(0)])})
        case "in a shard":
            Shard("w", dt.DTensor.from_local(torch.ones(2), mesh))
        case "fsdp1":
            shards(FullyShardedDataParallel(mlp(), device_id=torch.device("cpu"), use_orig_params=True))


@pytest.mark.parametrize(
    ("what", "message"),
    [
        ("partial", "w: placement Partial.*redistribute"),
        ("not chunks", r"give this rank \[2\], but its local tensor is \[[13]\]"),
        ("descending", "ascending order"),
        ("in a shard", r"not a DTensor; use weightsync\.shards"),
        ("fsdp1", "FSDP1.*fully_shard"),
    ],
)
def test_what_is_not_a_box_is_refused(workers, what, message):
    with pytest.raises(PlanError, match=message):
        workers.run(refused, 2, what)


def left_gathered():
    model = mlp()
    policy = MixedPrecisionPolicy(param_dtype=torch.bfloat16)
    fully_shard(model, mesh=mesh_of(fsdp=2), mp_policy=policy, reshard_after_forward=False)
    sharded, watch = list(model.parameters()), Watch(model)
    watch.shards()
    with torch.no_grad():
        model(torch.ones(4))
        for parameter in sharded:
            parameter.neg_()
    assert model[0].weight.dtype == torch.bfloat16
    return shards(model), shards(model[0]), watch.changed()


def test_a_module_left_gathered_gives_its_up_to_date_shards(workers):
    model, layer, changed = zip(*workers.run(left_gathered, 2), strict=True)
    assert_holds(together(model), {name: -tensor for name, tensor in snapshot(mlp()).items()})
    assert_holds(together(layer), {name: -tensor for name, tensor in snapshot(mlp()[0]).items()})
    assert changed == (False, False)


def cast_after_sharding():
    model = fully_shard(mlp(), mesh=mesh_of(fsdp=2))
    watch = Watch(model)
    watch.shards()
    model.double()
    return watch.changed(), watch.shards()


def test_a_watch_follows_sharded_parameters(workers):
    changed, by_rank = zip(*workers.run(cast_after_sharding, 2), strict=True)
    assert changed == (True, True)
    assert_holds(together(by_rank), snapshot(mlp().double()))


def sharded_transformer(architecture, overrides, expert_dims):
    model, mesh = tiny(architecture, **overrides), mesh_of(fsdp=2, tp=1 + bool(expert_dims))
    for module in model.modules():
        for name, placement in expert_dims.items():
            if isinstance(experts := getattr(module, name, None), nn.Parameter):
                split = dt.distribute_tensor(experts.data, mesh["tp"], [placement], src_data_rank=None)
                setattr(module, name, nn.Parameter(split))
    return shards(fully_shard(model, mesh=mesh["fsdp"]))


@pytest.mark.parametrize("architecture", ["Qwen3MoeForCausalLM", "LlavaForConditionalGeneration", "NomicBertModel"])
def test_a_transformers_model_under_fsdp_holds_its_checkpoint(workers, architecture, tmp_path):
    by_rank = workers.run(sharded_transformer, 2, architecture, {}, {})
    assert_holds(together(by_rank), saved(tiny(architecture), tmp_path))


def test_a_tie_under_fsdp_has_both_names(workers):
    by_rank = workers.run(sharded_transformer, 2, "LlamaForCausalLM", {"tie_word_embeddings": True}, {})
    assert_holds(together(by_rank), snapshot(tiny("LlamaForCausalLM", tie_word_embeddings=True)))


@pytest.mark.parametrize(
    "expert_dims",
    [
        {"gate_up_proj": dt.Shard(0), "down_proj": dt.Shard(0)},
        {"gate_up_proj": dt.Shard(1), "down_proj": dt.Shard(2)},
        {"gate_up_proj": _StridedShard(1, split_factor=2), "down_proj": dt.Shard(2)},
    ],
    ids=["ep", "tp", "fused tp"],
)
def test_experts_split_twice_hold_their_checkpoint(workers, expert_dims, tmp_path):
    expected = saved(tiny("Qwen3MoeForCausalLM"), tmp_path)
    by_rank = workers.run(sharded_transformer, 4, "Qwen3MoeForCausalLM", {}, expert_dims)
    assert_holds(together(by_rank), expected, {name: 1 if ".experts." in name else 2 for name in expected})

import numpy as np
import pytest
import torch
from transformers import AutoModelForCausalLM

from tests.weightsync.dryrun.tiny import DENSE, MOE, skeleton
from weightsync.dryrun.manifests import rollout_manifests, trainer_manifests
from weightsync.dryrun.mesh import Mesh
from weightsync.layout import Layout
from weightsync.manifest import Manifest
from weightsync.models import model_config
from weightsync.plan import Sources, traffic
from weightsync.weights import shards

GPT2 = {"model_type": "gpt2", "n_embd": 32, "n_head": 4, "n_layer": 2, "vocab_size": 101}
# Its checkpoint holds all experts' gate and up projections in one tensor.
GRANITE = {"model_type": "granitemoe", "hidden_size": 32, "intermediate_size": 16, "num_attention_heads": 4}
GRANITE |= {"num_hidden_layers": 2, "num_local_experts": 4, "vocab_size": 101}


def boxes(manifests, name):
    """For each rank, the box that it holds as "rows,columns", or None."""

    def box(manifest):
        if name not in manifest.names:
            return None
        row = manifest.names.index(name)
        edges = zip(manifest.offsets[row], manifest.sizes[row][: manifest.ndims[row]], strict=False)
        return ",".join(f"{start}:{start + size}" for start, size in edges)

    return list(map(box, manifests))


@pytest.mark.parametrize(
    ("settings", "mesh", "name", "expected"),
    [
        (DENSE, Mesh(tp=2), "model.layers.0.self_attn.q_proj.weight", ["0:16,0:32", "16:32,0:32"]),
        (DENSE, Mesh(tp=2), "model.layers.0.self_attn.o_proj.weight", ["0:32,0:16", "0:32,16:32"]),
        (DENSE, Mesh(tp=2), "model.layers.0.self_attn.o_proj.bias", ["0:32", "0:32"]),
        (DENSE, Mesh(tp=4), "model.layers.0.self_attn.k_proj.bias", ["0:4", "0:4", "4:8", "4:8"]),
        (DENSE, Mesh(tp=2), "lm_head.weight", ["0:51,0:32", "51:101,0:32"]),
        (DENSE, Mesh(fsdp=5), "model.layers.0.self_attn.k_proj.bias", ["0:2", "2:4", "4:6", "6:8", None]),
        (DENSE, Mesh(dp=2, fsdp=2), "model.norm.weight", ["0:16", "16:32", "0:16", "16:32"]),
        (DENSE, Mesh(fsdp=2, tp=2), "model.layers.0.self_attn.q_proj.bias", ["0:8", "16:24", "8:16", "24:32"]),
        (DENSE, Mesh(pp=3), "model.embed_tokens.weight", ["0:101,0:32", None, "0:101,0:32"]),
        (DENSE, Mesh(pp=2), "model.layers.1.input_layernorm.weight", ["0:32", None]),
        (MOE, Mesh(pp=3), "model.embed_tokens.weight", ["0:101,0:32", None, None]),
        (MOE, Mesh(pp=3), "model.norm.weight", [None, None, "0:32"]),
        (MOE, Mesh(ep=2), "model.layers.0.mlp.gate.weight", ["0:4,0:32", "0:4,0:32"]),
        (MOE, Mesh(fsdp=2, ep=2), "model.layers.0.mlp.experts.1.up_proj.weight", [None, None, "0:16,0:32", None]),
        (MOE, Mesh(tp=2), "model.layers.0.mlp.experts.3.up_proj.weight", ["0:8,0:32", "8:16,0:32"]),
        (MOE, Mesh(ep=2, tp=2), "model.layers.0.mlp.experts.3.down_proj.weight", [None, None, "0:32,0:8", "0:32,8:16"]),
        (GPT2, Mesh(tp=2), "transformer.h.0.mlp.c_fc.weight", ["0:32,0:64", "0:32,64:128"]),
        (GPT2, Mesh(tp=2), "transformer.h.0.mlp.c_proj.weight", ["0:64,0:32", "64:128,0:32"]),
    ],
)
def test_each_rank_holds_its_box(settings, mesh, name, expected):
    assert boxes(trainer_manifests(skeleton(settings), mesh, "float32"), name) == expected


@pytest.mark.parametrize("settings", [DENSE, MOE, GPT2])
def test_a_whole_rollout_has_the_manifest_of_a_packed_layout(settings):
    model = AutoModelForCausalLM.from_config(model_config(settings), dtype=torch.float16)
    assert rollout_manifests(skeleton(settings), Mesh(), "float16") == [Layout.packed(shards(model)).manifest]


@pytest.mark.parametrize("settings", [MOE, GRANITE])
def test_a_rank_receives_its_experts_and_all_of_the_rest(settings):
    model = skeleton(settings)
    sources = Sources(trainer_manifests(model, Mesh(pp=2, dp=2, fsdp=3, ep=2, tp=2), "float32"))
    received = traffic(sources, rollout_manifests(model, Mesh(ep=4), "bfloat16")).nbytes.sum(axis=0)
    experts = settings["num_hidden_layers"] * 4 * 3 * 16 * 32
    assert received.tolist() == [2 * (model.parameters - experts + experts // 4)] * 4


def shard_for_real(settings, dp, fsdp, tp):
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard
    from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

    model = AutoModelForCausalLM.from_config(model_config(settings), dtype=torch.float32)
    mesh = init_device_mesh("cpu", (dp, fsdp, tp), mesh_dim_names=("dp", "fsdp", "tp"))
    if tp > 1:
        plan = {f"model.layers.*.*.{name}_proj": ColwiseParallel() for name in ("q", "k", "v", "gate", "up")}
        plan |= {f"model.layers.*.*.{name}_proj": RowwiseParallel() for name in ("o", "down")}
        parallelize_module(
            model, mesh["tp"], plan | {"model.embed_tokens": RowwiseParallel(), "lm_head": ColwiseParallel()}
        )
    fully_shard(model, mesh=mesh["dp", "fsdp"] if dp > 1 else mesh["fsdp"])
    return Layout.mirrored(shards(model)).manifest.encode()


@pytest.mark.parametrize(
    ("settings", "mesh"),
    [
        (MOE, Mesh(fsdp=3)),
        (DENSE, Mesh(dp=2, fsdp=2)),
        (DENSE | {"tie_word_embeddings": False, "vocab_size": 100}, Mesh(fsdp=2, tp=2)),
    ],
    ids=["uneven-experts", "hsdp", "fsdp-over-tp"],
)
def test_traffic_equals_that_of_a_real_fsdp2_group(workers, settings, mesh):
    model = skeleton(settings)
    real = workers.run(shard_for_real, mesh.ranks, settings, mesh.dp, mesh.fsdp, mesh.tp)
    replica = rollout_manifests(model, Mesh(tp=4), "bfloat16")
    expected = traffic(Sources([Manifest.decode(manifest) for manifest in real]), replica)
    planned = traffic(Sources(trainer_manifests(model, mesh, "float32")), replica)
    np.testing.assert_array_equal(planned.nbytes, expected.nbytes)
    np.testing.assert_array_equal(planned.writes, expected.writes)

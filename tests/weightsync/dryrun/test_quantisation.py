import json
import re
from pathlib import Path

import pytest
import torch
from transformers import AutoModelForCausalLM

from tests.blocks import fp8_model
from tests.weightsync.dryrun.tiny import DENSE, MOE, skeleton
from tests.weightsync.weights.reference import ARCHITECTURES
from weightsync.config import load
from weightsync.dryrun.job import forecast_job
from weightsync.dryrun.manifests import rollout_manifests
from weightsync.dryrun.mesh import Mesh
from weightsync.dryrun.quantisation import Quantisation
from weightsync.errors import PlanError
from weightsync.job.config import JobConfig
from weightsync.layout import Layout
from weightsync.models import model_config
from weightsync.shard import with_scales
from weightsync.weights import shards

CONFIGS = Path(__file__).parents[3] / "configs"
DEEPSEEK = ARCHITECTURES["DeepseekV3ForCausalLM"] | {"model_type": "deepseek_v3"}
UNBIASED = DENSE | {"attention_bias": False, "tie_word_embeddings": False}


def in_blocks(settings, block, **more):
    return settings | {"quantization_config": {"quant_method": "fp8", "weight_block_size": block, **more}}


def described(manifest):
    return sorted(zip(manifest.names, manifest.dtypes, manifest.formats, manifest.sizes.tolist(), strict=True))


def quantisation(settings):
    return Quantisation.of(skeleton(settings), model_config(settings))


@pytest.mark.parametrize(
    ("settings", "kept"), [(UNBIASED, ["model.layers.1.mlp", "lm_head"]), (MOE, None), (DEEPSEEK, None)]
)
def test_a_whole_rollout_has_the_manifest_of_transformers_own_fp8_model(settings, kept, tmp_path):
    model = AutoModelForCausalLM.from_config(model_config(settings), dtype=torch.bfloat16)
    real = Layout.packed(with_scales(shards(fp8_model(model, tmp_path, (8, 8), modules_to_not_convert=kept)))).manifest
    planned = quantisation(in_blocks(settings, [8, 8], modules_to_not_convert=kept))
    [manifest] = rollout_manifests(planned.model, Mesh(), "bfloat16", planned.formats)
    assert (described(manifest), manifest.nbytes) == (described(real), real.nbytes)


@pytest.mark.parametrize(
    "settings",
    [
        MOE | {"model_type": "qwen2_moe", "shared_expert_intermediate_size": 16},  # Its shared expert has a gate.
        ARCHITECTURES["LlavaForConditionalGeneration"] | {"model_type": "llava"},
    ],
)
def test_gates_heads_and_vision_towers_are_kept(settings):
    names = quantisation(settings).formats
    assert {name.split(".")[-2] for name in names} == {f"{each}_proj" for each in (*"qkvo", "gate", "up", "down")}
    assert not any("vision" in name for name in names)


def test_bytes_have_the_scales_and_memory_has_the_trainers_copy():
    forecast = forecast_job(JobConfig(model=DENSE, rollout={"quant": "fp8", "replicas": 2}))
    projections, matrices = 3 * 32 * (2 * 32 + 2 * 8 + 3 * 48), 3 * 7
    nbytes = projections + 4 * matrices + 2 * (forecast.parameters - projections)
    assert [(load.nbytes, load.memory_bytes) for load in forecast.rollouts] == [(nbytes, 2 * nbytes)] * 2
    [trainer] = forecast.trainers
    assert projections + 4 * matrices <= trainer.memory_bytes - trainer.weights_bytes <= projections + 128 * matrices


@pytest.mark.parametrize(
    ("model", "tp", "expected"),
    [
        (in_blocks(DENSE, [4, 8]), 4, "tp=4 gives a rank 12 of the 48 columns of .*down_proj.*; use a tp of 1 or 2$"),
        (in_blocks(MOE, [4, 4]), 8, "tp=8 gives a rank 2 of the 16 rows .* of 4; use a tp of 1, 2 or 4, and ep for"),
        ({"model_type": "gpt2", "n_layer": 1}, 1, "quant=fp8 finds no linear layer"),
    ],
)
def test_a_cut_through_a_block_is_refused_with_the_sizes_that_work(model, tp, expected):
    with pytest.raises(PlanError) as caught:
        forecast_job(JobConfig(model=model, rollout={"tp": tp, "quant": "fp8"}))
    [fault] = caught.value.faults
    assert re.match(f"rollout.{expected}", fault)


def test_trainers_may_cut_through_blocks():
    layouts = {"trainer": {"fsdp": 3, "tp": 8}, "rollout": {"tp": 4, "ep": 2, "quant": "fp8"}}
    forecast = forecast_job(JobConfig(model=in_blocks(MOE, [4, 4]), **layouts))
    assert all(load.nbytes == load.weights_bytes for load in forecast.rollouts)


def test_the_shipped_configs_layouts_fit_its_model():
    job = load(CONFIGS / "qwen3-235b-a22b-fp8.yaml", JobConfig)
    two_layers = json.loads(Path(job.model).read_text()) | {"num_hidden_layers": 2}
    forecast = forecast_job(job.model_copy(update={"model": two_layers}))
    assert [load.nbytes for load in forecast.rollouts] == [load.weights_bytes for load in forecast.rollouts]
    assert all(load.memory_bytes > load.weights_bytes for load in forecast.trainers)

"""Where the checkpoint's names come from, FP8 checkpoints, and the manual."""

import json
import re
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
import transformers
from safetensors.torch import save_file

import weightsync as ws
from tests.channels import assert_same_bits, deliver, split, train, trained
from tests.channels import channel as channel
from tests.rollout.traced.engines import Engine, assert_same_state, meta, parameter, traced
from weightsync.rollout.traced import catalog, state

FP8 = torch.float8_e4m3fn
MANUAL = Path(__file__).parents[3] / "docs/engines.md"


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    sizes = {"hidden_size": 8, "moe_intermediate_size": 4, "vocab_size": 11, "num_hidden_layers": 1, "head_dim": 4}
    config = transformers.Qwen3MoeConfig(num_attention_heads=2, num_key_value_heads=1, num_experts=2, **sizes)
    model, folder = transformers.Qwen3MoeForCausalLM(config).bfloat16(), tmp_path_factory.mktemp("model")
    model.save_pretrained(folder, max_shard_size=400)
    return model, folder


def test_a_folder_a_config_and_a_model_list_the_same_tensors(saved, tmp_path):
    model, folder = saved
    specs = catalog.read(folder)
    assert specs["model.layers.0.mlp.experts.1.down_proj.weight"] == ((8, 4), torch.bfloat16)
    model.config.save_pretrained(tmp_path)
    assert specs == catalog.read(str(tmp_path)) == catalog.read(model)


def test_a_hub_id_is_read_from_the_cache(tmp_path, monkeypatch):
    repository = tmp_path / "models--someone--tiny"
    for folder in ("refs", f"snapshots/{'0' * 40}"):
        (repository / folder).mkdir(parents=True)
    (repository / "refs/main").write_text("0" * 40)
    (repository / folder / "config.json").write_text("{}")
    save_file({"w": torch.zeros(2, 3).to(FP8)}, repository / folder / "model.safetensors")
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    assert catalog.read("someone/tiny") == {"w": ((2, 3), FP8)}


def test_what_is_no_checkpoint_is_refused(tmp_path):
    with pytest.raises(ws.PlanError, match="no model at"):
        catalog.read(tmp_path)
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "llama", "quantization_config": {"bits": 8}}))
    with pytest.raises(ws.PlanError, match="which tensors are quantised"):
        catalog.read(tmp_path)
    (tmp_path / "model.safetensors").write_text("version https://git-lfs")
    with pytest.raises(ws.PlanError, match="safetensors headers"):
        catalog.read(tmp_path)


def test_weights_that_do_not_fit_in_the_spool_come_back_from_its_file(channel, monkeypatch):
    monkeypatch.setattr(state, "_SPOOL_BYTES", 64)
    monkeypatch.setattr(state, "_CHUNK_BYTES", 40)
    shapes = {"a": (7, 5), "b": (9,)}
    model = Engine(shapes)
    model.load_weights(trained(1, shapes).items())
    traced(channel, model, meta(shapes), mode="copy")
    for name, tensor in trained(1, shapes).items():
        assert_same_bits(model.get_parameter(name), tensor)
        assert model.get_parameter(name).untyped_storage().resizable()


# ---- FP8 ----

SHAPES = {"gate.weight": (256, 130), "up.weight": (256, 130)}
QUANTISED = meta(SHAPES, FP8) | meta({f"{name}_scale_inv": (2, 2) for name in SHAPES})


def fp8_engine(change_scale=lambda scale: scale, rows=128):
    """Keeps the last rows of gate and of up."""

    def load(engine, name, tensor):
        target = (engine.scales if "scale" in name else engine.values).chunk(2)[name.startswith("up")]
        target.copy_((change_scale(tensor) if name == "up.weight_scale_inv" else tensor)[-len(target) :])

    engine = Engine({"scales": (2, 2)}, load)
    engine.values = parameter(2 * rows, 130, dtype=FP8)
    return engine


def quantised(weights):
    for name, weight in weights.items():
        blocks = torch.nn.functional.pad(weight.float(), (0, 126)).view(2, 128, 2, 128)
        scale = blocks.abs().amax((1, 3), keepdim=True).clamp(min=1e-4) / 448
        yield name, (blocks / scale).clamp(-448, 448).view(256, 256)[:, :130].to(FP8)
        yield f"{name}_scale_inv", scale.view(2, 2)


@pytest.mark.parametrize("change_scale", [torch.clone, torch.reciprocal])
def test_a_bf16_trainer_feeds_an_engine_that_loads_fp8_checkpoints(channel, change_scale):
    model, source = fp8_engine(change_scale), split(trained(0, SHAPES, torch.bfloat16), 3)
    receiver, trainers = traced(channel, model, QUANTISED, replica="a"), channel.trainers(source)
    assert list(receiver.whole) == ([] if change_scale is torch.clone else ["up.weight", "up.weight_scale_inv"])
    for version in (1, 2):
        train(source, version)
        deliver(trainers, receiver)
        cold = fp8_engine(change_scale)
        cold.load_weights(quantised(trained(version, SHAPES, torch.bfloat16)))
        assert_same_state(model, cold)


def test_an_fp8_engine_needs_its_scales_and_whole_blocks(channel):
    with pytest.raises(ws.PlanError, match="scales: load_weights writes nothing"):
        traced(channel, fp8_engine(), meta(SHAPES, torch.bfloat16), replica="a")
    with pytest.raises(ws.PlanError, match="split an FP8 block"):
        traced(channel, fp8_engine(rows=64), QUANTISED, replica="a")


# ---- The manual ----


def test_the_manuals_example_runs(channel, tmp_path):
    shapes, store = {"layer.weight": (4, 4)}, dist.HashStore()
    save_file(trained(0, shapes), tmp_path / "model.safetensors")
    model, source, processed = Engine(shapes), trained(1, shapes), []
    model.layer.process_weights_after_loading = lambda: processed.append(model.layer.weight.clone())
    names = {"model": model, "checkpoint": tmp_path, "store": store}
    setup, swap = re.findall(r"```python\n(.*?)```", MANUAL.read_text(), re.DOTALL)[0].split("...\n")
    exec(setup, names)
    with names["receiver"]:
        channel.sender(source, store=store).sync()
        exec(swap, names)
    [seen] = processed
    assert_same_bits(seen, source["layer.weight"])

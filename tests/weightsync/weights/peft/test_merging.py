"""A merging Watch, against PEFT's own merge of a copy of the model that was never sharded."""

import peft
import pytest
import torch
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.multiprocessing.reductions import StorageWeakRef
from torch.profiler import ProfilerActivity, profile

from tests.channels import assert_same_bits, values
from tests.weightsync.weights.parallel import together
from tests.weightsync.weights.peft.rig import (
    MODELS,
    llama,
    lora,
    merged_by_peft,
    moe,
    network,
    parallelised,
    seeded,
    step,
)
from tests.weightsync.weights.reference import assert_holds, mlp, saved, snapshot
from weightsync import PlanError, shards
from weightsync.weights import Watch
from weightsync.weights.peft import lora as arithmetic

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


def listed(watch):
    found = watch.shards()
    watch.refresh()
    return found


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("build", MODELS.values(), ids=MODELS)
def test_the_shards_equal_pefts_merge_and_the_model_is_untouched(build, dtype, tmp_path, monkeypatch):
    monkeypatch.setattr(arithmetic, "TILE", 50)
    model = seeded(build(dtype))
    watch = Watch(model, merging=True)
    found = watch.shards()
    for _ in range(2):
        step(model)
        before = snapshot(model)
        assert not watch.changed()
        with torch.autocast("cpu"):
            watch.refresh()
        assert_holds(found, saved(merged_by_peft(model), tmp_path))
        for name, tensor in model.state_dict().items():
            assert_same_bits(tensor, before[name], name)


def test_a_box_of_one_row_or_column_is_summed_like_the_whole():
    b, a = values("b", (6, 32), 0), values("a", (32, 6), 0)
    if not torch.equal(b[4:] @ a, (b @ a)[4:]) or not torch.equal(b @ a[:, 4:], (b @ a)[:, 4:]):
        pytest.skip("this BLAS sums in an order that depends on the matrices' shapes")
    rows, columns, term = torch.zeros(6, 6), torch.zeros(6, 6), arithmetic.Term(b, a, 1.0)
    for at in (4, 5):
        arithmetic.add(term, rows[at : at + 1], (at, 0))
        arithmetic.add(term, columns[:, at : at + 1], (0, at))
    assert_same_bits(rows[4:], (b @ a)[4:])
    assert_same_bits(columns[:, 4:], (b @ a)[:, 4:])


def test_wrappers_around_adapted_layers_are_seen_through():
    model = seeded(lora(mlp(), ["0", "1"]))
    expected = snapshot(merged_by_peft(model))
    base = model.get_base_model()
    base[0] = checkpoint_wrapper(base[0])
    base[1].base_layer = checkpoint_wrapper(base[1].base_layer)
    assert_holds(listed(Watch(torch.compile(model, backend="eager"), merging=True)), expected)


# ---- Ties ----


def test_an_adapter_on_one_name_of_a_tied_weight_unties_it():
    model = seeded(lora(llama(tie_word_embeddings=True), ["lm_head"]))
    found = {shard.name: shard.tensor for shard in listed(Watch(model, merging=True))}
    rollout = llama()
    rollout.load_state_dict(found)
    rollout.model.rotary_emb = model.get_base_model().model.rotary_emb
    tokens = torch.arange(8)[None]
    torch.testing.assert_close(rollout(tokens).logits, model(tokens).logits)
    assert_same_bits(found["model.embed_tokens.weight"], model.get_input_embeddings().weight)


def test_tied_adapters_keep_the_tie_and_are_added_once():
    model = seeded(lora(llama(tie_word_embeddings=True), ["embed_tokens"], ensure_weight_tying=True))
    found = {shard.name: shard.tensor for shard in listed(Watch(model, merging=True))}
    assert found["lm_head.weight"].data_ptr() == found["model.embed_tokens.weight"].data_ptr()
    embed = model.get_input_embeddings()
    assert_same_bits(found["lm_head.weight"], embed.base_layer.weight + embed.get_delta_weight("default"))


def test_an_adapted_weight_that_is_tied_to_another_pipeline_stage_is_refused():
    model = lora(llama(tie_word_embeddings=True), ["embed_tokens"])
    model.get_base_model().lm_head = None
    with pytest.raises(PlanError, match=r"embed_tokens\.weight: it has an adapter.*ties it to lm_head\.weight"):
        Watch(model, merging=True).shards()


# ---- Changes between syncs ----


def test_merging_disabling_and_rescaling_are_followed():
    model = seeded(lora(mlp(), ["1"], modules_to_save=["2"]))
    watch = Watch(model, merging=True)
    assert_holds(listed(watch), snapshot(merged_by_peft(model)))
    with model.disable_adapter():
        assert watch.changed()
        base = model.get_base_model()
        plain = nn.Sequential(base[0], base[1].base_layer, base[2].original_module)
        assert_holds(listed(watch), snapshot(plain))
    assert watch.changed()
    found = listed(watch)
    base[1].scale_layer(3)
    watch.refresh()
    expected = snapshot(merged_by_peft(model))
    assert_holds(found, expected)
    model.merge_adapter()
    assert watch.changed()
    assert_holds(listed(watch), expected)


def test_the_scratch_copy_is_allocated_once_and_can_be_released():
    model = lora(mlp(), ["1"])
    watch = Watch(model, merging=True)
    scratch = StorageWeakRef(listed(watch)[2].tensor.untyped_storage())
    weight = model.get_base_model()[1].weight
    old = StorageWeakRef(weight.untyped_storage())
    weight.data = weight.data.clone()
    assert old.expired()
    assert watch.changed()
    assert StorageWeakRef(listed(watch)[2].tensor.untyped_storage()) == scratch
    watch.release()
    assert scratch.expired()


def test_temporary_memory_is_a_tile_whatever_the_weights_size(monkeypatch):
    monkeypatch.setattr(arithmetic, "TILE", 4096)
    watch = Watch(lora(nn.Sequential(nn.Linear(256, 256)).bfloat16(), ["0"]), merging=True)
    watch.shards()
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as profiler:
        watch.refresh()
    assert max(event.self_cpu_memory_usage for event in profiler.events()) == 4096 * 4


# ---- Refusals ----


def fp8_base():
    model = lora(mlp(), ["1"])
    model.get_base_model()[1].base_layer.to(torch.float8_e4m3fn)
    return model


def partly_merged():
    model = lora(mlp(), ["1"])
    model.add_adapter("other", peft.LoraConfig(r=2, target_modules=["1"]))
    model.base_model.set_adapter(["default", "other"])
    model.merge_adapter(["default"])
    return model


def disabled_but_merged():
    model = lora(mlp(), ["1"])
    model.merge_adapter()
    model.base_model.disable_adapter_layers()
    return model


def normalised():
    base = mlp()
    nn.utils.parametrizations.weight_norm(base[1])
    return lora(base, ["1"])


REFUSED = {
    "DoraLinearVariant.*merge_adapter": lambda: lora(mlp(), ["1"], use_dora=True),
    "ia3.*merge_adapter": lambda: peft.get_peft_model(
        mlp(), peft.IA3Config(target_modules=["1"], feedforward_modules=[])
    ),
    "Conv1d is not": lambda: lora(nn.Sequential(nn.Conv1d(2, 2, 3)), ["0"]),
    "quantised.*adapter_shards": fp8_base,
    "has no bias": lambda: lora(llama(), ["q_proj"], lora_bias=True),
    "computed, not a parameter": normalised,
    "'other' is not": partly_merged,
    "disabled but still merged": disabled_but_merged,
}


@pytest.mark.parametrize("message", REFUSED)
def test_what_is_not_computed_is_refused_with_the_remedy(message):
    with pytest.raises(PlanError, match=message):
        Watch(REFUSED[message](), merging=True).shards()


def test_a_freed_factor_is_refused_and_not_read():
    model = lora(mlp(), ["1"])
    watch = Watch(model, merging=True)
    watch.shards()
    model.get_base_model()[1].lora_A.default.weight.untyped_storage().resize_(0)
    with pytest.raises(PlanError, match=r"1\.weight's LoRA factor 1: its storage has been freed"):
        watch.refresh()


def test_only_a_merging_watch_lists_the_scratch_copy():
    model = lora(mlp(), ["1"])
    listed(Watch(model, merging=True))
    for read in (lambda: shards(model), Watch(model).shards):
        with pytest.raises(PlanError, match="active but not merged"):
            read()


# ---- Process groups ----


def merge_twice(build, layout):
    model = build()
    trained = [name for name, parameter in model.named_parameters() if parameter.requires_grad]
    wrapped = parallelised(model, layout)
    watch = Watch(wrapped, merging=True)
    found = listed(watch)
    if layout == "gathered layers":
        model.get_base_model().up.reshard()
    with torch.no_grad():
        for name in trained:
            model.get_parameter(name).mul_(-0.5)
    changed = watch.changed()
    watch.refresh()
    return changed, found


@pytest.mark.parametrize(
    ("build", "layout"),
    [
        *((network, layout) for layout in ("ddp", "fsdp", "hsdp", "tp", "fsdp over tp", "gathered layers")),
        (moe, "fsdp"),
    ],
)
def test_ranks_merge_their_own_boxes(workers, build, layout, tmp_path):
    model = build()
    step(model)
    merged = merged_by_peft(model)
    expected = saved(merged, tmp_path) if build is moe else snapshot(merged)
    changed, by_rank = zip(*workers.run(merge_twice, 4, build, layout), strict=True)
    assert not any(changed)
    found = together(by_rank)
    held = {name: sum(s.tensor.numel() for s in found if s.name == name) // t.numel() for name, t in expected.items()}
    assert min(held.values()) >= 1
    assert_holds(found, expected, held)

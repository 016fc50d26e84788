import pytest
import torch
import transformers
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from transformers.core_model_loading import ConversionOps, Interleave, PermuteForRope, WeightConverter

from tests.weightsync.weights.reference import ARCHITECTURES, assert_holds, assert_views, saved, snapshot, tiny
from weightsync import PlanError, shards


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_shards_are_views_of_what_save_pretrained_writes(architecture, tmp_path):
    model = tiny(architecture)
    found = shards(model)
    assert_holds(found, saved(model, tmp_path))
    assert_views(found, model)


@pytest.mark.parametrize("architecture", ["MixtralForCausalLM", "LlavaForConditionalGeneration"])
def test_a_loaded_model_gives_its_checkpoint_every_time(architecture, tmp_path):
    expected = saved(tiny(architecture), tmp_path)
    model = getattr(transformers, architecture).from_pretrained(tmp_path)
    assert_holds(shards(model), expected)
    with torch.inference_mode():
        assert_holds(shards(model), expected)


def test_a_model_on_the_meta_device_gives_the_same_boxes():
    def boxes(model):
        return [(shard.name, shard.shape, shard.offset, shard.tensor.shape) for shard in shards(model)]

    model = tiny("DeepseekV3ForCausalLM")
    with torch.device("meta"):
        assert boxes(type(model)(model.config)) == boxes(model)


def test_a_wrapped_model_inside_another_module_keeps_its_place(tmp_path):
    policy, value = tiny("MixtralForCausalLM"), nn.Linear(2, 1, bias=False)
    expected = {f"policy.{name}": tensor for name, tensor in saved(policy, tmp_path).items()}
    policy.model.layers[0] = checkpoint_wrapper(policy.model.layers[0])
    policy.model = torch.compile(policy.model, backend="eager")
    model = nn.ModuleDict({"policy": torch.compile(policy, backend="eager"), "value": value})
    assert_holds(shards(model), expected | {"value.weight": value.weight})


def test_a_state_dict_keeps_its_names():
    model = tiny("MixtralForCausalLM")
    assert_holds(shards(model.state_dict()), snapshot(model))


@pytest.mark.parametrize("absent", [None, "lm_head", "model.embed_tokens"])
@pytest.mark.parametrize("tied", [True, False])
def test_a_stage_that_holds_one_of_two_tied_weights_lists_both(absent, tied):
    model = tiny("LlamaForCausalLM", tie_word_embeddings=tied)
    expected = snapshot(model)
    if absent:
        model.set_submodule(absent, nn.Identity())
        if not tied:
            del expected[f"{absent}.weight"]
    assert_holds(shards(model), expected)


def converted_llama(operation):
    model = tiny("LlamaForCausalLM")
    model._weight_conversions = [WeightConverter("wq.weight", "q_proj.weight", [operation])]
    return model


@pytest.mark.parametrize("operation", [PermuteForRope(), Interleave(0), Interleave(1)], ids=["rope", "rows", "columns"])
def test_a_permutation_becomes_several_views(operation, tmp_path):
    model = converted_llama(operation)
    assert_holds(shards(model), saved(model, tmp_path))
    assert_views(shards(model), model)


class Halve(ConversionOps):
    def convert(self, tensors, target_patterns, **_):
        [[tensor]] = tensors.values()
        return {target_patterns[0]: tensor / 2}

    @property
    def reverse_op(self):
        return self


def test_a_conversion_that_computes_is_listed_as_in_memory_under_a_marked_name():
    model = converted_llama(Halve())
    expected = {name + ":unconverted" * ("q_proj" in name): tensor for name, tensor in snapshot(model).items()}
    assert_holds(shards(model), expected)


def test_a_conversion_with_no_reverse_is_refused_with_the_remedy():
    class OneWay(Halve):
        reverse_op = ConversionOps.reverse_op

    with pytest.raises(PlanError, match=r"LlamaForCausalLM.*state_dict\(\) on both sides"):
        shards(converted_llama(OneWay()))

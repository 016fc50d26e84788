import pytest
import torch

from tests.weightsync.weights.peft.rig import lora
from tests.weightsync.weights.reference import mlp, tiny
from weightsync.weights import Watch


def watching(model):
    watch = Watch(model, merging=True)
    watch.shards()
    return watch


def test_what_is_neither_trained_nor_adapted_is_frozen():
    base = mlp()
    base[0].register_buffer("running", torch.ones(2))
    assert watching(lora(base, ["1"], modules_to_save=["2"])).frozen == {"0.weight", "0.bias"}


def test_only_a_peft_model_has_frozen_tensors():
    for weights in (mlp().requires_grad_(False), mlp().state_dict()):
        watch = watching(weights)
        assert not watch.frozen


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_a_weight_that_peft_could_merge_into_is_not_frozen():
    model = lora(tiny("LlamaForCausalLM", tie_word_embeddings=True), ["lm_head"])
    with model.disable_adapter():
        watch = watching(model)
        assert {shard.name for shard in watch.shards()} - watch.frozen == {
            "lm_head.weight",
            "model.embed_tokens.weight",
        }


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_experts_are_frozen_under_their_checkpoint_names():
    frozen = watching(lora(tiny("Qwen3MoeForCausalLM"), [], target_parameters=["down_proj"])).frozen
    assert "model.layers.0.mlp.experts.4.up_proj.weight" in frozen
    assert not any("down_proj" in name for name in frozen)


def test_a_tensor_that_comes_to_be_trained_is_frozen_no_longer():
    base = mlp()
    watch = watching(model := lora(base, ["1"]))
    model(torch.ones(4)).backward()
    torch.optim.AdamW(model.parameters()).step()
    assert not watch.changed()
    base[0].weight.requires_grad_()
    assert watch.changed()
    watch.shards()
    assert "0.weight" not in watch.frozen

"""Tiny models whose elements all differ, and a comparison of shards with whole tensors."""

from copy import deepcopy

import torch
from torch import nn


def numbered(model):
    """Give every element its own value."""
    start = 1
    for tensor in (*model.parameters(), *(buffer for buffer in model.buffers() if buffer.is_floating_point())):
        tensor.data.copy_(torch.arange(start, start + tensor.numel()).view(tensor.shape))
        start += tensor.numel()
    assert start < 2**24  # fp32 holds each exactly.
    return model


def mlp(hidden=8):
    return numbered(nn.Sequential(nn.Linear(4, hidden), nn.Linear(hidden, 4), nn.Linear(4, 1)))


def snapshot(model):
    return {name: tensor.clone() for name, tensor in model.state_dict().items()}


def assert_holds(shards, expected, copies=1):
    """The shards hold each element of `expected` exactly `copies` times, and nothing else."""
    assert {shard.name for shard in shards} == set(expected)
    counts = {name: torch.zeros(tensor.shape, dtype=torch.int64) for name, tensor in expected.items()}
    for shard in shards:
        box = tuple(slice(start, start + size) for start, size in zip(shard.offset, shard.tensor.shape, strict=True))
        assert shard.shape == expected[shard.name].shape, shard
        assert torch.equal(shard.tensor, expected[shard.name][box]), shard
        counts[shard.name][box] += 1
    for name, count in counts.items():
        assert (count == (copies[name] if isinstance(copies, dict) else copies)).all(), name


def assert_views(shards, model):
    storages = {tensor.untyped_storage().data_ptr() for tensor in (*model.parameters(), *model.buffers())}
    assert {shard.tensor.untyped_storage().data_ptr() for shard in shards} <= storages


TEXT = {
    "vocab_size": 32,
    "hidden_size": 16,
    "intermediate_size": 8,  # Fused gate and up are then square, which would hide a transposition.
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
VISION = {"hidden_size": 16, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
EXPERTS = {"num_experts_per_tok": 2, "moe_intermediate_size": 8}
ARCHITECTURES = {
    "LlamaForCausalLM": TEXT,
    "GPT2LMHeadModel": {"vocab_size": 32, "n_embd": 16, "n_layer": 1, "n_head": 2, "tie_word_embeddings": False},
    "Qwen3MoeForCausalLM": TEXT | EXPERTS | {"num_experts": 5},
    "MixtralForCausalLM": TEXT | {"num_local_experts": 4},
    "DeepseekV3ForCausalLM": TEXT
    | EXPERTS
    | {"n_routed_experts": 4, "first_k_dense_replace": 1, "q_lora_rank": 4, "kv_lora_rank": 4, "n_group": 1},
    "GptOssForCausalLM": TEXT | {"num_local_experts": 4, "head_dim": 8},
    "LlavaForConditionalGeneration": {
        "text_config": TEXT | {"model_type": "llama"},
        "vision_config": VISION | {"model_type": "clip_vision_model", "image_size": 8, "patch_size": 4},
    },
    "NomicBertModel": TEXT | {"max_position_embeddings": 8},  # Its checkpoint fuses what its memory keeps apart.
}


def tiny(architecture, **overrides):
    import transformers

    kind = getattr(transformers, architecture)
    return numbered(kind(kind.config_class(**deepcopy(ARCHITECTURES[architecture]) | overrides)))


def saved(model, folder):
    from safetensors.torch import load_file

    model.save_pretrained(folder)
    return {name: tensor.clone() for name, tensor in load_file(folder / "model.safetensors").items()}

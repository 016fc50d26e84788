"""Give a GPT model's tensors the names and shapes of a Hugging Face checkpoint, by the role that each has in Megatron.

The names are those of Llama, Qwen and DeepSeek. Other families differ from them by a `rename`.
"""

import re
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

from weightsync.errors import PlanError
from weightsync.weights.boxes import Box, Held, concatenate
from weightsync.weights.megatron import pieces

Named = Iterator[tuple[str, Held]]

_EMBEDDING, _HEAD = "embedding.word_embeddings.weight", "output_layer.weight"
_OUTER = {
    _EMBEDDING: "model.embed_tokens.weight",
    _HEAD: "lm_head.weight",
    "output_layer.bias": "lm_head.bias",
    "embedding.position_embeddings.weight": "model.embed_positions.weight",
    "decoder.final_layernorm.weight": "model.norm.weight",
    "decoder.final_layernorm.bias": "model.norm.bias",
}
# What precedes "weight" or "bias". Transformer Engine keeps a norm in the linear layer after it, as `layer_norm_`.
_LAYER = {
    "input_layernorm.": "input_layernorm.",
    "self_attention.linear_qkv.layer_norm_": "input_layernorm.",
    "self_attention.q_layernorm.": "self_attn.q_norm.",
    "self_attention.k_layernorm.": "self_attn.k_norm.",
    "self_attention.linear_proj.": "self_attn.o_proj.",
    "pre_mlp_layernorm.": "post_attention_layernorm.",
    "mlp.linear_fc1.layer_norm_": "post_attention_layernorm.",
    "mlp.router.": "mlp.gate.",
    "mlp.router.expert_": "mlp.gate.e_score_correction_",
    "mlp.shared_experts.gate_": "mlp.shared_expert_gate.",
}
_LATENT_LAYER = _LAYER | {
    "self_attention.linear_q_proj.": "self_attn.q_proj.",
    "self_attention.linear_q_down_proj.": "self_attn.q_a_proj.",
    "self_attention.q_layernorm.": "self_attn.q_a_layernorm.",
    "self_attention.linear_q_up_proj.layer_norm_": "self_attn.q_a_layernorm.",
    "self_attention.linear_q_up_proj.": "self_attn.q_b_proj.",
    "self_attention.linear_kv_down_proj.": "self_attn.kv_a_proj_with_mqa.",
    "self_attention.kv_layernorm.": "self_attn.kv_a_layernorm.",
    "self_attention.linear_kv_up_proj.layer_norm_": "self_attn.kv_a_layernorm.",
    "self_attention.linear_kv_up_proj.": "self_attn.kv_b_proj.",
}
_IN_LAYER = re.compile(r"decoder\.layers\.(\d+)\.(.*)(weight|bias)")
_MLP = re.compile(r"(mlp\.(?:shared_experts\.|experts\.experts\.)?)linear_fc([12])\.")

# Options under which names and shapes would match, and the values might not.
_REFUSED = {
    "layernorm_zero_centered_gamma": "norms keep their scale minus one, which most checkpoints do not",
    "rotary_interleaved": "the rows of each q and k head are in an order that most checkpoints do not use",
    "attention_output_gate": "linear_qkv also holds a gate, whose place in the checkpoint depends on the model",
    "fp8_param": "parameters are in Transformer Engine's own format",
    "fp4_param": "parameters are in Transformer Engine's own format",
}


def to_checkpoint(chunks: list[Any], hold: pieces.Hold) -> list[tuple[str, Held]]:
    """What is added beside the embedding, decoder and head, such as `mtp` or a value head, keeps Megatron's name."""
    vocab_size = _vocab_size(chunks)
    return [named for chunk in chunks for named in _convert(chunk, vocab_size, hold)]


def _vocab_size(chunks: list[Any]) -> int:
    """Megatron-Core itself knows only the padded size. Each chunk may have a config of its own, and one is enough."""
    padded: int = chunks[0].vocab_size
    given = (getattr(chunk.config, "vocab_size", None) for chunk in chunks)
    size = next((size for size in given if size is not None), padded)
    if not isinstance(size, int) or not 0 < size <= padded:
        raise PlanError(
            f"config.vocab_size is {size!r}, but the Megatron model has {padded} rows with its padding; "
            "set it to the vocab_size of the checkpoint"
        )
    return size


def _convert(model: Any, vocab_size: int, hold: pieces.Hold) -> list[tuple[str, Held]]:
    faults = [
        f"the Megatron model has {option}, so {reason}; turn it off, or describe the tensors with Shards"
        for option, reason in _REFUSED.items()
        if getattr(model.config, option, False)
    ]
    if faults:
        raise PlanError(faults)
    configs = {layer.layer_number - 1: layer.config for layer in model.decoder.layers}
    named: list[tuple[str, Held]] = []
    for key, held in pieces.read(model, hold).items():
        if key in _OUTER:
            named += _outer(key, held, model, vocab_size)
        elif (match := _IN_LAYER.fullmatch(key)) and (parts := _in_layer(match[2], held, configs[int(match[1])])):
            named += [(f"model.layers.{match[1]}.{stem}{match[3]}", part) for stem, part in parts]
        elif key.startswith(("embedding.", "decoder.", "output_layer.")):
            # Were it only ignored, as tensors that nobody wants are, rollouts would run without it.
            faults.append(
                f"{key}: its place in a Hugging Face checkpoint is not known; "
                "if it is an adapter, merge and remove it, and otherwise describe the model's tensors with Shards"
            )
        else:
            named.append((key, held))
    if faults:
        raise PlanError(faults)
    return named


def _outer(key: str, held: Held, model: Any, vocab_size: int) -> Named:
    # A critic may have a value head for its output layer.
    if key.startswith((_EMBEDDING, "output_layer.")) and held.shape[0] == model.vocab_size:
        held = held.narrow(0, 0, vocab_size)
    yield _OUTER[key], held
    # Megatron gives the last stage's copy of a tied weight the embedding's key too.
    if key == _EMBEDDING and model.share_embeddings_and_output_weights:
        yield _OUTER[_HEAD], held


def _in_layer(stem: str, held: Held, config: Any) -> list[tuple[str, Held]]:
    """The stems of the checkpoint's tensors that `held` is made of. There are none if its role is unknown."""
    if name := (_LATENT_LAYER if config.multi_latent_attention else _LAYER).get(stem):
        return [(name, held)]
    if stem == "self_attention.linear_qkv.":
        return list(_qkv(held, config))
    if not (match := _MLP.fullmatch(stem)):
        return []
    if match[1] == "mlp.experts.experts.":
        mlps = _experts(held)
    elif match[1] == "mlp.shared_experts." and config.moe_shared_expert_gate:
        mlps = [("mlp.shared_expert.", held)]  # Checkpoints that have a `shared_expert_gate` use the singular.
    else:
        mlps = [(match[1], held)]
    if match[2] == "2":
        return [(f"{mlp}down_proj.", part) for mlp, part in mlps]
    return [(mlp + name, half) for mlp, part in mlps for name, half in _gate_and_up(part, config)]


def _qkv(held: Held, config: Any) -> Named:
    """Each group has its query heads, its key and its value in turn. A rank may hold just part of a group."""
    groups, head = config.num_query_groups, config.kv_channels
    queries = config.num_attention_heads // groups * head
    stride = queries + 2 * head
    if groups * stride != held.shape[0]:
        raise PlanError(
            f"linear_qkv has {held.shape[0]} rows, not the {groups} groups x ({queries} + 2 x {head}) of its config; "
            "describe the model's tensors with Shards"
        )
    for name, start, rows in (("q", 0, queries), ("k", queries, head), ("v", queries + head, head)):
        parts = [held.narrow(0, group * stride + start, rows) for group in range(groups)]
        yield f"self_attn.{name}_proj.", concatenate(parts, 0)


def _gate_and_up(held: Held, config: Any) -> Named:
    rows = held.shape[0] // 2
    if config.gated_linear_unit:
        yield "gate_proj.", held.narrow(0, 0, rows)
    yield "up_proj.", held.narrow(0, rows, rows) if config.gated_linear_unit else held


def _experts(held: Held) -> list[tuple[str, Held]]:
    """The experts of which this rank holds something."""
    boxes = defaultdict(list)
    for view, (first, *offset) in held.boxes:
        for number, expert in enumerate(view.unbind(), first):
            boxes[number].append(Box(expert, tuple(offset)))
    return [(f"mlp.experts.{number}.", Held(held.shape[1:], each)) for number, each in boxes.items()]

"""Models with LoRA adapters, and PEFT's own merge of them."""

from copy import deepcopy

import peft
import torch
from torch import nn
from torch.distributed.fsdp import fully_shard

from tests.channels import values
from tests.weightsync.weights import parallel
from tests.weightsync.weights.reference import tiny


def lora(model, targets, **options):
    return peft.get_peft_model(
        model, peft.LoraConfig(r=2, lora_alpha=4, target_modules=targets, init_lora_weights=False, **options)
    )


@torch.no_grad()
def seeded(model):
    """Factors have so few bits that `B @ A` is exact in any order, on any BLAS. Scaling and adding still round."""
    for name, parameter in model.named_parameters():
        random = values(name, parameter.shape, 0)
        parameter.copy_((random * 64).round() / 256 if "lora_" in name else random)
    return model


@torch.no_grad()
def step(model):
    for parameter in model.parameters():
        if parameter.requires_grad:
            parameter.mul_(-0.5)


def merged_by_peft(model):
    return deepcopy(model).merge_and_unload()


def llama(**overrides):
    return tiny("LlamaForCausalLM", **overrides)


def two_adapters(dtype):
    model = lora(llama().to(dtype), ["q_proj", "up_proj"])
    other = peft.LoraConfig(r=3, lora_alpha=7, target_modules=["q_proj", "v_proj"])
    for name in ("other", "idle"):
        model.add_adapter(name, other)
    model.base_model.set_adapter(["other", "default"])
    return model


PATTERNS = {"use_rslora": True, "rank_pattern": {"up_proj": 5}, "alpha_pattern": {"v_proj": 3}}
EXPERTS = {"target_parameters": ["gate_up_proj", "down_proj"]}
MODELS = {
    "rslora and ranks": lambda dtype: lora(llama().to(dtype), "all-linear", **PATTERNS),
    "half factors": lambda dtype: lora(llama(), "all-linear", **PATTERNS).to(dtype),
    "fan_in_fan_out": lambda dtype: lora(tiny("GPT2LMHeadModel").to(dtype), ["c_attn", "c_proj"], fan_in_fan_out=True),
    "embeddings": lambda dtype: lora(llama().to(dtype), ["embed_tokens", "lm_head"], use_rslora=True),
    "bias": lambda dtype: lora(llama(attention_bias=True).to(dtype), ["q_proj"], lora_bias=True, use_rslora=True),
    "modules_to_save": lambda dtype: lora(llama().to(dtype), ["q_proj"], modules_to_save=["lm_head", "norm"]),
    "two adapters": two_adapters,
    "experts": lambda dtype: lora(tiny("Qwen3MoeForCausalLM").to(dtype), ["q_proj"], use_rslora=True, **EXPERTS),
    "transposed experts": lambda dtype: lora(tiny("GptOssForCausalLM").to(dtype), [], **EXPERTS),
    "a parameter": lambda dtype: lora(llama().to(dtype), [], target_parameters=["up_proj.weight"]),
}


def network():
    """Sizes that leave uneven, one-row and empty shards of weights and of factors on four ranks."""
    model = nn.Module()
    model.embed, model.up, model.down = nn.Embedding(7, 4), nn.Linear(4, 5), nn.Linear(5, 6)
    model.norm = nn.LayerNorm(6)
    config = peft.LoraConfig(r=3, use_rslora=True, target_modules=["embed", "up", "down"])
    model = peft.get_peft_model(model, config)
    model.add_adapter("other", peft.LoraConfig(r=2, lora_bias=True, target_modules=["up"]))
    model.base_model.set_adapter(["default", "other"])
    return seeded(model)


def moe():
    return seeded(MODELS["experts"](torch.float32))


def parallelised(model, layout):
    """Only a `network` has layouts with TP or gathered layers."""
    if layout == "gathered layers":
        mesh = parallel.mesh_of(fsdp=4)
        layer = fully_shard(model.get_base_model().up, mesh=mesh)
        fully_shard(model, mesh=mesh)
        layer.unshard()  # As after a forward pass: the module then holds copies that no step updates.
        return model
    columns = [f"base_model.model.{name}" for name in ("up.base_layer", "up.lora_B.default", "embed.base_layer")]
    rows = [f"base_model.model.{name}" for name in ("down.base_layer", "down.lora_A.default")]
    return parallel.parallelised(model, layout, columns, rows)

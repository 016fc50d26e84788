"""How each tensor of a transformers model may be cut, according to the model's own `tp_plan` and `ep_plan`."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

# The dim that a style of `tp_plan` cuts in a weight of [outputs, inputs]. It is the other one in a transposed weight.
_OUTPUTS, _INPUTS = -2, -1


@dataclass(frozen=True)
class Cuts:
    """One tensor in memory. A tied one has several names, and lives on the pipeline stage of each."""

    names: tuple[str, ...]
    tensor: Tensor  # Fused gate and up projections have a dim of 2 here, since TP cuts each of them.
    is_parameter: bool  # FSDP leaves buffers whole.
    layers: tuple[int, ...]  # For each name. What precedes the layers counts as the first, the rest as the last.
    is_experts: bool  # Whether dim 0 counts experts.
    tp_dim: int | None
    heads: int | None  # How many lie along `tp_dim`. A head is never cut.
    is_kv: bool  # Whether those heads are replicated when there are more ranks than heads.
    is_projection: bool  # Whether it is a layer's linear weight or its experts' matrices. A router is not.


def find_cuts(model: Any) -> list[Cuts]:
    tensors: dict[str, Tensor] = model.state_dict(keep_vars=True)
    stack = _stack(model)
    layers = _layer_numbers(stack, list(tensors))
    tp_plan, ep_plan = model.tp_plan or {}, getattr(model, "ep_plan", None) or {}
    if not any("*" in pattern for pattern in tp_plan):
        tp_plan = dict(_conventional_tp_plan(model)) | tp_plan
    ties: dict[int, list[str]] = {}
    for name, tensor in tensors.items():
        ties.setdefault(id(tensor), []).append(name)

    found = []
    for names in ties.values():
        name, tensor = names[0], tensors[names[0]]
        is_parameter = isinstance(tensor, nn.Parameter)
        path, _, key = name.rpartition(".")
        module = model.get_submodule(path)
        own_style, module_style = _style(tp_plan, name), _style(tp_plan, path)
        is_experts = _style(ep_plan, name) == "grouped_gemm" or module_style == "moe_tp_experts"
        if is_experts and not own_style:
            tensor, tp_dim = _cut_experts(module, key, tensor)
        else:
            tp_dim = _tp_dim(own_style or module_style, module, tensor)
        heads, is_kv = (None, False) if tp_dim is None else _heads(model, path, tensor.size(tp_dim))
        positions = tuple(layers[name] for name in names)
        is_matrix = tensor.ndim > 2 and "bias" not in key if is_experts else isinstance(module, nn.Linear)
        is_projection = is_matrix and tensor.ndim > 1 and len(names) == 1 and name.startswith(stack)
        found.append(
            Cuts(tuple(names), tensor, is_parameter, positions, is_experts, tp_dim, heads, is_kv, is_projection)
        )
    return _without_routers(found)


def _without_routers(found: list[Cuts]) -> list[Cuts]:
    """Most routers are no `nn.Linear`. One that is lies beside its experts, as does a shared expert's gate."""

    def block(cuts: Cuts) -> str:
        return cuts.names[0].rsplit(".", 2)[0]

    mixtures = {block(cuts) for cuts in found if cuts.is_experts}
    return [
        replace(cuts, is_projection=False) if block(cuts) in mixtures and not cuts.is_experts else cuts
        for cuts in found
    ]


def _style(plan: dict[str, str], name: str) -> str:
    return plan.get(name) or plan.get(re.sub(r"(?<=\.)\d+(?=\.|$)", "*", name), "")


def _tp_dim(style: str, module: nn.Module, tensor: Tensor) -> int | None:
    if "colwise" in style:
        dim = _OUTPUTS
    elif "rowwise" in style:
        dim = _INPUTS
    else:
        return None
    if tensor.ndim < 2:  # A bias has one entry for each output.
        return 0 if dim == _OUTPUTS and tensor.ndim else None
    if isinstance(module, nn.Embedding | Conv1D) or getattr(module, "is_transposed", False):
        dim = _OUTPUTS + _INPUTS - dim
    return tensor.ndim + dim


def _cut_experts(module: nn.Module, key: str, tensor: Tensor) -> tuple[Tensor, int | None]:
    """transformers only deals experts out whole. Engines and Megatron also cut each one, like any other MLP."""
    dim = _tp_dim("rowwise" if key.startswith("down") else "colwise", module, tensor[0])
    if dim is None:
        return tensor, None
    if key.startswith("gate_up") and getattr(module, "is_concatenated", True):
        return torch.unflatten(tensor, dim + 1, (2, -1)), dim + 2
    return tensor, dim + 1


def _heads(model: Any, path: str, extent: int) -> tuple[int | None, bool]:
    parent_path, _, projection = path.rpartition(".")
    parent = model.get_submodule(parent_path)
    if "Attention" not in type(parent).__name__:
        return None, False
    config = getattr(parent, "config", model.config).get_text_config()
    kv_heads = getattr(config, "num_key_value_heads", None) if projection in ("k_proj", "v_proj") else None
    heads = kv_heads or getattr(config, "num_attention_heads", None)
    return (heads, bool(kv_heads)) if isinstance(heads, int) and extent % heads == 0 else (None, False)


def _conventional_tp_plan(model: Any) -> Iterator[tuple[str, str]]:
    """Megatron's scheme, for a model with no plan: a block's last projection is cut by inputs, the rest by outputs."""
    for path, module in model.named_modules():
        if module is model.get_input_embeddings():
            yield path, "rowwise"
        elif module is model.get_output_embeddings():
            yield path, "colwise"
        projections = [name for name, child in module.named_children() if isinstance(child, nn.Linear | Conv1D)]
        if len(projections) > 1:
            yield from ((f"{path}.{name}", "colwise") for name in projections[:-1])
            yield f"{path}.{projections[-1]}", "rowwise"


def _stack(model: nn.Module) -> str:
    """The prefix of the layers' names. They are the list of modules with the most parameters."""
    lists = {path: module for path, module in model.named_modules() if isinstance(module, nn.ModuleList)}
    return max(lists, key=lambda path: sum(p.numel() for p in lists[path].parameters()), default="") + "."


def _layer_numbers(prefix: str, names: list[str]) -> dict[str, int]:
    numbers, layer = {}, 0
    for name in names:
        if name.startswith(prefix):
            layer = int(name.removeprefix(prefix).partition(".")[0])
        numbers[name] = layer
    return numbers

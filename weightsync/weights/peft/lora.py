"""What PEFT's LoRA layers add to their base weights, and that sum for one box, in the steps of PEFT's own merge."""

from collections.abc import Iterator
from itertools import product
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from weightsync.errors import PlanError
from weightsync.weights import modules
from weightsync.weights.boxes import Ints
from weightsync.weights.dtensor import is_dtensor
from weightsync.weights.peft import wrappers

# The most elements of `B @ A` that exist at a time.
TILE = 1 << 22

_HALVES = (torch.float16, torch.bfloat16)
_DTYPES = (*_HALVES, torch.float32, torch.float64)


class Term(NamedTuple):
    """One adapter's addition to a weight: `scale * b @ a`. For a bias there is no `a`."""

    b: Tensor
    a: Tensor | None
    scale: float
    transposed: bool = False
    """Whether the weight's last dimensions are inputs, then outputs."""
    rounded: bool = False
    """Whether PEFT rounds the term to the weight's dtype before it adds."""
    experts: int = 1
    """With more than one, the weight has a matrix for each, and they share out the factors' rank."""


def terms(prefix: str, layer: Any, base: nn.Module, managed: modules.Managed) -> Iterator[tuple[str, Term]]:
    """What a tuner layer's unmerged adapters add, each with the name of the parameter of `base` that it adds to."""
    path = prefix.removesuffix(".") or "the model"
    applied = wrappers.applied_adapters(layer)
    if not applied:
        wrappers.refuse_unmerged(layer, path)
        return
    if layer.merged_adapters:
        raise PlanError(
            f"{path}: {layer.merged_adapters[0]!r} is merged and the active {applied[0]!r} is not, so PEFT's forward "
            "pass ignores the latter; call merge_adapter() or unmerge_adapter()"
        )

    def held(module: nn.Module, key: str) -> Tensor:
        return modules.slot(modules.unwrap(module), key, managed).tensor()

    kind = modules.own_class(layer)
    key = getattr(layer, "parameter_name", "weight")
    for adapter in applied:
        if obstacle := _obstacle(layer, adapter, base, key):
            raise PlanError(
                f"{path}: weightsync does not compute the merge of the PEFT adapter {adapter!r}, since {obstacle}; "
                "send the adapter alone with weightsync.adapter_shards(), or, if PEFT can merge it and the base is not "
                "quantised, call merge_adapter() before each sync and unmerge_adapter() after"
            )
        scale = layer.scaling[adapter]
        if kind.__name__ == "Embedding":
            b, a = held(layer.lora_embedding_B, adapter), held(layer.lora_embedding_A, adapter)
            term = Term(b, a, scale, transposed=True, rounded=True)
        else:
            b, a = held(layer.lora_B[adapter], "weight"), held(layer.lora_A[adapter], "weight")
            term = Term(b, a, scale, layer.fan_in_fan_out)
        if kind.__name__ == "ParamWrapper":
            transposed = layer.num_experts > 1 and not layer._did_swap_in_out_features
            term = Term(b, a, scale, transposed, rounded=True, experts=layer.num_experts)
        _check_shape(prefix + key, held(base, key), term, a)
        yield prefix + key, term
        if layer.lora_bias[adapter] and kind.__name__ == "Linear":
            yield prefix + "bias", Term(held(layer.lora_B[adapter], "bias"), None, scale)


def gathered(term: Term, device: torch.device) -> Term:
    """`term` with whole, plain factors on `device`. For DTensors this is a collective."""
    return term._replace(b=_whole(term.b).to(device), a=None if term.a is None else _whole(term.a).to(device))


def add(term: Term, view: Tensor, offset: Ints) -> None:
    """Adds its part of a `gathered` term to the box of the weight at `offset`."""
    if term.a is None:
        view += term.b[offset[0] : offset[0] + len(view)] * term.scale
        return
    if view.ndim == 2:
        view, offset = view[None], (0, *offset)
    first, row, column = offset
    if term.transposed:
        view, row, column = view.mT, column, row
    b = torch.unflatten(term.b, 1, (-1, term.experts)).permute(2, 0, 1)
    a = torch.unflatten(term.a, 0, (term.experts, -1))
    # PEFT multiplies half-precision factors in fp32 on the CPU, except those of experts.
    wide = torch.float32 if view.is_cpu and b.dtype in _HALVES and term.experts == 1 else b.dtype
    columns, own_columns = _two_or_more(column, view.size(2), a.size(2))
    step = max(TILE // view.size(2), 1)
    for expert, start in product(range(len(view)), range(0, view.size(1), step)):
        tile = view[expert, start : start + step]
        rows, own_rows = _two_or_more(row + start, len(tile), b.size(1))
        whole = b[first + expert, rows].to(wide) @ a[first + expert, :, columns].to(wide)
        delta = whole[own_rows, own_columns].mul_(term.scale).to(b.dtype)
        tile += delta.to(view.dtype) if term.rounded else delta


def _two_or_more(start: int, length: int, size: int) -> tuple[slice, slice]:
    """What to compute, and what to keep of it. BLAS sums a lone row or column in another order than a matrix."""
    low = max(min(start, size - 2), 0)
    return slice(low, max(start + length, low + 2)), slice(start - low, start - low + length)


def _whole(factor: Tensor) -> Tensor:
    if not is_dtensor(factor):
        return factor
    # FSDP2 can keep parameters on the CPU, where the mesh's backend may have no collectives.
    on_mesh: Any = factor.to(factor.device_mesh.device_type)
    whole: Tensor = on_mesh.full_tensor()
    return whole


def _obstacle(layer: Any, adapter: str, base: nn.Module, key: str) -> str | None:
    kind, weight = modules.own_class(layer), base._parameters.get(key)
    if kind.__module__ != "peft.tuners.lora.layer" or kind.__name__ not in ("Linear", "Embedding", "ParamWrapper"):
        return f"a {kind.__module__}.{kind.__name__} is not LoRA on an unquantised linear layer, embedding or parameter"
    needed = ("lora_variant", "lora_bias", *(["_did_swap_in_out_features"] if kind.__name__ == "ParamWrapper" else []))
    if missing := [name for name in needed if not hasattr(layer, name)]:
        return f"this PEFT's layers have no `{missing[0]}` (0.22 is tested)"
    if adapter in layer.lora_variant:
        return f"it is a {type(layer.lora_variant[adapter]).__name__}, not plain LoRA"
    if weight is None:
        return f"the base layer's `{key}` is computed, not a parameter"
    if weight.dtype not in _DTYPES:
        return f"the base weight is quantised to {weight.dtype}"
    if layer.lora_bias[adapter] and kind.__name__ == "Linear" and base._parameters.get("bias") is None:
        return "it has a lora_bias and the base layer has no bias"
    return None


def _check_shape(name: str, weight: Tensor, term: Term, a: Tensor) -> None:
    matrix = [term.b.size(0), a.size(1)]
    shape = [term.experts] * (weight.ndim - 2) + (matrix[::-1] if term.transposed else matrix)
    if shape != list(weight.shape) or term.b.size(1) != a.size(0):
        raise PlanError(
            f"{name}: LoRA factors of {list(term.b.shape)} and {list(a.shape)} do not give its shape "
            f"{list(weight.shape)}; keep a sharded weight and its sharded factors as DTensors"
        )

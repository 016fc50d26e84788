"""The shard: how trainers and rollouts both describe their memory."""

from collections.abc import Sequence
from dataclasses import dataclass
from operator import add, gt, index

import torch
from torch import Tensor

from weightsync._native.copies import DTYPES, MAX_DIMS
from weightsync.errors import PlanError

_DTYPES = frozenset(getattr(torch, name) for name in DTYPES if hasattr(torch, name))


@dataclass(frozen=True, eq=False, slots=True, init=False, repr=False)
class Shard:
    """A live view that holds one box of the checkpoint's tensor `name`.

    The whole tensor has `shape`, and the box starts at `offset` in it and has the size of `tensor`. By default the
    box is the whole tensor. `tensor` may have any strides, and is detached from autograd but never copied.
    """

    name: str
    tensor: Tensor
    shape: tuple[int, ...]
    offset: tuple[int, ...]

    def __init__(
        self, name: str, tensor: Tensor, shape: Sequence[int] | None = None, offset: Sequence[int] | None = None
    ) -> None:
        if not isinstance(name, str) or not name:
            raise PlanError(f"a shard's name is {_brief(name)}; give the tensor's name in the checkpoint, as a string")
        check_tensor(name, tensor)
        size = tuple(tensor.shape)
        whole = size if shape is None else _integers(name, "shape", shape, size)
        start = (0,) * len(size) if offset is None else _integers(name, "offset", offset, size)
        if any(map(gt, map(add, start, size), whole)):
            raise PlanError(
                f"{name}: a box of size {list(size)} at offset {list(start)} ends at {list(map(add, start, size))}, "
                f"outside the shape {list(whole)}; give the whole tensor's shape, and slice any padding off the view"
            )
        object.__setattr__(self, "name", name)
        object.__setattr__(self, "tensor", tensor.detach())
        object.__setattr__(self, "shape", whole)
        object.__setattr__(self, "offset", start)

    def __repr__(self) -> str:
        box = ", ".join(f"{start}:{start + size}" for start, size in zip(self.offset, self.tensor.shape, strict=True))
        return f"Shard({self.name!r}, [{box}] of {list(self.shape)}, {self.tensor.dtype}, {self.tensor.device})"


def check_tensor(name: str, tensor: object) -> None:
    """Raise unless an address, a dtype and strides say all there is to say about `tensor`'s values."""
    if not isinstance(tensor, Tensor):
        raise PlanError(f"{name}: got {_brief(tensor)}, not a torch.Tensor; convert it to one, or leave it out")
    if type(tensor) is not Tensor:
        _check_subclass(name, tensor)
    if tensor.layout is not torch.strided or tensor.is_nested:
        layout = "nested" if tensor.is_nested else tensor.layout
        raise PlanError(f"{name}: the tensor is {layout}, not dense; keep the weight in a dense tensor")
    if tensor.dtype not in _DTYPES:
        raise PlanError(f"{name}: {tensor.dtype} cannot be synced; keep the weight in one of {', '.join(DTYPES)}")
    if tensor.ndim > MAX_DIMS:
        raise PlanError(f"{name}: {tensor.ndim} dimensions are more than {MAX_DIMS}; flatten some, on both sides")
    if tensor.is_conj() or tensor.is_neg():
        raise PlanError(
            f"{name}: the tensor is lazily conjugated or negated, so its memory does not hold its values; "
            "keep the result of .resolve_conj().resolve_neg() as the weight"
        )


def _check_subclass(name: str, tensor: Tensor) -> None:
    kind = type(tensor).__name__
    if torch.nn.parameter.is_lazy(tensor):
        raise PlanError(f"{name}: a lazy module's {kind} has no shape yet; run one forward pass first")
    if hasattr(tensor, "device_mesh"):
        raise PlanError(f"{name}: a Shard holds a local tensor, not a {kind}; use weightsync.shards({{name: tensor}})")
    # torchao and the like intercept every operation. bitsandbytes keeps plain integers, with their scales aside.
    intercepts = type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__
    if intercepts or hasattr(tensor, "quant_state") or hasattr(tensor, "SCB"):
        raise PlanError(
            f"{name}: the memory of a {kind} does not hold its values, as with any quantised or wrapped tensor; "
            "give Shards of the plain tensors inside it, or keep the weight unquantised"
        )


def _integers(name: str, field: str, values: Sequence[int], size: tuple[int, ...]) -> tuple[int, ...]:
    try:
        integers = tuple(map(index, values))
    except TypeError:
        raise PlanError(f"{name}: {field} is {values!r}; give a sequence of integers, one per dimension") from None
    if len(integers) != len(size):
        raise PlanError(
            f"{name}: {field} {list(integers)} has {len(integers)} dimensions, but the view of size {list(size)} "
            f"has {len(size)}; give one entry per dimension, or reshape the view"
        )
    if integers and min(integers) < 0:
        raise PlanError(f"{name}: {field} {list(integers)} has a negative entry; count from the tensor's start")
    return integers


def _brief(value: object) -> str:
    return repr(value) if value is None or isinstance(value, str | int | float) else f"a {type(value).__name__}"

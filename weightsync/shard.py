"""The shard: how trainers and rollouts both describe their memory."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from operator import add, gt, index

import torch
from torch import Tensor

from weightsync._native.copies import DTYPES, MAX_DIMS
from weightsync.errors import PlanError
from weightsync.fp8 import BLOCK, SCALE_SUFFIX, Format

_DTYPES = frozenset(getattr(torch, name) for name in DTYPES if hasattr(torch, name))


@dataclass(frozen=True, eq=False, slots=True, init=False, repr=False)
class BlockFP8:
    """Says that a `float8_e4m3fn` shard is quantised in blocks over its last two dimensions, and where its scales are.

    `scale` is a float32 view with an element for each block of the shard's box, and `block` has a block's rows and
    columns. A weight is its value times its scale. With `pow2`, scales are rounded up to powers of two.
    """

    scale: Tensor
    """The live view of the scales, which a swap updates along with the values."""
    block: tuple[int, int]
    """A block's rows and columns."""
    pow2: bool
    """Whether scales are powers of two."""

    def __init__(self, scale: Tensor, block: Sequence[int] = BLOCK, pow2: bool = False) -> None:
        check_tensor("BlockFP8's scale", scale)
        form = Format.of(block, pow2)
        object.__setattr__(self, "scale", scale.detach())
        object.__setattr__(self, "block", (form.rows, form.columns))
        object.__setattr__(self, "pow2", form.pow2)

    def __repr__(self) -> str:
        return f"BlockFP8({list(self.scale.shape)}, block={self.block}, pow2={self.pow2})"


@dataclass(frozen=True, eq=False, slots=True, init=False, repr=False)
class Shard:
    """A live view that holds one box of the checkpoint's tensor `name`.

    The whole tensor has `shape`, and the box starts at `offset` in it and has the size of `tensor`. By default the
    box is the whole tensor. `tensor` may have any strides, and is detached from autograd but never copied. `quant`
    gives the block scales of an FP8 tensor. Trainers that hold it in more bits then quantise it on its way.
    """

    name: str
    """The tensor's name in the checkpoint."""
    tensor: Tensor
    """The view that holds the box. It must not be reshaped in place."""
    shape: tuple[int, ...]
    """The whole tensor's shape."""
    offset: tuple[int, ...]
    """The index of the box's first element in the whole tensor."""
    quant: BlockFP8 | None
    """Its block scales, if it is quantised."""

    def __init__(
        self,
        name: str,
        tensor: Tensor,
        shape: Sequence[int] | None = None,
        offset: Sequence[int] | None = None,
        *,
        quant: BlockFP8 | None = None,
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
        object.__setattr__(self, "quant", quant)
        if quant is not None:
            _check_quant(self, quant)

    def __repr__(self) -> str:
        box = ", ".join(f"{start}:{start + size}" for start, size in zip(self.offset, self.tensor.shape, strict=True))
        kind = f"{self.tensor.dtype}, {self.tensor.device}" + (f", {self.quant}" if self.quant else "")
        return f"Shard({self.name!r}, [{box}] of {list(self.shape)}, {kind})"


def format_of(quant: BlockFP8) -> Format:
    return Format(*quant.block, quant.pow2)


def with_scales(shards: Iterable[Shard]) -> list[Shard]:
    """The shards, and after all of them one for the scales of each that is quantised."""
    listed = list(shards)
    return listed + [_scales(shard, shard.quant) for shard in listed if shard.quant]


def _scales(shard: Shard, quant: BlockFP8) -> Shard:
    return Shard(shard.name + SCALE_SUFFIX, quant.scale, *map(format_of(quant).blocks, (shard.shape, shard.offset)))


def _check_quant(shard: Shard, quant: object) -> None:
    name, tensor = shard.name, shard.tensor
    if not isinstance(quant, BlockFP8):
        raise PlanError(f"{name}: quant is {_brief(quant)}; give weightsync.BlockFP8(scale), or leave it out")
    if tensor.dtype is not torch.float8_e4m3fn or tensor.ndim < 2 or quant.scale.dtype is not torch.float32:
        raise PlanError(
            f"{name}: it is {tensor.dtype} of size {list(tensor.shape)} with {quant.scale.dtype} scales; "
            "BlockFP8 is for torch.float8_e4m3fn with two or more dimensions, and torch.float32 scales"
        )
    format_of(quant).check_cut(name, shard.shape, shard.offset, tensor.shape)
    if tuple(quant.scale.shape) != (needed := format_of(quant).blocks(tensor.shape)):
        raise PlanError(
            f"{name}: its box of size {list(tensor.shape)} has {list(needed)} blocks of {list(quant.block)}, but the "
            f"scales have size {list(quant.scale.shape)}; give the view of this box's own scales, and the right `block`"
        )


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

"""A tensor without data that follows boxes through other people's code.

transformers converts whole tensors, and copies them. Given a `Traced` instead, the same code reveals which views of
this rank's memory hold which boxes of its results. `rollout/traced/` follows an engine's loader in the same way.
"""

from collections.abc import Callable, Sequence
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

from weightsync.weights.boxes import Held, concatenate

aten = torch.ops.aten
_CPU = torch.device("cpu")


class Traced(Tensor):
    """`held` is None once the values are no longer a rearrangement of those of the tensors named in `sources`."""

    held: Held | None
    sources: frozenset[str]

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        first = args[0]
        if isinstance(first, Traced) and first.held is not None and (move := _MOVES.get(func)):
            moved = move(first.held, *args[1:], **(kwargs or {}))
            if isinstance(moved, Held):
                return trace(moved, first.dtype, first.sources, cls)
            if moved is not None:
                return [trace(part, first.dtype, first.sources, cls) for part in moved]

        inputs = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, Traced)]
        sources = frozenset().union(*(tensor.sources for tensor in inputs))
        parts = [tensor.held for tensor in inputs if tensor.held is not None and tensor.dtype == inputs[0].dtype]
        if func in _JOINS and len(parts) == len(first):
            return trace(_JOINS[func](parts, *args[1:], **(kwargs or {})), inputs[0].dtype, sources, cls)

        args, kwargs = tree_map_only(
            Tensor, lambda x: torch.empty(x.shape, dtype=x.dtype, device="meta"), (args, kwargs)
        )
        result = func(*args, **(kwargs or {}))
        if func._schema.is_mutable:
            raise NotImplementedError(f"{func} changes a weight in place")
        return tree_map_only(Tensor, lambda x: _new(cls, x.shape, x.dtype, None, sources), result)


def trace(held: Held, dtype: torch.dtype, sources: frozenset[str], kind: type[Traced] = Traced) -> Traced:
    return _new(kind, held.shape, dtype, held, sources)


def _new(
    kind: type[Traced], shape: Sequence[int], dtype: torch.dtype, held: Held | None, sources: frozenset[str]
) -> Traced:
    # It claims to be contiguous, so `contiguous()` does nothing and every `reshape()` arrives here as a view.
    with torch.inference_mode(False):  # torch refuses an inference tensor as the view of an ordinary one.
        traced: Traced = Tensor._make_wrapper_subclass(kind, shape, dtype=dtype, device=_CPU)
    traced.held, traced.sources = held, sources
    return traced


def _split_with_sizes(held: Held, sizes: Sequence[int], dim: int = 0) -> list[Held]:
    dim %= len(held.shape)
    return [held.narrow(dim, start, size) for start, size in zip(accumulate(sizes, initial=0), sizes, strict=False)]


def _split(held: Held, size: int, dim: int = 0) -> list[Held]:
    total = held.shape[dim]
    return _split_with_sizes(held, [min(size, total - start) for start in range(0, total, size)], dim)


def _slice(held: Held, dim: int = 0, start: int | None = None, end: int | None = None, step: int = 1) -> Held | None:
    kept = range(held.shape[dim])[start:end]
    return held.narrow(dim % len(held.shape), kept.start, len(kept)) if step == 1 else None


def _select(held: Held, dim: int, index: int) -> Held:
    return held.select(dim % len(held.shape), index % held.shape[dim])


def _index(held: Held, indices: Sequence[Tensor | None]) -> Held | None:
    """Only `tensor[:, [0, 3]]` and the like."""
    *skipped, last = indices
    if any(index is not None for index in skipped) or type(last) is not Tensor or last.is_meta:
        return None
    if last.ndim != 1 or last.dtype != torch.int64:
        return None
    dim = len(skipped)
    return concatenate([held.narrow(dim, index % held.shape[dim], 1) for index in last.tolist()], dim)


def _transpose(held: Held, dim0: int, dim1: int) -> Held:
    dims = list(range(len(held.shape)))
    dims[dim0], dims[dim1] = dims[dim1], dims[dim0]
    return held.permute(dims)


def _view(held: Held, shape: Sequence[int]) -> Held:
    return held.reshape(tuple(torch.empty(held.shape, device="meta").view(shape).shape))


def _stack(parts: list[Held], dim: int = 0) -> Held:
    dim %= len(parts[0].shape) + 1
    return concatenate([part.unsqueeze(dim) for part in parts], dim)


# Operations on one tensor. A function returns None for arguments that it cannot follow.
_MOVES: dict[Any, Callable[..., Held | list[Held] | None]] = {
    aten.alias.default: lambda held: held,
    aten.clone.default: lambda held, **_: held,
    aten.detach.default: lambda held: held,
    aten.expand.default: lambda held, shape, **_: held if tuple(shape) == held.shape else None,
    aten.index.Tensor: _index,
    aten.new_zeros.default: lambda held, shape, **_: Held(tuple(shape), []),  # Padding, which no rank holds.
    aten.permute.default: lambda held, dims: held.permute([dim % len(dims) for dim in dims]),
    aten.select.int: _select,
    aten.slice.Tensor: _slice,
    aten.split.Tensor: _split,
    aten.split_with_sizes.default: _split_with_sizes,
    aten.squeeze.default: lambda held: held.reshape(tuple(size for size in held.shape if size != 1)),
    aten.squeeze.dim: lambda held, dim: _select(held, dim, 0) if held.shape[dim] == 1 else held,
    aten.t.default: lambda held: _transpose(held, 0, -1),
    aten.transpose.int: _transpose,
    aten.unbind.int: lambda held, dim=0: [_select(held, dim, index) for index in range(held.shape[dim])],
    aten.unsqueeze.default: lambda held, dim: held.unsqueeze(dim % (len(held.shape) + 1)),
    aten.view.default: _view,
    aten._unsafe_view.default: _view,
}
_JOINS: dict[Any, Callable[..., Held]] = {
    aten.cat.default: lambda parts, dim=0: concatenate(parts, dim % len(parts[0].shape)),
    aten.stack.default: _stack,
}

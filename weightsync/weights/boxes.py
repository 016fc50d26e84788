"""The boxes that a rank holds of one tensor, and where they go when that tensor is rearranged. Nothing is copied."""

from collections.abc import Iterator, Sequence
from math import prod
from typing import NamedTuple

import torch
from torch import Tensor

Ints = tuple[int, ...]


class Box(NamedTuple):
    view: Tensor
    offset: Ints


class Held(NamedTuple):
    """What this rank holds of a tensor of `shape`. The methods are torch's, for dimensions that are not negative."""

    shape: Ints
    boxes: list[Box]

    def narrow(self, dim: int, start: int, length: int) -> "Held":
        boxes = []
        for view, offset in self.boxes:
            low, high = max(start, offset[dim]), min(start + length, offset[dim] + view.size(dim))
            if low < high:
                boxes.append(Box(view.narrow(dim, low - offset[dim], high - low), _put(offset, dim, low - start)))
        return Held(_put(self.shape, dim, length), boxes)

    def select(self, dim: int, index: int) -> "Held":
        boxes = [
            Box(view.select(dim, index - offset[dim]), _put(offset, dim))
            for view, offset in self.boxes
            if 0 <= index - offset[dim] < view.size(dim)
        ]
        return Held(_put(self.shape, dim), boxes)

    def unsqueeze(self, dim: int) -> "Held":
        boxes = [Box(view.unsqueeze(dim), (*offset[:dim], 0, *offset[dim:])) for view, offset in self.boxes]
        return Held((*self.shape[:dim], 1, *self.shape[dim:]), boxes)

    def permute(self, dims: list[int]) -> "Held":
        boxes = [Box(view.permute(dims), tuple(offset[dim] for dim in dims)) for view, offset in self.boxes]
        return Held(tuple(self.shape[dim] for dim in dims), boxes)

    def reshape(self, shape: Ints) -> "Held":
        """Where torch would have to copy, this cuts the boxes until each is a view."""
        if not prod(shape):
            return Held(shape, [])
        # Dimensions that stay as they are, at either end, need no cuts.
        head = _common_length(self.shape, shape)
        tail = _common_length(self.shape[head:][::-1], shape[head:][::-1])
        held = self.unsqueeze(head)
        for dim in reversed(range(head, len(self.shape) - tail)):
            held = held._flatten(dim)
        for dim in range(head, len(shape) - tail):
            held = held._unflatten(dim, shape[dim])
        return held.select(len(shape) - tail, 0)

    def _flatten(self, dim: int) -> "Held":
        """Merge `dim` with the next dimension."""
        rows, width = self.shape[dim : dim + 2]
        boxes = []
        for view, offset in self.boxes:
            start = offset[dim] * width + offset[dim + 1]
            even = view.size(dim + 1) == width and (width == 1 or view.stride(dim) == width * view.stride(dim + 1))
            runs = [view.flatten(dim, dim + 1)] if even else view.unbind(dim)
            rest = _put(offset, dim)
            boxes += [Box(run, _put(rest, dim, start + row * width)) for row, run in enumerate(runs)]
        return Held(_put(_put(self.shape, dim), dim, rows * width), boxes)

    def _unflatten(self, dim: int, rows: int) -> "Held":
        """Split `dim` into `rows` and what remains."""
        width = self.shape[dim] // rows
        boxes = []
        for view, offset in self.boxes:
            for start, size in _rectangles(offset[dim], offset[dim] + view.size(dim), width):
                run = view.narrow(dim, start - offset[dim], prod(size))
                boxes.append(Box(torch.unflatten(run, dim, size), _put(offset, dim, *divmod(start, width))))
        return Held(_put(self.shape, dim, rows, width), boxes)


def whole(tensor: Tensor) -> Held:
    return Held(tuple(tensor.shape), [Box(tensor, (0,) * tensor.ndim)])


def concatenate(parts: Sequence[Held], dim: int) -> Held:
    boxes, start = [], 0
    for part in parts:
        boxes += [Box(view, _put(offset, dim, start + offset[dim])) for view, offset in part.boxes]
        start += part.shape[dim]
    return Held(_put(parts[0].shape, dim, start), boxes)


def locate(view: Tensor, shape: Ints, memory: Tensor) -> Held | None:
    """`memory` holds what `view` shows of a contiguous tensor of `shape`: gives it as boxes of that tensor.

    None if the view repeats elements, or is no box of any reshaping of the tensor.
    """
    dims = sorted((dim for dim in range(view.ndim) if view.size(dim) > 1), key=view.stride, reverse=True)
    memory = memory.permute([*dims, *(dim for dim in range(view.ndim) if dim not in dims)])
    size, strides = [view.size(dim) for dim in dims], [view.stride(dim) for dim in dims]
    if strides[-1:] != [1]:
        size, strides = [*size, 1], [*strides, 1]
    outer = [prod(shape), *strides[:-1]]
    if any(not stride or span % stride for span, stride in zip(outer, strides, strict=True)):
        return None
    reshaped = tuple(span // stride for span, stride in zip(outer, strides, strict=True))
    offset = tuple(int(view.storage_offset()) % span // stride for span, stride in zip(outer, strides, strict=True))
    if any(start + length > extent for start, length, extent in zip(offset, size, reshaped, strict=True)):
        return None
    return Held(reshaped, [Box(memory.view(size), offset)]).reshape(shape)


def _rectangles(start: int, stop: int, width: int) -> Iterator[tuple[int, Ints]]:
    """The start and size of each rectangle that a range covers in rows of `width`: part of a row, rows, and a part."""
    while start < stop:
        if start % width == 0 and stop - start >= width:
            size = ((stop - start) // width, width)
        else:
            size = (1, min(stop - start, width - start % width))
        yield start, size
        start += prod(size)


def _put(values: Ints, dim: int, *new: int) -> Ints:
    """`values` with any number of entries in place of the one at `dim`."""
    return values[:dim] + new + values[dim + 1 :]


def _common_length(left: Ints, right: Ints) -> int:
    shortest = min(len(left), len(right))
    return next((dim for dim in range(shortest) if left[dim] != right[dim]), shortest)

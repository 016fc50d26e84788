"""The writes that carry a range of one sequence's tokens from one cache to another."""

from collections.abc import Iterator
from concurrent.futures import Future
from functools import partial
from typing import NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from weightsync.engine import COPY, Link, Pages, Share
from weightsync.rollout.kv.geometry import Geometry
from weightsync.rollout.kv.memory import PagedMemory
from weightsync.rollout.kv.pool import Ints


class Write(Protocol):
    def __call__(self, *, imm: Share) -> Future[None]: ...


class Side(NamedTuple):
    geometry: Geometry
    pages: Ints

    def offsets(self, tokens: Ints, head: int) -> Ints:
        """Of these tokens' rows, from the start of a layer's part."""
        page_stride, token_stride, head_stride = self.geometry.strides
        numbers, slots = np.divmod(tokens, self.geometry.page_tokens)
        within = slots * token_stride + (head - self.geometry.own_heads.start) * head_stride
        return np.asarray(self.pages[numbers] * page_stride + within)


class Move:
    """Planned once for a chunk, and shifted to each layer.

    It has exactly the chunk's tokens, and not whole pages: the next chunk may be computing the rest of the last one.
    """

    def __init__(self, paged: PagedMemory, ours: Side, theirs: Side, heads: range, tokens: range) -> None:
        self._paged, self._offsets = paged, np.array(theirs.geometry.offsets)
        self._runs: list[tuple[int, Ints, Ints]] = []
        """Equal pieces that are contiguous on both sides: their size, and their offsets on each."""
        boxes = [np.zeros(0, COPY)]
        starts, lengths = _cut(tokens, ours.geometry.page_tokens, theirs.geometry.page_tokens)
        src, dst = ours.offsets(starts, heads.start), theirs.offsets(starts, heads.start)
        for length in set(lengths.tolist()):
            chosen, axes = lengths == length, _axes(length, len(heads), ours.geometry, theirs.geometry)
            # A paged write is the CPU's fastest, but from a GPU it would wait for the layers that follow.
            if len(axes) == 1 and not paged.gpu and chosen.sum() > 1:
                self._runs.append((axes[0].extent, src[chosen], dst[chosen]))
            else:
                boxes.append(_boxes(src[chosen], dst[chosen], axes))
        self._boxes = np.concatenate(boxes) if len(boxes) > 1 else boxes[0]

    def writes(self, link: Link, layers: range) -> Iterator[Write]:
        for group in self._paged.groups(layers):
            stretch, starts, offsets = group.stretch, group.starts, self._offsets[group.layers, group.parts]
            for nbytes, src, dst in self._runs:
                pages, places = np.add.outer(starts, src).ravel(), np.add.outer(offsets, dst).ravel()
                yield partial(link.write_pages, stretch.numpy().data, nbytes, Pages(pages, 1), Pages(places, 1))
            if count := len(self._boxes):
                copies = np.tile(self._boxes, len(starts))
                copies["src"] += np.repeat(starts + stretch.data_ptr(), count)
                copies["dst"] += np.repeat(offsets, count)
                yield link.prepare(copies, owner=stretch, device=self._paged.gpu, ordered=False).submit


class _Axis(NamedTuple):
    dst_stride: int
    src_stride: int
    extent: int


def _cut(tokens: range, one: int, other: int) -> tuple[Ints, Ints]:
    """The starts and lengths of the stretches of tokens that cross no page's end, at either page size."""
    edges = [np.arange((tokens.start // size + 1) * size, tokens.stop, size) for size in {one, other}]
    cuts = np.unique(np.concatenate([np.array([tokens.start, tokens.stop]), *edges]))
    return cuts[:-1], np.diff(cuts)


def _axes(tokens: int, heads: int, ours: Geometry, theirs: Geometry) -> list[_Axis]:
    """In the destination's order, outermost first, and joined where both sides are contiguous."""
    axes = [_Axis(1, 1, ours.row_bytes)]
    for axis in sorted(map(_Axis, theirs.strides[1:], ours.strides[1:], (tokens, heads))):
        inner = axes[0]
        if axis[:2] == (inner.dst_stride * inner.extent, inner.src_stride * inner.extent):
            axes[0] = inner._replace(extent=inner.extent * axis.extent)
        elif axis.extent > 1:
            axes.insert(0, axis)
    return axes


def _boxes(src: Ints, dst: Ints, axes: list[_Axis]) -> NDArray[np.void]:
    copies, ndim = np.zeros(len(src), COPY), len(axes)
    copies["src"], copies["dst"], copies["ndim"] = src, dst, ndim
    for field, values in zip(("dst_strides", "src_strides", "shape"), zip(*axes, strict=True), strict=True):
        copies[field][:, :ndim] = values
    return copies

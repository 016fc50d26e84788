"""Shards as memory: where their elements lie."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from weightsync.manifest import Ints, Manifest, Mask
from weightsync.plan.arrays import Table, row_sums, widen
from weightsync.plan.boxes import Boxes


@dataclass(frozen=True)
class Views(Table):
    """Strided views of a buffer. Views whose spans touch are on one *island*, which lies within one segment."""

    dtypes: Ints
    islands: Ints
    addresses: Ints
    offsets: Ints
    strides: Ints

    @classmethod
    def of(cls, manifest: Manifest, width: int) -> Self:
        return cls(
            dtypes=manifest.dtypes,
            islands=islands(manifest.addresses, manifest.ends + 1),
            addresses=manifest.addresses,
            offsets=widen(manifest.offsets, width, 0),
            strides=widen(manifest.strides, width, 0),
        )

    def narrow(self, shards: Ints, boxes: Boxes) -> Self:
        """The view of each box within one of these shards."""
        views = self[shards]
        addresses = views.addresses + row_sums((boxes.offsets - views.offsets) * views.strides)
        return replace(views, addresses=addresses, offsets=boxes.offsets, strides=views.strides * (boxes.sizes > 1))


def islands(starts: Ints, ends: Ints) -> Ints:
    """Numbers the groups of ranges that overlap, directly or through others, from 0 in rising order."""
    order = np.argsort(starts, kind="stable")
    numbers = np.zeros(len(starts), np.int64)
    numbers[order[1:]] = np.cumsum(starts[order[1:]] >= np.maximum.accumulate(ends[order[:-1]]))
    return numbers


def collapse(sizes: Ints, *strides: Ints) -> list[Ints]:
    """`[sizes, *strides]` for the same elements in the fewest dims, by falling `strides[0]`, with unused dims last."""

    def reorder(tables: list[Ints], keys: Ints | Mask) -> list[Ints]:
        rows = np.flatnonzero(row_sums((keys[:, :-1] > keys[:, 1:]).astype(np.int64)))
        order = np.argsort(keys[rows], axis=1, kind="stable")
        for table in tables:
            table[rows] = np.take_along_axis(table[rows], order, axis=1)
        return tables

    used = sizes > 1
    sizes, *steps = reorder([sizes.copy(), *(table * used for table in strides)], np.where(used, -strides[0], 1))
    for dim in reversed(range(1, sizes.shape[1])):
        joins = sizes[:, dim] > 1
        for table in steps:
            joins &= table[:, dim - 1] == table[:, dim] * sizes[:, dim]
        for table in steps:
            np.copyto(table[:, dim - 1], table[:, dim], where=joins)
            table[:, dim] *= ~joins
        np.copyto(sizes[:, dim - 1], sizes[:, dim - 1] * sizes[:, dim], where=joins)
        np.copyto(sizes[:, dim], 1, where=joins)
    return reorder([sizes, *steps], sizes == 1)

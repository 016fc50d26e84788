"""Turning pairs of views into the fewest and simplest copies."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from weightsync._native.copies import COPY, ITEMSIZES, Copies
from weightsync.manifest import Ints
from weightsync.plan.arrays import Table, row_sums, rows_equal
from weightsync.plan.views import Views, collapse


@dataclass(frozen=True)
class Moves(Table):
    """Copies as columns, with only as many dims as are in use."""

    ranks: Ints
    kinds: Ints  # The dtypes and then the islands of the source and the destination, which no merge may mix.
    src: Ints
    dst: Ints
    sizes: Ints
    src_strides: Ints
    dst_strides: Ints

    @classmethod
    def between(cls, ranks: Ints, src: Views, dst: Views, sizes: Ints) -> Self:
        kinds = np.column_stack([src.dtypes, dst.dtypes, src.islands, dst.islands])
        return cls(ranks, kinds, src.addresses, dst.addresses, sizes, src.strides, dst.strides)._collapsed()

    def merged(self) -> Self:
        """Sorted by rank and then by destination, with neighbours that continue each other on both sides joined.

        A stride can step over the gap between two segments by chance, so only views on one island are joined.
        """
        moves = self[np.lexsort([self.dst, self.ranks])]
        while True:
            count = len(moves)
            for dim in reversed(range(moves.sizes.shape[1])):
                moves = moves._merged_along(dim)
            if len(moves) == count:
                return moves

    def copies(self) -> Copies:
        copies, width = np.zeros(len(self), COPY), self.sizes.shape[1]
        copies["src"], copies["dst"] = self.src, self.dst
        copies["src_dtype"], copies["dst_dtype"] = self.kinds[:, 0], self.kinds[:, 1]
        copies["ndim"] = np.maximum(row_sums((self.sizes > 1).astype(np.int64)), 1)
        copies["shape"][:, :width] = self.sizes
        copies["src_strides"][:, :width], copies["dst_strides"][:, :width] = self.src_strides, self.dst_strides
        return copies

    def _collapsed(self) -> Self:
        sizes, dst_strides, src_strides = collapse(self.sizes, self.dst_strides, self.src_strides)
        single = sizes[:, 0] == 1  # One element is a contiguous run too.
        src_strides[single, 0], dst_strides[single, 0] = ITEMSIZES[self.kinds[single, :2]].T
        return replace(self, sizes=sizes, src_strides=src_strides, dst_strides=dst_strides)

    def _merged_along(self, dim: int) -> Self:
        extents = self.sizes[:, dim]
        src_steps, dst_steps = extents * self.src_strides[:, dim], extents * self.dst_strides[:, dim]
        rows = np.flatnonzero((np.diff(self.src) == src_steps[:-1]) & (np.diff(self.dst) == dst_steps[:-1]))
        left, right = self[rows], self[rows + 1]
        left.sizes[:, dim] = right.sizes[:, dim]
        continued = rows[
            (dst_steps[rows] > 0)
            & (left.ranks == right.ranks)
            & rows_equal(left.kinds, right.kinds)
            & rows_equal(left.sizes, right.sizes)
            & rows_equal(left.src_strides, right.src_strides)
            & rows_equal(left.dst_strides, right.dst_strides)
        ]
        if not len(continued):
            return self
        firsts = np.delete(np.arange(len(self)), continued + 1)
        moves = self[firsts]
        moves.sizes[:, dim] = np.add.reduceat(extents, firsts)
        return moves._collapsed()

"""Pieces as one array of copies, and where each copy lies when they are packed."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from weightsync._native import copies as records
from weightsync.engine.device import chunks
from weightsync.manifest import Ints

ALIGNMENT = 64
"""Of each packed copy."""


@dataclass(frozen=True, eq=False)
class Pieces:
    copies: records.Copies
    """None is empty, and their dimensions are in the destination's order, which is fastest for the receiver."""
    edges: list[int]
    """Piece i is the copies from `edges[i]` to `edges[i + 1]`."""
    offsets: Ints
    """Of each packed copy, and of their end."""

    @classmethod
    def of(cls, pieces: Sequence[records.Copies]) -> Self:
        copies = np.concatenate([np.zeros(0, records.COPY), *pieces])
        nbytes = records.nbytes(copies)
        kept = np.flatnonzero(nbytes)
        edges = kept.searchsorted(np.cumsum([0, *map(len, pieces)]))
        copies = copies[kept]
        used = np.arange(records.MAX_DIMS) < copies["ndim"][:, None]
        order = np.argsort(np.where(used, ~copies["dst_strides"], np.iinfo(np.int64).max), axis=1, kind="stable")
        for name in ("shape", "src_strides", "dst_strides"):
            copies[name] = np.take_along_axis(copies[name], order, axis=1)
        return cls(copies, edges.tolist(), np.r_[0, np.cumsum(-(-nbytes[kept] // ALIGNMENT) * ALIGNMENT)])

    def __len__(self) -> int:
        return len(self.edges) - 1

    def rows(self, first: int, stop: int) -> slice:
        if not 0 <= first <= stop <= len(self):
            raise IndexError(f"pieces {first} to {stop} are not all among {len(self)}")
        return slice(self.edges[first], self.edges[stop])

    def starts(self) -> Ints:
        """The offset of each packed piece, and of their end."""
        return self.offsets[self.edges]

    def numbers(self) -> Ints:
        """Each copy's piece."""
        return np.repeat(np.arange(len(self)), np.diff(self.edges))

    def stride(self, nbytes: int) -> int:
        """How many pieces make about that much."""
        return max(nbytes * len(self) // max(int(self.offsets[-1]), nbytes), 1)

    def packing(self, addresses: Ints) -> records.Copies:
        """Copies from the sources to these addresses."""
        return chunks.packed(self.copies, "dst", addresses)

    def packed_at(self, addresses: Ints) -> Self:
        """The same pieces, with the result of `packing` for their sources."""
        return replace(self, copies=chunks.packed(self.copies, "src", addresses))

"""Which bytes a rank's views occupy, and which views may overlap."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from weightsync._native.copies import ITEMSIZES
from weightsync.manifest import Ints, Manifest, Mask
from weightsync.plan.arrays import Table, ranges, row_products, row_sums, widen
from weightsync.plan.views import collapse, islands


@dataclass(frozen=True)
class Footprints(Table):
    """The bytes that views occupy: for each, a run of `run_bytes` that repeats along strided dims."""

    shards: Ints
    starts: Ints
    run_bytes: Ints
    sizes: Ints
    strides: Ints

    @classmethod
    def of(cls, manifest: Manifest) -> Self:
        """One footprint for each distinct view that is not empty."""
        shards = manifest.distinct
        # With an element's bytes as one more dim, collapsing finds the longest run.
        sizes, strides = collapse(
            np.column_stack([manifest.sizes, ITEMSIZES[manifest.dtypes]])[shards],
            widen(manifest.strides, manifest.width + 1, 1)[shards],
        )
        is_run = strides == 1
        is_run &= np.cumsum(is_run, axis=1) == 1
        run_bytes = row_products(np.where(is_run, sizes, 1))
        return cls(shards, manifest.addresses[shards], run_bytes, np.where(is_run, 1, sizes), strides * ~is_run)

    @property
    def ends(self) -> Ints:
        return self.starts + row_sums((self.sizes - 1) * self.strides) + self.run_bytes

    @property
    def run_counts(self) -> Ints:
        return row_products(self.sizes)

    @property
    def expanded(self) -> Mask:
        return np.asarray(((self.sizes > 1) & (self.strides == 0)).any(axis=1))

    def runs(self) -> tuple[Ints, Ints, Ints]:
        """Every run: its shard, its start and its end."""
        rows, starts = np.arange(len(self)), self.starts
        for sizes, strides in zip(self.sizes.T, self.strides.T, strict=True):
            index, steps = ranges(np.zeros_like(rows), sizes[rows])
            rows = rows[index]
            starts = starts[index] + steps * strides[rows]
        return self.shards[rows], starts, starts + self.run_bytes[rows]

    def suspects(self) -> Mask:
        """Which footprints might overlap themselves or one another. The rest surely do not. Lists no runs.

        Slices of one tensor interleave with the period of its largest stride. They are disjoint if they are so modulo
        that period, which is the same question with one dim fewer.
        """
        suspect = self.expanded
        rows = np.arange(len(self))
        folded = self[rows]
        while len(rows):
            island = islands(folded.starts, folded.ends)
            base, period = np.full(len(rows), np.iinfo(np.int64).max), np.zeros(len(rows), np.int64)
            np.minimum.at(base, island, folded.starts)
            np.maximum.at(period, island, folded.strides.max(axis=1))
            base, period = base[island], period[island]
            settled = (period == 0) & (np.bincount(island)[island] == 1)

            outermost = (np.arange(len(rows)), folded.strides.argmax(axis=1))
            periodic = folded.strides[outermost] == period
            folded.sizes[outermost] = np.where(periodic, 1, folded.sizes[outermost])
            folded.strides[outermost] *= ~periodic
            folded = replace(folded, starts=base + (folded.starts - base) % np.maximum(period, 1))
            spills = np.isin(island, island[folded.ends > base + period]) & ~settled
            suspect[rows[spills]] = True
            rows, folded = rows[~spills & ~settled], folded[~spills & ~settled]
        return suspect

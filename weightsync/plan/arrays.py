"""The array idioms that stand in for loops over shards."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from weightsync.manifest import Ints, Mask


@dataclass(frozen=True)
class Table:
    """A dataclass whose fields are arrays with the same number of rows."""

    def __len__(self) -> int:
        return len(next(iter(vars(self).values())))

    def __getitem__(self, rows: Ints | Mask) -> Self:
        """A copy of these rows."""
        index = np.flatnonzero(rows) if rows.dtype == np.bool_ else rows
        return type(self)(*(column.take(index, axis=0) for column in vars(self).values()))

    @classmethod
    def join(cls, *tables: Self) -> Self:
        return cls(*(np.concatenate(parts) for parts in zip(*(vars(table).values() for table in tables), strict=True)))


def ranges(starts: Ints, stops: Ints) -> tuple[Ints, Ints]:
    """All of `range(start, stop)` for each pair, end to end: which pair each value is from, and the values."""
    counts = stops - starts
    pairs = np.repeat(np.arange(len(counts)), counts)
    return pairs, np.arange(len(pairs)) + (stops - np.cumsum(counts))[pairs]


def changes(values: Ints) -> Mask:
    """Where each run of equal values starts."""
    starts = np.ones(len(values), np.bool_)
    starts[1:] = values[1:] != values[:-1]
    return starts


def widen(table: Ints, width: int, fill: int) -> Ints:
    """`table` with exactly `width` columns: cut short, or padded with `fill`."""
    if table.shape[1] >= width:
        return table[:, :width]
    return np.concatenate([table, np.full((len(table), width - table.shape[1]), fill)], axis=1)


# numpy reduces along a short last axis several times more slowly than it combines whole columns.
def row_products(table: Ints) -> Ints:
    products = np.ones(len(table), np.int64)
    for column in table.T:
        products *= column
    return products


def row_sums(table: Ints) -> Ints:
    sums = np.zeros(len(table), np.int64)
    for column in table.T:
        sums += column
    return sums


def rows_equal(left: Ints, right: Ints) -> Mask:
    equal = np.ones(len(left), np.bool_)
    for column in (left == right).T:
        equal &= column
    return equal

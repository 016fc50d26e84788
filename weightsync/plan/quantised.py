"""Planning for rollouts that want block FP8.

Each trainer rank quantises its own boxes into memory of its own. To the planner, that is a group whose manifests hold
FP8 values and their scales, so nothing else there knows of quantising. A rank holds the scale of every block that it
touches. For a block that it holds only part of, it needs the maximum of each other part from a rank that holds that.
"""

from dataclasses import dataclass
from itertools import repeat
from typing import Self

import numpy as np

from weightsync import fp8
from weightsync._native.blocks import BOX, BlockBoxes
from weightsync._native.copies import ITEMSIZES
from weightsync.manifest import Ints, Manifest
from weightsync.plan.arrays import ranges, row_products, row_sums
from weightsync.plan.boxes import Boxes

_ALIGNMENT = 64
SCALE_BYTES = int(ITEMSIZES[fp8.SCALE_DTYPE])


@dataclass(frozen=True, eq=False)
class Quantised:
    """One rank's quantised shards. They follow its buffer, from `start` on: a table of scales, and then the values.

    The table has all the blocks of each tensor, so that two shards find a block that they share in one place. A gap
    follows each tensor's scales and each shard's values. The arrays have an entry for each quantised shard.
    """

    plain: Manifest
    rows: Ints
    formats: Ints
    units: Ints
    """A block's extent in each dim."""
    first_blocks: Ints
    """Where the tensor's blocks start in the table."""
    num_blocks: int

    @classmethod
    def of(cls, plain: Manifest, formats: dict[str, int]) -> Self:
        codes = np.fromiter(map(formats.get, plain.names, repeat(0)), np.int64, len(plain))
        rows = np.flatnonzero((codes > 0) & np.isin(plain.dtypes, fp8.SOURCE_DTYPES) & (plain.ndims > 1))
        units = _units(codes[rows], plain.ndims[rows], plain.width)
        _, tensors = np.unique([plain.names[row] for row in rows], return_inverse=True)
        counts = np.zeros(tensors.max(initial=-1) + 1, np.int64)
        np.maximum.at(counts, tensors, row_products(-(-plain.shapes[rows] // units)) + 1)
        return cls(plain, rows, codes[rows], units, (np.cumsum(counts) - counts)[tensors], int(counts.sum()))

    @property
    def start(self) -> int:
        return int(_padded(self.plain.nbytes))

    @property
    def table_bytes(self) -> int:
        return int(_padded(self.num_blocks * SCALE_BYTES))

    @property
    def value_bytes(self) -> Ints:
        """With their gaps."""
        return np.asarray(_padded(row_products(self.plain.sizes[self.rows])))

    @property
    def manifest(self) -> Manifest:
        """The rank's shards with those replaced, and then a shard of scales for each."""
        plain, rows, lengths = self.plain, self.rows, self.value_bytes
        dtypes, addresses, strides, formats = map(
            np.array, (plain.dtypes, plain.addresses, plain.strides, plain.formats)
        )
        dtypes[rows], formats[rows] = fp8.DTYPE, self.formats
        twins = self._twins()
        addresses[rows] = (self.start + self.table_bytes + np.cumsum(lengths) - lengths)[twins]
        strides[rows] = _dense(plain.sizes[rows]) * (plain.sizes[rows] > 1)

        offsets, sizes = _blocks(plain.offsets[rows], plain.sizes[rows], self.units)
        shapes = -(-plain.shapes[rows] // self.units)
        steps = _dense(shapes)
        firsts = self.first_blocks + row_sums(offsets * steps) * plain.occupied[rows]
        return Manifest(
            names=(*plain.names, *(plain.names[row] + fp8.SCALE_SUFFIX for row in rows)),
            dtypes=np.r_[dtypes, np.full(len(rows), fp8.SCALE_DTYPE)],
            ndims=np.r_[plain.ndims, plain.ndims[rows]],
            shapes=np.r_[plain.shapes, shapes],
            offsets=np.r_[plain.offsets, offsets],
            sizes=np.r_[plain.sizes, sizes],
            addresses=np.r_[addresses, self.start + firsts[twins] * SCALE_BYTES],
            strides=np.r_[strides, steps * (sizes > 1) * SCALE_BYTES],
            formats=np.r_[formats, np.zeros_like(rows)],
            nbytes=self.start + self.table_bytes + int(lengths.sum()),
        )

    def _twins(self) -> Ints:
        """For each shard, the first that is tied to it and has its box and format. Both are read from that one."""
        plain, rows = self.plain, self.rows
        if (plain.ties[rows] == rows).all():
            return np.arange(len(rows))
        keys = np.column_stack([plain.ties[rows], self.formats, plain.shapes[rows], plain.offsets[rows]])
        _, firsts, numbers = np.unique(keys, axis=0, return_index=True, return_inverse=True)
        return np.asarray(firsts[numbers.ravel()])

    def whole(self) -> Boxes:
        """The box of each shard that is not empty. `shards` counts the quantised ones."""
        shards = np.arange(len(self.rows))
        boxes = Boxes(shards, shards, self.plain.offsets[self.rows], self.plain.sizes[self.rows])
        return boxes[self.plain.occupied[self.rows]]

    def planes(self, boxes: Boxes) -> tuple[Ints, BlockBoxes]:
        """Boxes within the shards as the kernels' records, and the shard of each.

        `src` is an address in the plain buffer. For a whole shard, `dst` counts from its first value.
        """
        plain = self.plain
        for dim in range(plain.width - 2):
            is_outer = dim < plain.ndims[self.rows[boxes.shards]] - 2
            index, steps = ranges(np.zeros(len(boxes), np.int64), np.where(is_outer, boxes.sizes[:, dim], 1))
            boxes = boxes[index]
            boxes.offsets[:, dim] += steps
            boxes.sizes[is_outer[index], dim] = 1
        rows, units = self.rows[boxes.shards], self.units[boxes.shards]
        within, block_steps = boxes.offsets - plain.offsets[rows], _dense(-(-plain.shapes[rows] // units))

        def last_two(table: Ints) -> Ints:
            return np.take_along_axis(table, plain.ndims[rows, None] + np.arange(-2, 0), axis=1)

        records = np.zeros(len(boxes), BOX)
        records["src"] = plain.addresses[rows] + row_sums(within * plain.strides[rows])
        records["src_dtype"], records["src_strides"] = plain.dtypes[rows], last_two(plain.strides[rows])
        records["shape"], records["skip"] = last_two(boxes.sizes), last_two(boxes.offsets % units)
        records["block"], records["pow2"] = last_two(units), fp8.decode_all(self.formats[boxes.shards])[2]
        records["dst"] = row_sums(within * _dense(plain.sizes[rows]))
        records["scale"] = self.first_blocks[boxes.shards] + row_sums(boxes.offsets // units * block_steps)
        records["scale_stride"] = last_two(block_steps)[:, 0]
        return boxes.shards, records

    def entries(self, boxes: Boxes) -> tuple[Ints, Ints]:
        """Each block that each box touches: which box, and the block's place in the table."""
        units = self.units[boxes.shards]
        offsets, sizes = _blocks(boxes.offsets, boxes.sizes, units)
        steps = _dense(-(-self.plain.shapes[self.rows[boxes.shards]] // units))
        owners, entries = np.arange(len(boxes)), self.first_blocks[boxes.shards]
        for dim in range(self.plain.width):
            index, blocks = ranges(offsets[owners, dim], offsets[owners, dim] + sizes[owners, dim])
            owners = owners[index]
            entries = entries[index] + blocks * steps[owners, dim]
        return owners, entries


def _units(codes: Ints, ndims: Ints, width: int) -> Ints:
    units, shards = np.ones((len(codes), width), np.int64), np.arange(len(codes))
    units[shards, ndims - 2], units[shards, ndims - 1], _ = fp8.decode_all(codes)
    return units


def _blocks(offsets: Ints, sizes: Ints, units: Ints) -> tuple[Ints, Ints]:
    """The offsets and sizes, in blocks, of what boxes touch."""
    firsts = offsets // units
    return firsts, (-(-(offsets + sizes) // units) - firsts) * (sizes > 0)


def _dense(sizes: Ints) -> Ints:
    """Row-major strides, in elements."""
    strides = np.ones_like(sizes)
    strides[:, :-1] = np.cumprod(sizes[:, :0:-1], axis=1)[:, ::-1]
    return strides


def _padded(nbytes: Ints | int) -> Ints | int:
    return (nbytes // _ALIGNMENT + 1) * _ALIGNMENT

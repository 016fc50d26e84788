"""Turns block boxes into the table that `block_kernel` runs. Pure numpy.

A table is 64-bit words: a row for each box, and then each program's row number. A row has

    src | dst | shape (2) | src strides (2) | skip (2) | block (2) | scale | scale stride | pow2
        | its first program | its blocks across
"""

from typing import NamedTuple

import numpy as np

from weightsync._native.blocks import BlockBoxes, grids
from weightsync._native.copies import ITEMSIZES
from weightsync.engine.device.table import ALIGNMENT, Ints

_FIELDS = ("src", "dst", "shape", "src_strides", "skip", "block", "scale", "scale_stride", "pow2")
WIDTH = 15
LANES = ALIGNMENT
"""The values in the widest store."""
MAX_EXTENT = 128
"""Of a tile. A whole one fits in the registers of 8 warps."""
# Without vectors each element also takes two registers for its address, so a tile is smaller.
MAX_ELEMENTS = 2048


class Launch(NamedTuple):
    first: int
    programs: int
    constants: dict[str, int]
    """What the kernel is compiled for."""


class Table(NamedTuple):
    words: Ints
    owners_at: int
    launches: list[Launch]


def build(boxes: BlockBoxes, *, measures: bool) -> Table:
    """`boxes` come from `blocks.checked`."""
    sizes = ITEMSIZES[boxes["src_dtype"]]
    if ((boxes["src"] | np.bitwise_or.reduce(boxes["src_strides"], axis=1)) % sizes).any():
        raise ValueError("a block box on a GPU must be aligned to the size of its elements, as tensors are")
    in_vectors = _have_vectors(boxes, sizes) & (measures | (boxes["dst"] % ALIGNMENT == 0))
    rows, columns = (2 ** np.ceil(np.log2(np.minimum(boxes["block"], MAX_EXTENT)))).astype(np.int64).T
    rows = np.where(in_vectors, rows, np.minimum(rows, MAX_ELEMENTS // columns))
    keys = np.column_stack([boxes["src_dtype"], sizes, in_vectors, rows, columns])
    variants, numbers = np.unique(keys, axis=0, return_inverse=True)
    order = np.argsort(numbers.ravel(), kind="stable")

    boxes, numbers = boxes[order], numbers.ravel()[order]
    down, across = grids(boxes).T
    ends = np.cumsum(down * across)
    firsts = ends - down * across
    table = np.column_stack([*(boxes[name] for name in _FIELDS), firsts, across])
    launches = []
    for number, variant in enumerate(variants.tolist()):
        first, end = int(firsts[numbers == number][0]), int(ends[numbers == number][-1])
        constants = dict(zip(("SRC", "SRC_SIZE", "IN_VECTORS", "ROWS", "COLUMNS"), variant, strict=True))
        launches.append(Launch(first, end - first, constants | {"MEASURES": int(measures)}))
    owners = np.repeat(np.arange(len(boxes)), down * across)
    return Table(np.concatenate([table.ravel(), owners]), table.size, launches)


def options(constants: dict[str, int]) -> dict[str, int]:
    """Each thread gets at least a vector of a tile, or without vectors a few elements."""
    elements = constants["ROWS"] * constants["COLUMNS"] // (LANES if constants["IN_VECTORS"] else 4)
    return {"num_warps": min(max(elements // 32, 1), 8), "enable_fp_fusion": False}


def _have_vectors(boxes: BlockBoxes, sizes: Ints) -> Ints:
    """Whether each block is one tile, whose rows are contiguous, aligned, and whole vectors."""
    starts = boxes["src"] | boxes["src_strides"][:, 0]
    columns = boxes["shape"][:, 1] | boxes["skip"][:, 1] | boxes["block"][:, 1]
    is_aligned = (boxes["src_strides"][:, 1] == sizes) & (starts % ALIGNMENT == 0) & (columns % LANES == 0)
    return np.asarray(is_aligned & (boxes["block"] <= MAX_EXTENT).all(axis=1))

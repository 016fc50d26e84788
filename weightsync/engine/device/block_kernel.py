"""The Triton kernel of block FP8: a program for each block that a box touches. `block_table` describes its input.

It gives the bits of `_native/src/kernels/blocks.c`. So it divides with `div_rn`, as Triton's `/` is approximate, and
rounds to FP8 in integers, as `kernel` does.
"""

# In a kernel, annotations are instructions to Triton's compiler.
# mypy: disable-error-code="no-untyped-def, untyped-decorator"

import numpy as np
import triton
import triton.language as tl

from weightsync.engine.device import block_table
from weightsync.engine.device.kernel import _narrow, _pointers, _to_fp32, _vectors

WIDTH = tl.constexpr(block_table.WIDTH)
LANES = tl.constexpr(block_table.LANES)
INFINITY = tl.constexpr(0x7F800000)
NAN = tl.constexpr(0x7FC00000)
LEAST_MAXIMUM = tl.constexpr(int(np.float32(1e-4).view(np.int32)))


@triton.jit
def _scale(largest, pow2):
    scale = tl.div_rn(tl.maximum(largest, LEAST_MAXIMUM).to(tl.float32, bitcast=True), 448.0).to(tl.int32, bitcast=True)
    scale = tl.minimum(scale & 0x7FFFFFFF, INFINITY)
    return tl.where(largest > INFINITY, NAN, tl.where(pow2, (scale + 0x7FFFFF) & INFINITY, scale))


@triton.jit
def _values(fp32, scale):
    """A NaN has the sign that it gets from torch on x86, which is set for infinity over infinity."""
    magnitude = fp32 & 0x7FFFFFFF
    quotient = tl.div_rn(magnitude.to(tl.float32, bitcast=True), scale.to(tl.float32, bitcast=True))
    values = ((fp32 >> 24) & 0x80) | _narrow(quotient.to(tl.int32, bitcast=True), 3, 7, 0x7E)
    return tl.where(scale == NAN, 0x7F, tl.where(magnitude == INFINITY, 0xFF, values)).to(tl.int8)


@triton.jit
def _along(row, dim, nth):
    """Where the box's part of its `nth` block starts in that dimension, and how long it is."""
    extent, skip, block = tl.load(row + 2 + dim), tl.load(row + 6 + dim), tl.load(row + 8 + dim)
    start = tl.maximum(nth * block - skip, 0)
    return start, tl.minimum((nth + 1) * block - skip, extent) - start


@triton.jit
def _tile(top, left, height, width, ROWS: tl.constexpr, COLUMNS: tl.constexpr):
    rows, columns = top + tl.arange(0, ROWS).to(tl.int64)[:, None], left + tl.arange(0, COLUMNS).to(tl.int64)[None, :]
    return rows, columns, (rows < height) & (columns < width)


@triton.jit
def _settle(largest, row, index, maxima, memory, MEASURES: tl.constexpr):
    """Records a block's maximum, or else stores and returns its scale."""
    entry = _pointers(maxima + 4 * index, 4)
    if MEASURES:
        tl.atomic_max(entry, largest, sem="relaxed")
        scale = largest
    else:
        scale = _scale(tl.maximum(largest, tl.load(entry)), tl.load(row + 12) != 0)
        tl.store(_pointers(memory + 4 * index, 4), scale)
    return scale


@triton.jit(do_not_specialize=["first", "owners_at", "maxima", "memory"])
def quantise(
    words,
    first: tl.int64,
    owners_at: tl.int64,
    maxima: tl.int64,
    memory: tl.int64,
    MEASURES: tl.constexpr,
    SRC: tl.constexpr,
    SRC_SIZE: tl.constexpr,
    IN_VECTORS: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
):
    """IN_VECTORS, a block is one tile, which stays in registers. Otherwise its second reading comes from the cache."""
    program = first + tl.program_id(0).to(tl.int64)
    row = words + tl.load(words + owners_at + program) * WIDTH
    nth, across = program - tl.load(row + 13), tl.load(row + 14)
    top, height = _along(row, 0, nth // across)
    left, width = _along(row, 1, nth % across)
    index = tl.load(row + 10) + nth // across * tl.load(row + 11) + nth % across
    row_stride, column_stride, dst_stride = tl.load(row + 4), tl.load(row + 5), tl.load(row + 3)
    src = tl.load(row) + top * row_stride + left * column_stride
    dst = memory + tl.load(row + 1) + top * dst_stride + left

    if IN_VECTORS:
        each = tl.arange(0, ROWS).to(tl.int64)
        # Rounding changes nothing, but tells the compiler that the mask cuts no vector.
        inside = (each < height)[:, None] & (tl.arange(0, COLUMNS) < width.to(tl.int32) // LANES * LANES)[None, :]
        held = _to_fp32(tl.load(_vectors(src + each * row_stride, SRC_SIZE, COLUMNS), inside, 0), SRC)
        scale = _settle(tl.max(held & 0x7FFFFFFF), row, index, maxima, memory, MEASURES)
        if not MEASURES:
            tl.store(_vectors(dst + each * dst_stride, 1, COLUMNS), _values(held, scale), inside)
    else:
        largest = (index * 0).to(tl.int32)
        for down in range(0, height, ROWS):
            for right in range(0, width, COLUMNS):
                rows, columns, mask = _tile(down, right, height, width, ROWS, COLUMNS)
                bits = tl.load(_pointers(src + rows * row_stride + columns * column_stride, SRC_SIZE), mask, 0)
                largest = tl.maximum(largest, tl.max(_to_fp32(bits, SRC) & 0x7FFFFFFF))
        scale = _settle(largest, row, index, maxima, memory, MEASURES)
        if not MEASURES:
            for down in range(0, height, ROWS):
                for right in range(0, width, COLUMNS):
                    rows, columns, mask = _tile(down, right, height, width, ROWS, COLUMNS)
                    bits = tl.load(_pointers(src + rows * row_stride + columns * column_stride, SRC_SIZE), mask, 0)
                    tl.store(_pointers(dst + rows * dst_stride + columns, 1), _values(_to_fp32(bits, SRC), scale), mask)

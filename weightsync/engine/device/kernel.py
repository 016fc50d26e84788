"""The Triton kernel: it runs the tiles of a table of copies that have one pair of dtypes. `table` describes it.

Elements are loaded and stored as integers. Casts work on their bits as `_native/src/kernels/floats.h` does, so they
give the CPU kernels' bytes, even for a NaN. Triton's own conversions do not: for fp8 they differ from GPU to GPU.
"""

import triton
import triton.language as tl

from weightsync._native.copies import DTYPES
from weightsync.engine.device import table

BOOL = tl.constexpr(DTYPES.index("bool"))
UINT8 = tl.constexpr(DTYPES.index("uint8"))
FLOAT16 = tl.constexpr(DTYPES.index("float16"))
BFLOAT16 = tl.constexpr(DTYPES.index("bfloat16"))
FLOAT32 = tl.constexpr(DTYPES.index("float32"))
FLOAT64 = tl.constexpr(DTYPES.index("float64"))
E4M3FN = tl.constexpr(DTYPES.index("float8_e4m3fn"))
E5M2 = tl.constexpr(DTYPES.index("float8_e5m2"))

HEAD = tl.constexpr(table.HEAD)
VECTORS = tl.constexpr(table.VECTORS)
ELEMENTS = tl.constexpr(table.ELEMENTS)


@triton.jit
def _narrow(fp32, MANTISSA: tl.constexpr, BIAS: tl.constexpr, LARGEST: tl.constexpr):
    """Rounds the magnitude to a narrower format, to nearest even, giving LARGEST for everything above that."""
    DROPPED: tl.constexpr = 23 - MANTISSA
    magnitude = tl.minimum(fp32 & 0x7FFFFFFF, 0x7F800000)
    half = ((magnitude >> DROPPED) & 1) + ((1 << (DROPPED - 1)) - 1)
    normal = (magnitude + half - ((127 - BIAS) << 23)) >> DROPPED
    # The last bit of this power of two is worth the format's smallest subnormal, so adding to it does the rounding.
    rounded = magnitude.to(tl.float32, bitcast=True) + (2.0 ** (1 - BIAS + DROPPED))
    subnormal = rounded.to(tl.int32, bitcast=True) - ((128 - BIAS + DROPPED) << 23)
    return tl.minimum(tl.where(magnitude < ((128 - BIAS) << 23), subnormal, normal), LARGEST)


@triton.jit
def _widen(magnitude, MANTISSA: tl.constexpr, BIAS: tl.constexpr):
    normal = (magnitude << (23 - MANTISSA)) + ((127 - BIAS) << 23)
    subnormal = (magnitude.to(tl.float32) * (2.0 ** (1 - BIAS - MANTISSA))).to(tl.int32, bitcast=True)
    return tl.where(magnitude < (1 << MANTISSA), subnormal, normal)


@triton.jit
def _to_integer(bits, SRC: tl.constexpr):
    if SRC == BOOL:
        value = (bits != 0).to(tl.int32)
    elif SRC == UINT8:
        value = bits.to(tl.int32) & 0xFF
    else:
        value = bits
    return value


@triton.jit
def _to_fp32(bits, SRC: tl.constexpr):
    if SRC == FLOAT32:
        fp32 = bits
    elif SRC == BFLOAT16:
        fp32 = bits.to(tl.int32) << 16
    elif SRC == FLOAT64:
        nan = (((bits >> 63) << 31) | ((bits >> 29) & 0x7FFFFF) | 0x7FC00000).to(tl.int32)
        number = bits.to(tl.float64, bitcast=True).to(tl.float32).to(tl.int32, bitcast=True)
        fp32 = tl.where((bits & 0x7FFFFFFFFFFFFFFF) > 0x7FF0000000000000, nan, number)
    elif SRC == E4M3FN:
        magnitude = bits.to(tl.int32) & 0x7F
        fp32 = ((bits.to(tl.int32) >> 7) << 31) | tl.where(magnitude == 0x7F, 0x7FC00000, _widen(magnitude, 3, 7))
    elif SRC >= FLOAT16:  # An e5m2 is the upper byte of a float16.
        fp16 = bits.to(tl.int32) << (8 if SRC == E5M2 else 0)
        magnitude = fp16 & 0x7FFF
        not_finite = tl.where(magnitude == 0x7C00, 0x7F800000, (magnitude << 13) | 0x7FC00000)
        fp32 = ((fp16 >> 15) << 31) | tl.where(magnitude < 0x7C00, _widen(magnitude, 10, 15), not_finite)
    else:
        fp32 = _to_integer(bits, SRC).to(tl.float32).to(tl.int32, bitcast=True)
    return fp32


@triton.jit
def _from_fp32(fp32, DST: tl.constexpr):
    """Bits above the format's own are left for the store to drop."""
    is_nan = (fp32 & 0x7FFFFFFF) > 0x7F800000
    if DST == FLOAT32:
        bits = fp32
    elif DST == BFLOAT16:
        bits = tl.where(is_nan, 0x7FC0, (fp32 + 0x7FFF + ((fp32 >> 16) & 1)) >> 16)
    elif DST == FLOAT16:
        nan = ((fp32 >> 13) & 0x3FF) | 0x7E00
        bits = ((fp32 >> 16) & 0x8000) | tl.where(is_nan, nan, _narrow(fp32, 10, 15, 0x7C00))
    elif DST == E4M3FN:
        bits = ((fp32 >> 24) & 0x80) | tl.where(is_nan, 0x7F, _narrow(fp32, 3, 7, 0x7E))
    elif DST == E5M2:
        bits = ((fp32 >> 24) & 0x80) | tl.where(is_nan, 0x7F, _narrow(fp32, 2, 15, 0x7C))
    else:
        wide = fp32.to(tl.int64)
        nan = ((wide >> 31) << 63) | ((wide & 0x7FFFFF) << 29) | 0x7FF8000000000000
        bits = tl.where(is_nan, nan, fp32.to(tl.float32, bitcast=True).to(tl.float64).to(tl.int64, bitcast=True))
    return bits


@triton.jit
def _cast(bits, SRC: tl.constexpr, DST: tl.constexpr):
    if SRC == DST:
        result = bits
    elif DST < FLOAT16:
        result = _to_integer(bits, SRC)
    elif DST == FLOAT64 and SRC < FLOAT16:
        result = _to_integer(bits, SRC).to(tl.float64).to(tl.int64, bitcast=True)
    else:
        result = _from_fp32(_to_fp32(bits, SRC), DST)
    return result


@triton.jit
def _sized(value, SIZE: tl.constexpr):
    if SIZE == 1:
        result = value.to(tl.int8)
    elif SIZE == 2:
        result = value.to(tl.int16)
    elif SIZE == 4:
        result = value.to(tl.int32)
    else:
        result = value.to(tl.int64)
    return result


@triton.jit
def _pointers(addresses, SIZE: tl.constexpr):
    if SIZE == 1:
        result = addresses.to(tl.pointer_type(tl.int8))
    elif SIZE == 2:
        result = addresses.to(tl.pointer_type(tl.int16))
    elif SIZE == 4:
        result = addresses.to(tl.pointer_type(tl.int32))
    else:
        result = addresses.to(tl.pointer_type(tl.int64))
    return result


@triton.jit
def _vectors(addresses, SIZE: tl.constexpr, LANES: tl.constexpr):
    """A row of pointers from each aligned address. Triton 3.7 loses a hint that is put on the result of a call."""
    return tl.multiple_of(_pointers(addresses, SIZE)[:, None] + tl.arange(0, LANES)[None, :], [1, 16])


@triton.jit
def _locate(row, ndim, index, src, dst):
    """The addresses of a copy's units. Its dimensions run innermost first, and the last needs no division."""
    src, dst = src + index * 0, dst + index * 0
    for dim in range(ndim - 1):
        axis = row + HEAD + 3 * dim
        extent = tl.load(axis)
        outer = index // extent
        src += (index - outer * extent) * tl.load(axis + 1)
        dst += (index - outer * extent) * tl.load(axis + 2)
        index = outer
    last = row + HEAD + 3 * (ndim - 1)
    return src + index * tl.load(last + 1), dst + index * tl.load(last + 2)


@triton.jit(do_not_specialize=["first_tile", "owners_at", "width", "src_base", "dst_base"])
def move(
    words,
    first_tile: tl.int64,
    owners_at: tl.int64,
    width: tl.int64,
    src_base: tl.int64,
    dst_base: tl.int64,
    SRC: tl.constexpr,
    DST: tl.constexpr,
    SRC_SIZE: tl.constexpr,
    DST_SIZE: tl.constexpr,
    LANES: tl.constexpr,
    TILE: tl.constexpr,
    VECTOR_STEP: tl.constexpr,
    ELEMENT_STEP: tl.constexpr,
):
    """A unit is LANES adjacent elements in a copy of VECTORS, and otherwise one. A tile has up to TILE elements."""
    tile = first_tile + tl.program_id(0).to(tl.int64)
    row = words + tl.load(words + owners_at + tile) * width
    src, dst = tl.load(row) + src_base, tl.load(row + 1) + dst_base
    nth, units = tile - tl.load(row + 2), tl.load(row + 3)
    kind, ndim = tl.load(row + 4), tl.load(row + 5).to(tl.int32)

    if kind == VECTORS:
        first = nth * (TILE // LANES)
        count = tl.minimum(units - first, TILE // LANES).to(tl.int32)
        for done in range(0, count, VECTOR_STEP):
            within = done + tl.arange(0, VECTOR_STEP)
            sources, targets = _locate(row, ndim, first + within, src, dst)
            mask = (within < count)[:, None]
            bits = tl.load(_vectors(sources, SRC_SIZE, LANES), mask)
            tl.store(_vectors(targets, DST_SIZE, LANES), _sized(_cast(bits, SRC, DST), DST_SIZE), mask)
    else:
        first = nth * TILE
        count = tl.minimum(units - first, TILE).to(tl.int32)
        for done in range(0, count, ELEMENT_STEP):
            within = done + tl.arange(0, ELEMENT_STEP)
            sources, targets = _locate(row, ndim, first + within, src, dst)
            _move_elements(sources, targets, within < count, kind == ELEMENTS, SRC, DST, SRC_SIZE, DST_SIZE)


@triton.jit
def _move_elements(
    sources,
    targets,
    mask,
    is_aligned,
    SRC: tl.constexpr,
    DST: tl.constexpr,
    SRC_SIZE: tl.constexpr,
    DST_SIZE: tl.constexpr,
):
    if is_aligned:
        bits = tl.load(_pointers(sources, SRC_SIZE), mask)
        tl.store(_pointers(targets, DST_SIZE), _sized(_cast(bits, SRC, DST), DST_SIZE), mask)
    else:  # A GPU faults on a load or a store that is not aligned to its size.
        gathered = sources * 0
        for byte in tl.static_range(SRC_SIZE):
            gathered |= (tl.load(_pointers(sources + byte, 1), mask).to(tl.int64) & 0xFF) << (8 * byte)
        result = _cast(_sized(gathered, SRC_SIZE), SRC, DST).to(tl.int64)
        for byte in tl.static_range(DST_SIZE):
            tl.store(_pointers(targets + byte, 1), (result >> (8 * byte)).to(tl.int8), mask)

"""A block's changes as bits, and back, in Triton. `_native/src/deltas/bits.h` does the same one change at a time.

Positions count bits from an address that is aligned to 8 bytes.
"""

# In a kernel, annotations are instructions to Triton's compiler.
# mypy: disable-error-code="no-untyped-def, untyped-decorator"

import triton
import triton.language as tl

from weightsync._native import deltas as native
from weightsync.deltas.device import table
from weightsync.engine.device.kernel import _pointers

FINDING_BYTES = tl.constexpr(native.FINDING_BYTES)
TALLY_BYTES = tl.constexpr(table.TALLY_BYTES)
STEP = tl.constexpr(256)
"""The changes that are coded at a time."""
LEVELS = tl.constexpr(9)
WINDOW = tl.constexpr(1 << LEVELS.value)
"""The bits that are decoded at a time. With three integers more, they must fit in WS_OVERREAD_BYTES."""


@triton.jit
def _floor_log2(value):
    """Of a uint64 above 0. With the bit after its first cleared, it cannot round up to the next power of two."""
    return ((value ^ (value & (value >> 1))).to(tl.float32).to(tl.int32, bitcast=True) >> 23) - 127


@triton.jit
def _power(exponent):
    return (exponent * 0 + 1).to(tl.uint64) << exponent.to(tl.uint64)


@triton.jit
def _peek(origin, position):
    """64 bits, for which it reads two integers. A shift by 64 is undefined, so the second takes two."""
    at, shift = _pointers(origin, 8) + (position >> 6), (position & 63).to(tl.uint64)
    low, high = tl.load(at).to(tl.uint64, bitcast=True), tl.load(at + 1).to(tl.uint64, bitcast=True)
    return (low >> shift) | ((high << 1) << (63 - shift))


@triton.jit
def _put(origin, position, value, mask):
    """Sets bits. Other threads set others of the same integers, and nobody reads them before the kernel ends."""
    at, shift = _pointers(origin, 8) + (position >> 6), (position & 63).to(tl.uint64)
    low, high = value.to(tl.uint64) << shift, (value.to(tl.uint64) >> 1) >> (63 - shift)
    tl.atomic_or(at, low.to(tl.int64, bitcast=True), mask & (low != 0), sem="relaxed")
    tl.atomic_or(at + 1, high.to(tl.int64, bitcast=True), mask & (high != 0), sem="relaxed")


@triton.jit
def _listed(changes, count, width, each):
    """These changes' gaps, whether they are negative, and their magnitudes less one. Past the last, all are 0."""
    places, mask = _pointers(changes + (count * width + 1) // 2 * 2, 2) + each, each < count
    gaps = tl.load(places, mask, 0).to(tl.int32) - tl.load(places - 1, mask & (each > 0), -1).to(tl.int32) - 1
    unused = (64 - 8 * width).to(tl.int64)
    by = (_peek(changes, tl.where(mask, 8 * width * each, 0)).to(tl.int64, bitcast=True) << unused) >> unused
    by = tl.where(mask, by, 1)
    return gaps, (by < 0).to(tl.int32), tl.where(by < 0, -1 - by, by - 1).to(tl.uint64, bitcast=True)


@triton.jit
def _measure(changes, count, width, k):
    """The bits of the gaps' unary parts, j, and the bits of the magnitudes, which are 0 unless the block is large."""
    highs, lengths, larger, magnitudes = count, count * 0, count * 0, count * 0
    for done in range(0, count, STEP):
        gaps, _, excess = _listed(changes, count, width, done + tl.arange(0, STEP))
        highs += tl.sum(gaps >> k, 0)
        lengths += tl.sum(_floor_log2(excess | 1), 0)
        larger += tl.sum((excess != 0).to(tl.int32), 0)
    j = lengths // count
    if larger > 0:
        for done in range(0, count, STEP):
            each = done + tl.arange(0, STEP)
            _, _, excess = _listed(changes, count, width, each)
            magnitudes += tl.sum(tl.where(each < count, 2 * _floor_log2(excess + _power(j)) + 1 - j, 0), 0)
    return highs, j, magnitudes


@triton.jit
def _write(out, changes, count, width, k, j, lows_at, magnitudes_at, is_large):
    """A code starts where the sum of the lengths before it says. Its leading zeros are there already."""
    highs_at = lows_at + count * (k + 1)
    for done in range(0, count, STEP):
        each = done + tl.arange(0, STEP)
        mask = each < count
        gaps, is_negative, excess = _listed(changes, count, width, each)
        _put(out, lows_at + each * (k + 1), 2 * (gaps & ((1 << k) - 1)) + is_negative, mask)
        lengths = (gaps >> k) + 1
        _put(out, highs_at + tl.cumsum(lengths, 0) - 1, each * 0 + 1, mask)
        highs_at += tl.sum(lengths, 0)
        if is_large:
            value = excess + _power(j)
            b = _floor_log2(value)
            lengths = 2 * b + 1 - j
            _put(out, magnitudes_at + tl.cumsum(lengths, 0) - b - 1, 2 * (value - _power(b)) + 1, mask)
            magnitudes_at += tl.sum(lengths, 0)


@triton.jit(do_not_specialize=["tallies", "findings", "counter", "coded"])
def encode(keys, tallies: tl.int64, findings: tl.int64, counter: tl.int64, coded: tl.int64):
    """Codes the changes that `kernel.scan` listed for one block, into room that it takes, and completes its finding.

    The room is whole integers, so no two programs touch the same one.
    """
    block = tl.program_id(0).to(tl.int64)
    tally, finding = _pointers(tallies + block * TALLY_BYTES, 8), _pointers(findings + block * FINDING_BYTES, 8)
    count = tl.load(tally).to(tl.int32)
    nbytes = count * 0
    if count > 0:
        changes, words, width = tl.load(tally + 1), tl.load(tally + 2).to(tl.int32), tl.load(tally + 3).to(tl.int32)
        k = _floor_log2(((words - count) // count | 1).to(tl.uint64))
        highs, j, magnitudes = _measure(changes, count, width, k)
        is_large = magnitudes > 0
        head = 2 * count + is_large.to(tl.int32)
        has_second, has_third = (head >= 1 << 7).to(tl.int32), (head >= 1 << 14).to(tl.int32)
        varint = (head & 127) | has_second << 7 | (head >> 7 & 127) << 8 | has_third << 15 | (head >> 14) << 16
        lows_at = 8 * (1 + has_second + has_third)
        magnitudes_at = lows_at + count * (k + 1) + highs + tl.where(is_large, j + 1, 0)
        nbytes = (magnitudes_at + magnitudes + 7) // 8
        integers = (nbytes + 7) // 8
        offset = tl.atomic_add(_pointers(counter, 8), 8 * integers.to(tl.int64), sem="relaxed")
        tl.store(finding + 2, offset)
        for done in range(0, integers, STEP):
            each = done + tl.arange(0, STEP)
            tl.store(_pointers(coded + offset, 8) + each, tl.where(each == 0, varint, 0).to(tl.int64), each < integers)
        tl.debug_barrier()  # Other threads set bits in what this one has cleared.
        _put(coded + offset, magnitudes_at - 1, count * 0 + 1, is_large)
        _write(coded + offset, changes, count, width, k, j, lows_at, magnitudes_at, is_large)
    tl.store(finding + 1, nbytes.to(tl.int64))


@triton.jit
def _zeros(origin, position):
    """Those before the next set bit, up to 63."""
    bits = _peek(origin, position) | _power(position * 0 + 63)
    return _floor_log2(bits ^ (bits & (bits - 1)))


@triton.jit
def _starts(origin, position, j):
    """How far from the first each magnitude starts, or WINDOW - 1 if it is that far or more.

    Each bit is taken for a start, and points at the start that would follow. Following the pointers doubles their
    reach, and the nth magnitude takes the jumps that add up to n.
    """
    each = tl.arange(0, WINDOW)
    jumps, starts = tl.minimum(each + 2 * _zeros(origin, position + each) + 1 + j, WINDOW - 1), each * 0
    for level in tl.static_range(LEVELS):
        starts = tl.where((each >> level) & 1 != 0, tl.gather(jumps, starts, 0), starts)
        jumps = tl.gather(jumps, jumps, 0)
    return starts


@triton.jit
def _magnitude(origin, position, j):
    """It, and its length."""
    zeros = _zeros(origin, position)
    top = _power(tl.minimum(zeros + j, 63))
    value = (_peek(origin, position + zeros + 1) & (top - 1)) + top - _power(j) + 1
    return value.to(tl.int64, bitcast=True), 2 * zeros + 1 + j


@triton.jit
def _decode(origin, outline, done, passed, low_sum, magnitudes_at):
    """The next changes of a `ws_outline`, after `done` of them and `passed` bits of the gaps' unary parts.

    A lane looks at one of those bits, and has a change if it is set. It gives the lanes' mask, places and changes, and
    its last four arguments for the next call. That is at least one bit on, and ws_enlist has seen that the bits end.
    """
    count, lows_at, k, j = tl.load(outline), tl.load(outline + 1), tl.load(outline + 2), tl.load(outline + 4)
    each = tl.arange(0, WINDOW)
    at = lows_at + count * (k + 1) + passed + each
    is_set = (tl.load(_pointers(origin, 1) + (at >> 3)).to(tl.int32) >> (at & 7)) & 1
    ranks, most, by = tl.cumsum(is_set, 0), count - done, (each * 0 + 1).to(tl.int64)
    if magnitudes_at > 0:
        starts = _starts(origin, magnitudes_at, j)
        most = tl.minimum(most, tl.sum((starts < WINDOW - 1).to(tl.int32), 0))
        by, lengths = _magnitude(origin, magnitudes_at + tl.gather(starts, tl.maximum(ranks - 1, 0), 0), j)
        magnitudes_at += tl.sum(tl.where(ranks <= most, lengths * is_set, 0), 0)
    mask, numbers = (is_set != 0) & (ranks <= most), done + ranks - 1
    lows = _peek(origin, lows_at + tl.where(mask, numbers, 0) * (k + 1)).to(tl.int32)
    lows = tl.where(mask, lows & ((2 << k) - 1), 0)
    places = ((passed + each - numbers) << k) + low_sum + tl.cumsum(lows >> 1, 0) + numbers
    done += tl.sum(mask.to(tl.int32), 0)
    passed += tl.sum((ranks <= most).to(tl.int32), 0)
    low_sum += tl.sum(lows >> 1, 0)
    return mask, places, tl.where(lows & 1 != 0, 0 - by, by), done, passed, low_sum, magnitudes_at

"""The Triton kernels of deltas. A program does one block, as `_native/src/deltas/deltas.h` defines blocks and sums.

All arguments but the keys are integers, so that none of their values has a kernel compiled again.
"""

# In a kernel, annotations are instructions to Triton's compiler.
# mypy: disable-error-code="no-untyped-def, untyped-decorator"

import triton
import triton.language as tl

from weightsync._native import deltas as native
from weightsync.deltas.device import table
from weightsync.deltas.device.codes import _decode
from weightsync.engine.device.kernel import _cast, _locate, _pointers, _sized, _vectors

BLOCK_BYTES = tl.constexpr(native.BLOCK_BYTES)
PAIRS = tl.constexpr(native.BLOCK_BYTES // 8)
TASK_BYTES = tl.constexpr(native.TASK_BYTES)
FINDING_BYTES = tl.constexpr(native.FINDING_BYTES)
RESULT_BYTES = tl.constexpr(native.RESULT_BYTES)
TALLY_BYTES = tl.constexpr(table.TALLY_BYTES)
FILL = tl.constexpr(table.FILL)
COMPARE = tl.constexpr(table.COMPARE)


@triton.jit
def _sum(pairs, keys, nbytes):
    """`pairs` are the block as int64, with zeros after its end."""
    each = tl.arange(0, PAIRS)
    key = tl.load(keys + each)
    a = (pairs + key).to(tl.uint32).to(tl.uint64)
    b = ((pairs >> 32) + (key >> 32)).to(tl.uint32).to(tl.uint64)
    terms = (a * b + (a << 32) + b).to(tl.int64, bitcast=True)
    return tl.sum(tl.where(each < (nbytes + 63) // 64 * 8, terms, 0), 0)


@triton.jit
def _as_pairs(words, SIZE: tl.constexpr):
    if SIZE == 8:
        pairs = tl.reshape(words, (PAIRS,))
    else:
        parts = tl.reshape(words, (PAIRS, 8 // SIZE)).to(tl.int64) & ((1 << (8 * SIZE)) - 1)
        pairs = tl.sum(parts << (tl.arange(0, 8 // SIZE).to(tl.int64) * (8 * SIZE))[None, :], 1)
    return pairs


@triton.jit
def _list(changes, places, tally, counter, listed, SIZE: tl.constexpr):
    """Takes room in the list for the changes that are not zero, and stores them there in order.

    It stores one of each unit at a time. A store of the whole block would move a pointer for each word through
    shared memory, of which some GPUs have too little.
    """
    flags = (changes != 0).to(tl.int32)
    in_unit = tl.sum(flags, 1)
    count = tl.sum(in_unit, 0)
    tl.store(tally, count.to(tl.int64))
    if count > 0:
        places_at = (count * SIZE + 1) // 2 * 2
        nbytes = (places_at + 2 * count + 7) // 8 * 8
        offset = tl.atomic_add(_pointers(counter, 8), nbytes.to(tl.int64), sem="relaxed")
        tl.store(tally + 1, listed + offset)
        before, ranks = tl.cumsum(in_unit, 0) - in_unit, tl.cumsum(flags, 1) * flags
        for nth in range(tl.max(in_unit, 0)):
            is_nth, has_nth = ranks == nth + 1, in_unit > nth
            change, place = tl.sum(tl.where(is_nth, changes, 0), 1), tl.sum(tl.where(is_nth, places, 0), 1)
            tl.store(_pointers(listed + offset, SIZE) + before + nth, _sized(change, SIZE), has_nth)
            tl.store(_pointers(listed + offset + places_at, 2) + before + nth, place.to(tl.int16), has_nth)


@triton.jit(
    do_not_specialize=["rows", "width", "programs", "mode", "stage", "findings", "tallies", "counter", "listed"]
)
def scan(
    keys,
    rows: tl.int64,
    width: tl.int64,
    programs: tl.int64,
    mode: tl.int64,
    stage: tl.int64,
    findings: tl.int64,
    tallies: tl.int64,
    counter: tl.int64,
    listed: tl.int64,
    SRC: tl.constexpr,
    DST: tl.constexpr,
    SRC_SIZE: tl.constexpr,
    DST_SIZE: tl.constexpr,
    LANES: tl.constexpr,
):
    """A unit is LANES adjacent words. The stage and the baseline are padded, so a copy's last unit may be partial."""
    WORDS: tl.constexpr = BLOCK_BYTES // DST_SIZE
    entry = _pointers(programs, 8) + 2 * tl.program_id(0).to(tl.int64)
    block, row = tl.load(entry), _pointers(rows, 8) + tl.load(entry + 1) * width
    first = (block - tl.load(row + 2)) * WORDS
    count = tl.minimum(tl.load(row + 3) - first, WORDS).to(tl.int32)
    src, ndim = tl.load(row) + tl.load(row + 4) * stage, tl.load(row + 5).to(tl.int32)

    units = tl.arange(0, WORDS // LANES)
    sources, baselines = _locate(row, ndim, first // LANES + units, src, tl.load(row + 1))
    inside, places = (units * LANES < count)[:, None], units[:, None] * LANES + tl.arange(0, LANES)[None, :]
    now = _sized(_cast(tl.load(_vectors(sources, SRC_SIZE, LANES), inside), SRC, DST), DST_SIZE)
    now = _sized(tl.where(places < count, now, 0), DST_SIZE)
    finding = _pointers(findings + block * FINDING_BYTES, 8)

    if mode == FILL:
        tl.store(_vectors(baselines, DST_SIZE, LANES), now, inside)
    else:
        tl.store(finding, _sum(_as_pairs(now, DST_SIZE), keys, count * DST_SIZE))
    if mode == COMPARE:
        old = tl.load(_vectors(baselines, DST_SIZE, LANES), inside)
        changes = _sized(tl.where(places < count, now - old, 0), DST_SIZE)
        tally = _pointers(tallies + block * TALLY_BYTES, 8)
        tl.store(tally + 2, count.to(tl.int64))
        tl.store(tally + 3, block * 0 + DST_SIZE)
        _list(changes, places, tally, counter, listed, DST_SIZE)
        is_dirty = tl.sum((changes != 0).to(tl.int32), 1) > 0
        tl.debug_barrier()  # The thread that stores a word need not be the one that loaded it.
        tl.store(_vectors(baselines, DST_SIZE, LANES), now, is_dirty[:, None])


@triton.jit
def _offsets(box, index):
    """From a `ws_byte_box`'s first byte to these of its bytes. The last axis needs no division."""
    ndim = tl.load(box + 6).to(tl.int32)
    offsets = index * 0
    for dim in range(ndim - 1):
        extent = tl.load(box + 7 + 2 * dim)
        outer = index // extent
        offsets += (index - outer * extent) * tl.load(box + 8 + 2 * dim)
        index = outer
    return offsets + index * tl.load(box + 6 + 2 * ndim)


@triton.jit
def _copy(box, base, target, first, nbytes, is_aligned):
    at = 8 * tl.arange(0, PAIRS)
    if is_aligned:
        offsets = _offsets(box, first + at)
        tl.store(_pointers(target + offsets, 8), tl.load(_pointers(base + offsets, 8), at < nbytes), at < nbytes)
    else:
        for done in range(0, nbytes, PAIRS):
            each = done + tl.arange(0, PAIRS)
            apart = _offsets(box, first + each)
            tl.store(_pointers(target + apart, 1), tl.load(_pointers(base + apart, 1), each < nbytes), each < nbytes)


@triton.jit
def _scatter(box, base, target, first, nbytes, listed, outline):
    """Byte by byte, which serves every width and alignment. It leaves out changes past the end, and counts them."""
    count, magnitudes_at, width = tl.load(outline), tl.load(outline + 3), tl.load(box + 3).to(tl.int32)
    done, passed, low_sum, strays = count * 0, count * 0, count * 0, count * 0
    while done < count:
        found, places, word, done, passed, low_sum, magnitudes_at = _decode(
            listed, outline, done, passed, low_sum, magnitudes_at
        )
        mask = found & (places.to(tl.uint32) < (nbytes // width).to(tl.uint32))
        strays += tl.sum((found != mask).to(tl.int32), 0)
        offsets = _offsets(box, first + tl.where(mask, places, 0) * width)
        for byte in range(width):
            word += (tl.load(_pointers(base + offsets + byte, 1), mask, 0).to(tl.int64) & 0xFF) << (8 * byte)
        tl.debug_barrier()  # The base may be the target, and the thread that stores a word need not have loaded it.
        for byte in range(width):
            tl.store(_pointers(target + offsets + byte, 1), (word >> (8 * byte)).to(tl.int8), mask)
    return strays


@triton.jit
def _gather(box, target, first, nbytes, is_aligned):
    at = 8 * tl.arange(0, PAIRS)
    if is_aligned:
        pairs = tl.load(_pointers(target + _offsets(box, first + at), 8), at < nbytes, 0)
    else:
        pairs = at.to(tl.int64) * 0
        for byte in range(8):
            part = tl.load(_pointers(target + _offsets(box, first + at + byte), 1), at + byte < nbytes, 0)
            pairs |= (part.to(tl.int64) & 0xFF) << (8 * byte)
    return pairs


@triton.jit
def _mix(value):
    x = value.to(tl.uint64, bitcast=True) + 0x9E3779B97F4A7C15
    x = (x ^ (x >> 30)) * 0xBF58476D1CE4E5B9
    x = (x ^ (x >> 27)) * 0x94D049BB133111EB
    return (x ^ (x >> 31)).to(tl.int64, bitcast=True)


@triton.jit(do_not_specialize=["tasks", "listed", "results"])
def patch(keys, tasks: tl.int64, listed: tl.int64, results: tl.int64):
    """Runs a `ws_task`. Threads cannot scatter into each other's registers, so the block goes through the cache."""
    program = tl.program_id(0).to(tl.int64)
    task, result = tasks + program * TASK_BYTES, _pointers(results + program * RESULT_BYTES, 8)
    block, box = tl.load(_pointers(task, 8)), _pointers(listed + tl.load(_pointers(task + 8, 4)), 8)
    base, target, first, is_aligned = tl.load(box), tl.load(box + 1), block * BLOCK_BYTES, tl.load(box + 4) != 0
    nbytes = tl.minimum(tl.load(box + 2) - first, BLOCK_BYTES).to(tl.int32)
    if base != target:
        _copy(box, base, target, first, nbytes, is_aligned)
    tl.debug_barrier()
    strays = _scatter(box, base, target, first, nbytes, listed, _pointers(task + 12, 4))
    tl.debug_barrier()
    total = _sum(_gather(box, target, first, nbytes, is_aligned), keys, nbytes)
    tl.store(result, _mix(total ^ _mix(tl.load(box + 5) + block)))
    tl.store(result + 1, strays.to(tl.int64))

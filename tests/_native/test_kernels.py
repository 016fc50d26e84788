"""The CPU kernels against torch, under every instruction set."""

import itertools
import math
import mmap
import random
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache

import numpy as np
import pytest
import torch

from weightsync._native import kernels
from weightsync._native.copies import CASTABLE, COPY, DTYPES, ITEMSIZES, MAX_DIMS, Copies, contiguous

GUARD = 0xA5
CASTS = [(DTYPES[src], DTYPES[dst]) for src, dst in np.argwhere(CASTABLE) if src != dst]
VECTOR_CASTS = [("float32", "bfloat16"), ("float32", "float16"), ("bfloat16", "float32"), ("float16", "float32")]
ONE_COPY_PER_SIZE = [(dtype, dtype) for dtype in ("uint8", "bfloat16", "float32", "int64", "complex128")]


def itemsize(dtype: str) -> int:
    return int(ITEMSIZES[DTYPES.index(dtype)])


def make_copy(
    dtypes: tuple[str, str], shape: Sequence[int], src_strides: Sequence[int], dst_strides: Sequence[int], **fields: int
) -> Copies:
    copies = np.zeros(1, COPY)
    copies["ndim"] = len(shape)
    copies["src_dtype"], copies["dst_dtype"] = map(DTYPES.index, dtypes)
    for name, values in {"shape": shape, "src_strides": src_strides, "dst_strides": dst_strides}.items():
        copies[name][0, : len(shape)] = values
    for name, value in fields.items():
        copies[name] = value
    return copies


# Casts


def fp32_patterns() -> np.ndarray:
    """Every upper half, with lower halves around the ties of bf16 and fp8; and around every tie of fp16."""
    lower = np.array([0, 1, 0x7FFF, 0x8000, 0x8001, 0xFFFF], np.uint32)
    halves = np.append(np.arange(0x7C00, dtype=np.uint16).view(np.float16).astype(np.float32), np.float32(65536))
    ties = ((halves[:-1] + halves[1:]) / 2).view(np.uint32)
    near_ties = np.concatenate([ties - 1, ties, ties + 1])
    every_upper = (np.arange(1 << 16, dtype=np.uint32)[:, None] << 16 | lower).ravel()
    return np.concatenate([every_upper, near_ties, near_ties | 0x80000000])


def fp64_patterns() -> np.ndarray:
    """Values of fp32, the ties between them, the neighbours of those ties, and values far outside its range."""
    with np.errstate(invalid="ignore"):
        exact = fp32_patterns()[::23].view(np.float32).astype(np.float64).view(np.uint64)
    subnormal_ties = (np.r_[0:99, 2**23 - 99 : 2**23 + 1] + 0.5) * 2.0**-149
    ties = np.concatenate([exact + (1 << 28), subnormal_ties.view(np.uint64), (-subnormal_ties).view(np.uint64)])
    return np.concatenate([exact, ties - 1, ties, ties + 1, np.arange(1 << 12, dtype=np.uint64) << 52])


def integer_patterns() -> np.ndarray:
    """Sums of two powers of two, which are the ties of every float format, and their neighbours."""
    powers = np.uint64(1) << np.arange(64, dtype=np.uint64)
    sums = (powers[:, None] + powers).ravel()
    near = np.concatenate([sums - 1, sums, sums + 1])
    return np.concatenate([near, -near])


@cache
def hard_values(dtype: str) -> torch.Tensor:
    if dtype == "bool":
        return torch.tensor([False, True] * 50)
    size = itemsize(dtype)
    wide = {"float32": fp32_patterns, "float64": fp64_patterns}.get(dtype, integer_patterns)
    patterns = np.arange(256**size) if size <= 2 else wide()
    return torch.from_numpy(patterns.astype(f"u{size}").view(np.uint8)).view(getattr(torch, dtype))


def cast(values: torch.Tensor, dtypes: tuple[str, str]) -> torch.Tensor:
    result = torch.empty(len(values), dtype=getattr(torch, dtypes[1]))
    copies = make_copy(dtypes, values.shape, [values.itemsize], [result.itemsize])
    kernels.run(copies, values.data_ptr(), result.data_ptr())
    return result


def bits(values: torch.Tensor) -> np.ndarray:
    return values.view(torch.uint8).numpy().view(f"u{values.itemsize}")


def assert_cast_as_torch_does(dtypes: tuple[str, str], result: torch.Tensor) -> None:
    values = hard_values(dtypes[0])
    expected = values.to(result.dtype)
    differ = np.flatnonzero(bits(result) != bits(expected))
    wrong = differ[~(result[differ].double().isnan() & expected[differ].double().isnan()).numpy()][:5]
    assert not len(wrong), f"{dtypes}: {values[wrong]} became {result[wrong]}, not {expected[wrong]}"


@pytest.mark.parametrize("dtypes", CASTS, ids="-".join)
def test_every_cast_equals_torch(dtypes: tuple[str, str]) -> None:
    assert_cast_as_torch_does(dtypes, cast(hard_values(dtypes[0]), dtypes))


@pytest.mark.usefixtures("instruction_set")
@pytest.mark.parametrize("dtypes", VECTOR_CASTS, ids="-".join)
def test_vector_casts_equal_torch_and_agree_even_on_nans(dtypes: tuple[str, str]) -> None:
    result = cast(hard_values(dtypes[0]), dtypes)
    assert_cast_as_torch_does(dtypes, result)
    kernels.use_instruction_set("portable")
    assert np.array_equal(bits(result), bits(cast(hard_values(dtypes[0]), dtypes)))


@pytest.mark.usefixtures("instruction_set")
@pytest.mark.parametrize(
    "dtypes", [*VECTOR_CASTS, ("float64", "float32"), ("float32", "float64"), ("bfloat16", "float64")], ids="-".join
)
def test_subnormals_survive_when_the_process_flushes_them(dtypes: tuple[str, str]) -> None:
    values = hard_values(dtypes[0])
    if not torch.set_flush_denormal(True):
        pytest.skip("this CPU cannot flush subnormals")
    try:
        result = cast(values, dtypes)
    finally:
        torch.set_flush_denormal(False)
    assert_cast_as_torch_does(dtypes, result)


# Boxes


@dataclass
class Side:
    """A box inside guard bytes. Its strides are in bytes, and it starts `offset` bytes after a cache line does."""

    dtype: str
    shape: Sequence[int]
    strides: Sequence[int]
    offset: int = 0

    def __post_init__(self) -> None:
        span = int(np.dot(np.subtract(self.shape, 1).clip(0), self.strides)) + itemsize(self.dtype)
        self.memory = np.full(span + 384, GUARD, np.uint8)
        start = 128 + -self.memory.ctypes.data % 64 + self.offset
        self.box = np.ndarray(self.shape, f"V{itemsize(self.dtype)}", self.memory, start, self.strides)
        self.address = self.memory.ctypes.data + start

    def assert_only_writes(self, elements: np.ndarray, first: int, action: Callable[[], None]) -> None:
        self.memory[:] = GUARD
        self.box.flat[first : first + len(elements)] = elements
        expected = self.memory.copy()
        self.memory[:] = GUARD
        action()
        assert np.array_equal(self.memory, expected), self


def dense(dtype: str, length: int, offset: int = 0) -> Side:
    return Side(dtype, [length], [itemsize(dtype)], offset)


def fill(src: Side, dst: Side) -> tuple[Copies, np.ndarray]:
    """Fill the source. Return the copy, and the elements that torch would store."""
    # No byte is over 0x7b, so no float is a NaN, whose bits torch does not fix.
    src.memory[:] = np.random.default_rng(0).integers(2 if src.dtype == "bool" else 0x7C, size=len(src.memory))
    elements = src.box.flatten()
    if src.dtype != dst.dtype and len(elements):
        values = torch.from_numpy(elements.view(np.uint8)).view(getattr(torch, src.dtype))
        elements = bits(values.to(getattr(torch, dst.dtype))).view(dst.box.dtype)
    copies = make_copy((src.dtype, dst.dtype), src.shape, src.strides, dst.strides, src=src.address, dst=dst.address)
    return copies, elements


def assert_runs(src: Side, dst: Side) -> None:
    copies, elements = fill(src, dst)
    dst.assert_only_writes(elements, 0, lambda: kernels.run(copies))


def random_side(rng: random.Random, dtype: str, shape: list[int], *, broadcast: bool) -> Side:
    order = list(range(len(shape)))
    if rng.random() < 0.4:
        rng.shuffle(order)
    strides, stride = [0] * len(shape), itemsize(dtype) * rng.choice([1, 1, 1, 1, 2])
    for dim in reversed(order):
        strides[dim] = 0 if broadcast and rng.random() < 0.1 else stride
        stride = stride * shape[dim] + rng.choice([0, 0, 0, 1, 3 * itemsize(dtype), 64])
    return Side(dtype, shape, strides, rng.choice([0, rng.randrange(64), itemsize(dtype) * rng.randrange(4)]))


def assert_random_box_moves(rng: random.Random) -> None:
    dtypes = rng.choice(rng.choice([CASTS, VECTOR_CASTS, ONE_COPY_PER_SIZE]))
    shape: list[int] = []
    for _ in range(rng.choice([1, 2, 2, 2, 3, 3, 4, MAX_DIMS])):
        shape.insert(0, rng.randint(1, min(rng.choice([3, 40, 300, 9000]), 30_000 // math.prod(shape))))
    src, dst = random_side(rng, dtypes[0], shape, broadcast=True), random_side(rng, dtypes[1], shape, broadcast=False)
    copies, elements = fill(src, dst)
    dst.assert_only_writes(elements, 0, lambda: kernels.run(copies))

    first, stop = sorted(rng.randint(0, len(elements)) for _ in range(2))
    copy, part, count = copies[0], elements[first:stop], stop - first
    packed = dense(dst.dtype, count, rng.randrange(64))
    dst.assert_only_writes(part, first, lambda: kernels.run_range(copy, first, count, streaming=rng.random() < 0.5))
    packed.assert_only_writes(part, 0, lambda: kernels.pack(copy, packed.address, first, count))
    dst.assert_only_writes(part, first, lambda: kernels.unpack(copy, packed.address, first, count))


@pytest.mark.usefixtures("instruction_set")
@pytest.mark.parametrize("seed", range(4))
def test_random_boxes_and_ranges_change_exactly_their_own_bytes(seed: int) -> None:
    rng = random.Random(seed)
    for _ in range(75):
        assert_random_box_moves(rng)


@pytest.mark.usefixtures("instruction_set")
@pytest.mark.parametrize("dtypes", [("uint8", "uint8"), *VECTOR_CASTS], ids="-".join)
def test_awkward_lengths_and_alignments(dtypes: tuple[str, str]) -> None:
    lengths = [0, 1, 2, 3, 7, 8, 15, 16, 17, 31, 32, 33, 63, 64, 65, 129, 256, 1023, 4096, 4097, 16383, 16384, 32771]
    for length, offset in itertools.product(lengths, [0, 1, 4, 32, 60, 63]):
        assert_runs(dense(dtypes[0], length, offset * 7 % 64), dense(dtypes[1], length, offset))


@pytest.mark.usefixtures("instruction_set")
@pytest.mark.parametrize("dtypes", [*ONE_COPY_PER_SIZE, *VECTOR_CASTS, ("int8", "float64")], ids="-".join)
def test_a_transposed_box_of_several_tiles(dtypes: tuple[str, str]) -> None:
    shape, (src_size, dst_size) = (139, 301), map(itemsize, dtypes)
    src = Side(dtypes[0], shape, (src_size, shape[0] * src_size))
    assert_runs(src, Side(dtypes[1], shape, (shape[1] * dst_size, dst_size)))


@pytest.mark.usefixtures("instruction_set")
@pytest.mark.parametrize("dtypes", [("uint8", "uint8"), *VECTOR_CASTS], ids="-".join)
def test_many_rows_at_every_period_of_alignment(dtypes: tuple[str, str]) -> None:
    src_size, dst_size = map(itemsize, dtypes)
    for rows, pitch in itertools.product([7, 8, 17, 531], [192, 193, 194, 196, 200, 208, 224]):
        src = Side(dtypes[0], (rows, 150), (151 * src_size, src_size))
        assert_runs(src, Side(dtypes[1], (rows, 150), (pitch * dst_size, dst_size), offset=4))


@pytest.mark.parametrize("dtype", DTYPES)
def test_every_dtype_is_copied(dtype: str) -> None:
    assert_runs(Side(dtype, [77], [2 * itemsize(dtype)]), dense(dtype, 77))


def test_copies_in_any_array_run_from_their_bases() -> None:
    src, dst = np.arange(8, dtype=np.uint8), np.zeros(8, np.uint8)
    copies = contiguous(np.array([1, 0, 5]), np.array([6, 3, 0]), np.array([2, 2, 3]))
    kernels.run(copies[:0])
    kernels.run(copies[::2], src.ctypes.data, dst.ctypes.data)
    assert dst.tolist() == [5, 6, 7, 0, 0, 0, 1, 2]


@pytest.mark.usefixtures("instruction_set")
def test_offsets_and_element_numbers_beyond_32_bits() -> None:
    far = (1 << 32) + 4096
    flags = mmap.MAP_PRIVATE | getattr(mmap, "MAP_NORESERVE", 0x4000)
    src, dst = (np.frombuffer(mmap.mmap(-1, far + 4096, flags), np.uint8) for _ in range(2))
    addresses = {"src": src.ctypes.data, "dst": dst.ctypes.data}
    src[far : far + 1000] = payload = np.arange(1000) % 251 + 1

    long = make_copy(("uint8", "uint8"), [far + 1000], [1], [1], **addresses)[0]
    kernels.run_range(long, far, 200)
    packed = np.zeros(300, np.uint8)
    kernels.pack(long, packed.ctypes.data, far + 200, 300)
    kernels.unpack(long, packed.ctypes.data, far + 200, 300)
    assert np.array_equal(dst[far - 1 : far + 501], [0, *payload[:500], 0])

    kernels.run(make_copy(("uint8", "uint8"), [2, 700], [far, 1], [far, 1], **addresses))
    assert np.array_equal(dst[far : far + 701], [*payload[:700], 0])
    kernels.run(make_copy(("uint8", "uint8"), [1000, 2], [1, far], [1, far], **addresses))
    assert np.array_equal(dst[far : far + 1001], [*payload, 0])
    assert not dst[:8192].any()


# Refusals

BYTES = ("uint8", "uint8")
MALFORMED = {
    "no dimensions": make_copy(BYTES, [1], [1], [1], ndim=0),
    "too many dimensions": make_copy(BYTES, [1], [1], [1], ndim=MAX_DIMS + 1),
    "negative dtype": make_copy(BYTES, [1], [1], [1], src_dtype=-1),
    "unknown dtype": make_copy(BYTES, [1], [1], [1], src_dtype=len(DTYPES), dst_dtype=len(DTYPES)),
    "negative shape": make_copy(BYTES, [-1, -1], [1, 1], [1, 1]),
    "negative shape of an empty box": make_copy(BYTES, [0, -1], [1, 1], [1, 1]),
    "negative source stride": make_copy(BYTES, [2], [-1], [1]),
    "negative destination stride": make_copy(BYTES, [2], [1], [-1]),
    "too many elements": make_copy(BYTES, [1 << 32, 1 << 32], [0, 0], [0, 0]),
    "too many bytes": make_copy(("uint8", "int64"), [1 << 61], [0], [0]),
    "overflowing stride": make_copy(BYTES, [5], [1 << 62], [1]),
    "overflowing sum of strides": make_copy(BYTES, [2, 2], [2, 1], [1 << 62, 1 << 62]),
}


@pytest.mark.parametrize("fault", MALFORMED)
def test_a_malformed_copy_is_refused_before_any_copy_runs(fault: str) -> None:
    src, dst = np.ones(1, np.uint8), np.zeros(1, np.uint8)
    copies = np.concatenate([make_copy(BYTES, [1], [1], [1]), MALFORMED[fault]])
    with pytest.raises(ValueError, match="copy 1 "):
        kernels.run(copies, src.ctypes.data, dst.ctypes.data)
    assert dst[0] == 0


def test_casts_outside_castable_are_refused() -> None:
    for src, dst in np.argwhere(~CASTABLE):
        with pytest.raises(ValueError, match="cast"):
            kernels.run(make_copy((DTYPES[src], DTYPES[dst]), [0], [1], [1]))


@pytest.mark.parametrize(("first", "count"), [(-1, 1), (0, -1), (0, 7), (6, 1), (7, 0), (1 << 62, 1 << 62)])
def test_a_range_outside_the_box_is_refused(first: int, count: int) -> None:
    with pytest.raises(ValueError, match="box of 6"):
        kernels.run_range(make_copy(BYTES, [2, 3], [3, 1], [3, 1])[0], first, count)


def test_an_array_of_anything_else_is_refused() -> None:
    with pytest.raises(TypeError, match="COPY"):
        kernels.run(np.zeros(COPY.itemsize, np.uint8))


def test_spans_end_with_the_last_element() -> None:
    dtypes = ("float32", "bfloat16")
    assert kernels.spans(make_copy(dtypes, [3, 5], [0, 4], [1 << 33, 2])[0]) == (20, (1 << 34) + 10)
    assert kernels.spans(make_copy(dtypes, [3, 0], [100, 4], [100, 2])[0]) == (0, 0)


def test_an_unknown_instruction_set_is_refused_with_the_known_ones() -> None:
    with pytest.raises(ValueError, match=r"'mmx'.*'portable'"):
        kernels.use_instruction_set("mmx")

"""The block-FP8 kernels against torch, under every instruction set."""

import os
from functools import cache

import numpy as np
import pytest
import torch

from tests.blocks import SENTINEL, around_ties, box_of, one_nan, quantised, random_case
from weightsync._native.blocks import BOX
from weightsync.errors import TransportError
from weightsync.fp8.quantiser import Quantiser

NO_BOXES = np.zeros(0, BOX)
# 8388608 tries them all, which takes a minute or two.
MANTISSAS = int(os.environ.get("WEIGHTSYNC_TEST_MANTISSAS", 2**13))

cached_case = cache(random_case)


def check(x, block, pow2=False, amax=None, source=None):
    values, scale = quantised(x, block, pow2, amax)
    start = -(-scale.nbytes // 64) * 64
    quantiser = Quantiser(None, scale.numel(), start + x.numel())
    job = quantiser.prepare(NO_BOXES, box_of(x, block, dst=start, pow2=pow2, **source or {}))
    job.quantise(job.measure() if amax is None else amax.numpy().ravel().view(np.uint32))
    memory = quantiser.tensor.numpy()
    assert np.array_equal(memory[: scale.nbytes], scale.numpy().ravel().view(np.uint8))
    assert np.array_equal(memory[start:], values.view(torch.uint8).numpy().ravel())


def test_random_boxes_equal_torch(instruction_set):
    for seed in range(60):
        case = cached_case(seed)
        quantiser = Quantiser(None, len(case.maxima), len(case.memory))
        quantiser.tensor.numpy()[:] = SENTINEL
        job = quantiser.prepare(case.edges, case.boxes)
        maxima = job.measure()
        assert np.array_equal(one_nan(maxima), one_nan(case.maxima)), seed
        job.quantise(maxima)
        assert np.array_equal(quantiser.tensor.numpy(), case.memory), seed


@pytest.mark.parametrize("pow2", [False, True])
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_every_16_bit_pattern(instruction_set, dtype, pow2):
    patterns = torch.arange(2**15, dtype=torch.int16)
    x = torch.cat([patterns, patterns | -(2**15)]).view(dtype)
    for rows in (x.view(-1, 64), x.view(64, -1).T.contiguous(), x.nan_to_num(0, 0, 0).view(16, -1)):
        check(rows, (1, rows.shape[1]), pow2)


def test_every_pair_of_bfloat16_mantissas(instruction_set):
    """Such quotients often lie exactly on a tie, or as near as the rounding of the scale leaves them."""
    below = torch.arange(107 << 7, 128 << 7, dtype=torch.int16)
    check(torch.minimum(below, below[-128:, None]).view(torch.bfloat16), (1, len(below)))


def test_the_division_is_exact_around_every_tie(instruction_set):
    """Elsewhere an error in the last bit cannot show, and the exponents make no difference."""
    mantissas = np.random.default_rng(0).choice(2**23, MANTISSAS, replace=False)
    for some in np.array_split(np.append(mantissas, [0, 1, 2**23 - 2, 2**23 - 1]), -(-MANTISSAS // 2**12)):
        check(around_ties(some), (1, 128))


@pytest.mark.parametrize("pow2", [False, True])
def test_scales_at_their_limits(instruction_set, pow2):
    limits = torch.tensor([1e-4, 448, 448 / 1024, 1e-44, torch.finfo(torch.float32).max]).view(torch.int32)
    amax = (limits[:, None] + torch.arange(-2, 3, dtype=torch.int32)).view(torch.float32).reshape(-1, 1)
    amax = amax.masked_fill(amax.isnan(), torch.nan)
    check(amax.nan_to_num(1) * torch.linspace(-1, 1, 70), (1, 70), pow2, amax)


def test_a_process_that_flushes_subnormals_gets_the_same_bits(instruction_set):
    x = torch.exp2(torch.linspace(-149, -10, 128)).repeat(2, 1) * torch.tensor([[1], [-1]])
    x[:, -1] = 1e-4
    torch.set_flush_denormal(True)
    try:
        quantiser = Quantiser(None, 1, 64 + 256)
        quantiser.prepare(NO_BOXES, box_of(x, dst=64)).quantise(np.zeros(1, np.uint32))
    finally:
        torch.set_flush_denormal(False)
    assert np.array_equal(quantiser.tensor.numpy()[64:], quantised(x)[0].view(torch.uint8).numpy().ravel())


def test_a_source_needs_no_alignment(instruction_set):
    x = torch.randn(5, 200, generator=torch.Generator().manual_seed(0))
    shifted = np.concatenate([np.zeros(1, np.uint8), x.numpy().ravel().view(np.uint8)])
    check(x, (4, 128), source={"src": shifted.ctypes.data + 1})


@pytest.mark.parametrize(
    ("field", "value", "fault"),
    [
        ("src_dtype", 9, "is not of float16"),
        ("shape", (-1, 4), "has a shape outside"),
        ("block", (0, 2), "has a block outside"),
        ("skip", (0, 2), "starts outside its first block"),
        ("skip", (1, 0), "touches blocks outside the 4"),
        ("src_strides", (-16, 4), "negative or overflowing stride"),
        ("src_strides", (2**62, 4), "negative or overflowing stride"),
        ("scale", 1, "touches blocks outside the 4"),
        ("scale", -1, "touches blocks outside the 4"),
        ("scale_stride", 2**63 - 1, "touches blocks outside the 4"),
        ("scale_stride", 1, "rows of blocks that overlap"),
        ("dst", 15, "values outside bytes 16 to 32"),
        ("dst", 17, "values outside bytes 16 to 32"),
    ],
)
def test_a_bad_box_is_refused(field, value, fault):
    box = box_of(torch.ones(4, 4), (2, 2), dst=16)
    box[field] = value
    with pytest.raises(ValueError, match=fault):
        Quantiser(None, 4, 32).prepare(NO_BOXES, box)


def test_other_bad_input_is_refused():
    with pytest.raises(ValueError, match="expected 4 maxima"):
        Quantiser(None, 4, 32).prepare(NO_BOXES, NO_BOXES).quantise(np.zeros(3, np.uint32))
    with pytest.raises(TypeError, match="dtype BOX"):
        Quantiser(None, 4, 32).prepare(np.zeros(1), NO_BOXES)
    with pytest.raises(ValueError, match="cannot hold the scales"):
        Quantiser(None, 4, 15)
    with pytest.raises(TransportError, match="for the FP8 copy"):
        Quantiser(None, 4, 2**50)


def test_empty_boxes_do_nothing():
    box = box_of(torch.ones(0, 4))
    job = Quantiser(None, 0, 0).prepare(box, box)
    job.quantise(maxima := job.measure())
    assert maxima.shape == (0,)

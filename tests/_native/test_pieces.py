"""The digests of an archive's pieces against XXH3's own library, under every instruction set."""

import numpy as np
import pytest
import torch
from xxhash import xxh3_64_intdigest

from weightsync._native.copies import COPY, DTYPES, contiguous
from weightsync.archive.heads import digests

pytestmark = pytest.mark.usefixtures("instruction_set")


def expected(data, starts, lengths):
    return [xxh3_64_intdigest(data[start : start + n].tobytes()) for start, n in zip(starts, lengths, strict=True)]


def test_every_length_at_any_alignment():
    random = np.random.default_rng(0)
    lengths = random.permutation(np.r_[0:2200, 4095:4098, 65535:65538])
    starts = np.cumsum(lengths + random.integers(0, 3, len(lengths))) - lengths
    data = random.integers(0, 256, starts[-1] + lengths[-1], np.uint8)
    assert digests(data.data, starts, lengths).tolist() == expected(data, starts, lengths)
    assert digests(b"", starts[:0], lengths[:0]).tolist() == []


@pytest.mark.parametrize("order", [1, -1])
def test_copies_in_any_order_change_only_their_own_bytes(order):
    lengths = np.array([65536, 7, 4097, 65536, 241, 30_000])
    starts = np.cumsum(lengths) - lengths
    data = np.random.default_rng(0).integers(0, 256, lengths.sum(), np.uint8)
    lows, highs = np.array([(3, 70_000), (70_001, 70_002), (90_000, len(data))])[::order].T
    target, wanted = np.full((2, len(data)), 0xA5, np.uint8)
    for low, high in zip(lows, highs, strict=True):
        wanted[low:high] = data[low:high]
    copies = contiguous(data.ctypes.data + lows, target.ctypes.data + lows, highs - lows)
    assert digests(data.data, starts, lengths, copies).tolist() == expected(data, starts, lengths)
    assert np.array_equal(target, wanted)


@pytest.mark.parametrize("shift", [0, 1, 32])
@pytest.mark.parametrize(("low", "high"), [(0, 1024), (0, 200_000), (1024, 65536), (3072, 132_097), (64, 199_999)])
def test_plain_bytes_at_the_edges_of_blocks_and_lines(shift, low, high):
    lengths = np.array([65536, 65536, 1024, 2048, 64, 65536, 256])
    starts = np.cumsum(lengths) - lengths
    data = np.random.default_rng(0).integers(0, 256, lengths.sum(), np.uint8)
    target, wanted = np.full((2, len(data) + 256), 0xA5, np.uint8)
    origin = 64 + -target.ctypes.data % 64 + shift
    wanted[origin + low : origin + high] = data[low:high]
    copies = contiguous(*np.array([[data.ctypes.data + low], [target.ctypes.data + origin + low], [high - low]]))
    assert digests(data.data, starts, lengths, copies).tolist() == expected(data, starts, lengths)
    assert np.array_equal(target, wanted)


@pytest.mark.parametrize("order", [(0, 1, 2), (0, 2, 1), (2, 0, 1)])
@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
def test_a_strided_cast(order, dtype):
    whole = torch.randn(3, 41, 1003)
    source = whole[1:, 2:-3, 5:-7].permute(order)
    target = torch.zeros(source.shape, dtype=getattr(torch, dtype))
    copies = np.zeros(1, COPY)
    copies["ndim"], copies["shape"][0, :3] = 3, source.shape
    for side, tensor, name in (("src", source, "float32"), ("dst", target, dtype)):
        copies[side], copies[f"{side}_dtype"] = tensor.data_ptr(), DTYPES.index(name)
        copies[f"{side}_strides"][0, :3] = np.array(tensor.stride()) * tensor.itemsize
    data = whole.view(-1).view(torch.uint8).numpy()
    starts = np.arange(0, len(data), 65536)
    lengths = np.minimum(len(data) - starts, 65536)
    assert digests(data.data, starts, lengths, copies).tolist() == expected(data, starts, lengths)
    assert torch.equal(target, source.to(target.dtype))

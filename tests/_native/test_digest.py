"""The digest: blind to strides and instruction sets, and to nothing else."""

import itertools

import numpy as np
import pytest
import torch

from tests.channels import in_background
from weightsync._native import kernels
from weightsync._native.copies import COPY, DTYPES, contiguous

CHUNK_BYTES = 256 << 10


def reading(tensor, dtype=None):
    copies = np.zeros(1, COPY)
    copies["src"], copies["ndim"] = tensor.data_ptr(), tensor.ndim
    for field, each in (("src_dtype", tensor.dtype), ("dst_dtype", dtype or tensor.dtype)):
        copies[field] = DTYPES.index(str(each).removeprefix("torch."))
    copies["shape"][0, : tensor.ndim] = tensor.shape
    copies["src_strides"][0, : tensor.ndim] = np.array(tensor.stride()) * tensor.itemsize
    return copies


def digest(tensor, dtype=None):
    return int(kernels.Digester().run(reading(tensor, dtype))[0])


def digests_of_rows(rows):
    pointers = rows.ctypes.data + np.arange(len(rows)) * rows.strides[0]
    return kernels.Digester().run(contiguous(pointers, pointers, np.full(len(rows), rows.strides[0])))


def noise(nbytes):
    return np.random.default_rng(nbytes).integers(256, size=nbytes, dtype=np.uint8)


@pytest.mark.parametrize("nbytes", [0, 1, 63, 64, 65, 4097, CHUNK_BYTES, 2 * CHUNK_BYTES + 3])
def test_all_instruction_sets_agree(nbytes):
    data, found = torch.from_numpy(noise(nbytes)), set()
    for name in reversed(kernels.instruction_sets()):  # The best comes last, and stays.
        kernels.use_instruction_set(name)
        found.add(digest(data))
    assert len(found) == 1


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16, torch.float64])
def test_a_strided_cast_source_digests_as_its_result(dtype):
    whole = torch.randn(3, 301, 407)
    for view in (whole, whole[:, 1:, 5:-3], whole.permute(2, 0, 1), whole[::2, :, ::3], whole[:1].expand(2, -1, -1)):
        assert digest(view, dtype) == digest(view.to(dtype).contiguous().view(-1))


@pytest.mark.parametrize("data", [noise(131), np.zeros(131, np.uint8)], ids=["noise", "zeros"])
def test_every_bit_counts(data):
    flips = np.packbits(np.eye(8 * len(data), dtype=np.uint8), axis=1)
    assert len(set(digests_of_rows(np.vstack([data, data ^ flips])))) == 8 * len(data) + 1


def test_every_swap_of_two_elements_counts():
    elements = np.arange(100, dtype=np.uint16)
    rows = [elements]
    for pair in itertools.combinations(range(100), 2):
        rows.append(elements.copy())
        rows[-1][list(pair)] = pair[::-1]
    assert len(set(digests_of_rows(np.array(rows)))) == len(rows)


@pytest.mark.parametrize("block_bytes", [64, 4096, CHUNK_BYTES])
def test_the_order_of_blocks_counts(block_bytes):
    rows = np.array([np.concatenate(order) for order in itertools.permutations(noise(3 * block_bytes).reshape(3, -1))])
    assert len(set(digests_of_rows(rows))) == 6


def test_the_length_of_zeros_counts():
    assert len({digest(torch.zeros(length, dtype=torch.uint8)) for length in range(130)}) == 130


def test_a_stop_ends_a_digest_that_would_take_hours():
    endless, digester = torch.zeros(1 << 16).expand(1 << 30, -1), kernels.Digester()
    running = in_background(digester.run, reading(endless))
    with pytest.raises(TimeoutError):
        running.result(0.05)
    digester.stop()
    with pytest.raises(InterruptedError):
        running.result(60)


def test_a_malformed_copy_is_refused():
    with pytest.raises(ValueError, match="bad ndim"):
        kernels.Digester().run(np.zeros(1, COPY))

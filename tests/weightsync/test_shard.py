import dataclasses

import numpy as np
import pytest
import torch
from torch import nn
from torch.testing._internal.two_tensor import TwoTensor

from weightsync import PlanError, Shard


def test_a_shard_is_the_whole_tensor_by_default():
    shard = Shard("w", torch.zeros(2, 3))
    assert (shard.shape, shard.offset) == ((2, 3), (0, 0))
    assert repr(shard) == "Shard('w', [0:2, 0:3] of [2, 3], torch.float32, cpu)"


def test_shape_and_offset_become_tuples_of_ints():
    shard = Shard("w", torch.zeros(2, 3), torch.Size([4, 3]), np.array([2, 0]))
    assert (shard.shape, shard.offset) == ((4, 3), (2, 0))
    assert type(shard.shape) is tuple
    assert {type(value) for value in shard.shape + shard.offset} == {int}


def test_the_tensor_is_a_detached_live_view():
    parameter = nn.Parameter(torch.zeros(2, 3))
    shard = Shard("w", parameter.T)
    shard.tensor[2, 1] = 7
    assert parameter[1, 2] == 7
    assert not shard.tensor.requires_grad


def test_a_shard_is_frozen_and_replace_checks_again():
    shard = Shard("w", torch.zeros(2), [4], [2])
    with pytest.raises(dataclasses.FrozenInstanceError):
        shard.name = "v"
    renamed = dataclasses.replace(shard, name="v")
    assert (renamed.name, renamed.shape, renamed.offset) == ("v", (4,), (2,))
    assert renamed.tensor.data_ptr() == shard.tensor.data_ptr()
    with pytest.raises(PlanError, match="outside"):
        dataclasses.replace(shard, offset=[3])


@pytest.mark.parametrize(
    ("tensor", "shape", "offset"),
    [
        (torch.tensor(1.0), (), ()),
        (torch.zeros(0, 4), (3, 4), (3, 0)),
        (torch.empty(2**31, 8, device="meta"), (2**32, 8), (2**31, 0)),
        (torch.zeros(5, dtype=torch.float8_e4m3fn), (5,), (0,)),
    ],
    ids=["scalar", "empty", "meta", "fp8"],
)
def test_odd_tensors_are_accepted(tensor, shape, offset):
    shard = Shard("w", tensor, shape, offset)
    assert (shard.tensor.shape, shard.shape, shard.offset) == (tensor.shape, shape, offset)


@pytest.mark.parametrize(
    ("shape", "offset", "message"),
    [
        ((4, 3), (3, 0), r"size \[2, 3\] at offset \[3, 0\] ends at \[5, 3\], outside the shape \[4, 3\]"),
        (None, (1, 0), "outside the shape"),
        ((6,), None, r"shape \[6\] has 1 dimensions.* has 2"),
        (None, (0, 0, 0), "offset .* has 3 dimensions"),
        ((4, 3), (-1, 0), "negative"),
        ((4.0, 3), None, "integers"),
        (4, None, "integers"),
    ],
)
def test_a_bad_box_is_refused_with_its_numbers(shape, offset, message):
    with pytest.raises(PlanError, match=f"^w: .*{message}"):
        Shard("w", torch.zeros(2, 3), shape, offset)


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: np.zeros(3), "not a torch.Tensor"),
        (lambda: torch.zeros([1] * 9), "9 dimensions"),
        (lambda: torch.eye(2).to_sparse(), "not dense"),
        (lambda: torch.nested.nested_tensor([torch.zeros(1), torch.zeros(2)]), "not dense"),
        (lambda: torch.quantize_per_tensor(torch.zeros(2), 1.0, 0, torch.qint8), "qint8"),
        (lambda: torch.empty(2, dtype=torch.bits8), "bits8"),
        (lambda: TwoTensor(torch.zeros(2), torch.zeros(2)), "TwoTensor does not hold its values"),
        (lambda: torch.zeros(2, dtype=torch.complex64).conj(), "resolve_conj"),
        (lambda: torch.zeros(2, dtype=torch.complex64).conj().imag, "resolve_neg"),
        (lambda: nn.LazyLinear(2).weight, "forward pass"),
    ],
)
def test_memory_that_is_not_plain_values_is_refused(make, message):
    with pytest.raises(PlanError, match=f"^w: .*{message}"):
        Shard("w", make())


@pytest.mark.parametrize("name", ["", None, 3])
def test_a_name_must_be_a_string(name):
    with pytest.raises(PlanError, match="name"):
        Shard(name, torch.zeros(1))

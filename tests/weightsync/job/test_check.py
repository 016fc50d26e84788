import copy

import torch
from torch import nn

from weightsync.job.check import differences, digests


def compare(trained, served):
    actual = digests(served)
    return differences(digests(trained, like=actual), actual)


def test_a_cast_copy_is_equal_until_one_bit_flips():
    trained = nn.Sequential(nn.Linear(5, 3), nn.BatchNorm1d(3))
    served = copy.deepcopy(trained).bfloat16()
    assert compare(trained, served) == []

    served[0].weight.detach().view(torch.int16)[2, 4] ^= 1
    assert compare(trained, served) == ["0.weight"]


def test_a_tensor_that_one_side_lacks_is_a_difference():
    with_bias = nn.Linear(2, 2)
    without = copy.deepcopy(with_bias)
    without.bias = None
    assert compare(with_bias, without) == compare(without, with_bias) == ["bias"]

import random
from itertools import pairwise, product

import pytest
import torch

from tests.weightsync.weights.reference import assert_holds
from weightsync import Shard
from weightsync.weights.boxes import Box, Held, whole
from weightsync.weights.tracing import trace


def random_move(shape, rng):
    dim, other = rng.randrange(-len(shape), len(shape)), rng.randrange(-len(shape), len(shape))
    index, rank = rng.randrange(-shape[dim], shape[dim]), len(shape)
    factors = [rng.choice([size for size in range(1, 7) if shape.numel() % size == 0]), -1, *[1] * rng.randrange(2)]
    rng.shuffle(factors)
    order = rng.sample(range(rank), rank)
    return rng.choice(
        [
            lambda x: x.reshape(factors),
            lambda x: x.reshape(factors).flatten(0, 1),
            lambda x: x.transpose(dim, other).contiguous(),
            lambda x: x.permute(order).clone(),
            lambda x: x.unsqueeze(dim).squeeze(other),
            lambda x: x.select(dim, index).unsqueeze(0),
            lambda x: x[(*[slice(None)] * (dim % rank), slice(index, None))],
            lambda x: x[(*[slice(None)] * (dim % rank), [index, 0])],
            lambda x: torch.cat(x.chunk(3, dim)[::-1], dim),
            lambda x: torch.cat(x.split([1, shape[dim] - 1], dim)[::-1], dim),
            lambda x: torch.stack(x.unbind(dim), other),
        ]
    )


def random_boxes(tensor, rng):
    cuts = [sorted({0, size, rng.randrange(size)}) for size in tensor.shape]
    return [
        Box(tensor[tuple(slice(*span) for span in spans)], tuple(start for start, _ in spans))
        for spans in product(*map(pairwise, cuts))
    ]


def test_boxes_follow_any_rearrangement_as_views():
    for seed in range(300):
        rng = random.Random(seed)
        source = expected = torch.arange(144.0).view(4, 6, 6)
        traced = trace(Held((4, 6, 6), random_boxes(source, rng)), source.dtype, frozenset("w"))
        for _ in range(4):
            move = random_move(expected.shape, rng)
            expected, traced = move(expected), move(traced)
        shape, boxes = traced.held
        assert_holds([Shard(f"seed {seed}", view, shape, offset) for view, offset in boxes], {f"seed {seed}": expected})
        assert {view.untyped_storage().data_ptr() for view, _ in boxes} == {source.data_ptr()}


@pytest.mark.parametrize(
    "compute",
    [
        lambda x: (x + 1).T,
        lambda x: x.to(torch.bfloat16),
        lambda x: x.view(torch.int32),
        lambda x: x[::2],
        lambda x: torch.cat([x, torch.ones(1, 4)]),
        lambda x: torch.cat([x, -x]),
    ],
)
def test_what_cannot_be_followed_loses_its_boxes_but_not_its_sources(compute):
    tensor = torch.zeros(4, 4)
    result = compute(trace(whole(tensor), tensor.dtype, frozenset("w")))
    assert (result.held, result.sources, result.shape) == (None, {"w"}, compute(tensor).shape)


def test_padding_is_held_by_nobody():
    tensor = torch.ones(2, 4)
    traced = trace(whole(tensor), tensor.dtype, frozenset("w"))
    shape, [box] = torch.cat([traced.new_zeros(3, 4), traced]).held
    assert (shape, box.offset, box.view.shape) == ((5, 4), (3, 0), (2, 4))

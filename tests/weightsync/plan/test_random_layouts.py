"""Random layouts against a reference that looks at one element at a time."""

import random
from collections import defaultdict
from itertools import pairwise, product

import pytest
import torch

from tests.weightsync.plan.harness import SENTINEL, distinct, faults, sync
from weightsync.plan import balance
from weightsync.shard import Shard

FLOATS = [torch.float32, torch.float64, torch.float16, torch.bfloat16]


def random_box(rng, shape):
    return tuple(slice(*sorted(rng.sample(range(extent + 1), 2))) for extent in shape)


def random_tiling(rng, box, depth=2):
    """Cuts a box along one dim, and each part along another. Some parts are empty."""
    if not box or not depth or rng.random() < 0.2:
        return [box]
    dim = rng.randrange(len(box))
    start, stop = box[dim].start, box[dim].stop
    edges = [start, *sorted(rng.randint(start, stop) for _ in range(rng.randint(1, 2))), stop]
    parts = [(*box[:dim], slice(*pair), *box[dim + 1 :]) for pair in pairwise(edges)]
    return [tile for part in parts for tile in random_tiling(rng, part, depth - 1)]


class Rank:
    """Gives out views of fused, transposed and padded memory, which starts as all sentinels."""

    def __init__(self, rng):
        self.rng, self.shards, self.memories, self.flat = rng, [], [], {}

    def allocate(self, size, dtype):
        self.memories.append(torch.full(size, SENTINEL, dtype=dtype))
        return self.memories[-1]

    def add(self, name, shape, box, dtype):
        size = [edge.stop - edge.start for edge in box]
        order = list(range(len(size)))
        if self.rng.random() < 0.3:
            self.rng.shuffle(order)
        stored = torch.Size(size[dim] for dim in order)
        if self.rng.random() < 0.6:
            if dtype not in self.flat:
                self.flat[dtype] = self.allocate([4096], dtype)
            view, self.flat[dtype] = self.flat[dtype][: stored.numel()].view(stored), self.flat[dtype][stored.numel() :]
        else:
            steps = [self.rng.choice([1, 1, 2]) for _ in stored]
            padded = self.allocate([1 + n * step for n, step in zip(stored, steps, strict=True)], dtype)
            view = padded[tuple(slice(1, None, step) for step in steps)]
        view = view.permute([order.index(dim) for dim in range(len(size))])
        self.shards.append(Shard(name, view, shape, [edge.start for edge in box]))
        return view


def random_world(rng):
    trainers, rollouts = ([Rank(rng) for _ in range(rng.randint(1, most))] for most in (4, 3))
    for number in range(rng.randint(1, 3)):
        name, shape = f"t{number}", [rng.randint(1, 5) for _ in range(rng.randint(0, 3))]
        values, everything = distinct(*shape, start=125 * number), tuple(slice(0, extent) for extent in shape)
        dtype = rng.choice([torch.float32, torch.float16, torch.int32])
        tiles = [box for box in random_tiling(rng, everything) if rng.random() > 0.03]
        held = [(rank, box) for box in tiles for rank in rng.sample(trainers, rng.randint(1, len(trainers)))]
        if rng.random() < 0.4:  # A box that overlaps the tiles, now and then on a rank that has some of them.
            trainers.append(Rank(rng))
            held.append((rng.choice(trainers) if rng.random() < 0.2 else trainers[-1], random_box(rng, shape)))
        for rank, box in held:
            rank.add(name, shape, box, torch.float64 if rng.random() < 0.01 else dtype).copy_(values[box])
        for rank in rollouts:
            boxes = random_tiling(rng, everything) if rng.random() < 0.5 else [random_box(rng, shape)]
            target = torch.int64 if rng.random() < (0.5 if dtype == torch.int32 else 0.02) else rng.choice(FLOATS)
            for box in rng.sample(boxes, rng.randint(0, len(boxes))):
                rank.add(name, shape, box, target)
    return trainers, rollouts


def elements(shard):
    """Each element's place in the whole tensor, and in the shard."""
    for local in product(*map(range, shard.tensor.shape)):
        yield (shard.name, *(i + start for i, start in zip(local, shard.offset, strict=True))), local


def reference(trainers, rollouts):
    """The value of every element held, and the names that are at fault."""
    claims, values, faulty = defaultdict(list), {}, set()
    for rank, shards in enumerate(trainers):
        for shard in shards:
            array = shard.tensor.numpy()
            for element, local in elements(shard):
                claims[element].append((rank, shard.tensor.dtype))
                values[element] = array[local].item()
    wanted = [shard for shards in rollouts for shard in shards]
    for element, holders in claims.items():
        ranks, dtypes = map(set, zip(*holders, strict=True))
        if len(ranks) < len(holders) or len(dtypes) > 1:
            faulty.add(element[0])
    for shard in wanted:
        for element, _ in elements(shard):
            if element not in values or not torch.can_cast(claims[element][0][1], shard.tensor.dtype):
                faulty.add(shard.name)
    return values, faulty & {shard.name for shard in wanted}


@pytest.mark.parametrize("seed", range(200))
def test_random_layouts_are_exact_or_refused_as_the_reference_has_it(seed, monkeypatch):
    rng = random.Random(seed)
    monkeypatch.setattr(balance, "GRAIN_BYTES", rng.choice([8, 32, 4096]))  # So that small tensors are cut too.
    trainer_ranks, rollout_ranks = random_world(rng)
    trainers, rollouts = [rank.shards for rank in trainer_ranks], [rank.shards for rank in rollout_ranks]
    values, faulty = reference(trainers, rollouts)
    if faulty:
        found = faults(trainers, rollouts)
        assert {fault.split(":")[0] for fault in found} == faulty
        assert len(set(found)) == len(found)
        return

    sync(trainers, rollouts, packed=rng.random() < 0.5)
    for rank in rollout_ranks:
        for shard in rank.shards:
            expected = torch.tensor([values[element] for element, _ in elements(shard)], dtype=torch.float64)
            assert torch.equal(shard.tensor.flatten(), expected.to(shard.tensor.dtype))
            shard.tensor.fill_(SENTINEL)
        assert all((memory == SENTINEL).all() for memory in rank.memories)

"""Small archives, and ranks that read them."""

import torch

from tests.stored import bits
from weightsync import Shard, shards
from weightsync.archive.objects import Objects
from weightsync.archive.reader import Reader
from weightsync.archive.writer import write_version
from weightsync.engine import Segments
from weightsync.layout import Layout
from weightsync.shard import with_scales

SHAPES = {"a": (512, 512), "b": (256, 1024), "norm": (512,)}
NBYTES = 2 * sum(torch.Size(shape).numel() for shape in SHAPES.values())


def weights(seed=0, shapes=SHAPES):
    generator = torch.Generator().manual_seed(seed)
    return {name: torch.randn(shape, generator=generator).bfloat16() for name, shape in shapes.items()}


def nudged(tensors, seed):
    after = {name: tensor.clone() for name, tensor in tensors.items()}
    for tensor in after.values():
        tensor.view(torch.int16).view(-1)[seed % 61 :: 61] += 1
    return after


def store(url, count=1, *, seed=0, first=1, shapes=SHAPES, epoch=1):
    """A full version and then deltas. Gives each one's weights."""
    history, base, tensors = {}, None, weights(seed, shapes)
    for version in range(first, first + count):
        history[version], ranks = tensors, [shards(tensors)]
        base = write_version(Objects(url), version, ranks, epoch=epoch, step=10 * version, base=base), ranks
        tensors = nudged(tensors, version)
    return history


def rows(rank=0, ranks=1, shapes=SHAPES):
    """Blank shards with a part of each tensor's first dim."""
    return [
        Shard(name, torch.zeros(n // ranks, *rest).bfloat16(), (n, *rest), (n // ranks * rank, *(0 for _ in rest)))
        for name, (n, *rest) in shapes.items()
    ]


class Rank:
    def __init__(self, url, own=None, **options):
        self.shards = with_scales(rows() if own is None else own)
        layout = Layout.mirrored(self.shards)
        self.memory = Segments(*layout.table(), owner=layout)
        self.reader = Reader(url, layout.manifest, **options)

    def load(self, version, stop=None, **options):
        for shard in self.shards:
            shard.tensor.zero_()
        return self.reader.load(self.reader.record(version), self.memory, stop, **options)

    def has(self, version):
        return self.reader.is_cached(self.reader.record(version))

    def assert_holds(self, tensors):
        for shard in self.shards:
            box = tuple(slice(start, start + n) for start, n in zip(shard.offset, shard.tensor.shape, strict=True))
            assert torch.equal(bits(shard.tensor), bits(tensors[shard.name][box].to(shard.tensor.dtype))), shard.name

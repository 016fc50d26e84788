from itertools import product

import torch

from tests.weightsync.plan.harness import manifests, meta
from weightsync.plan.footprints import Footprints
from weightsync.shard import Shard


def test_interleaved_columns_are_suspects_if_they_share_even_one_byte():
    flat = meta(20, dtype=torch.uint8)
    for start, width in product(range(4), range(1, 4)):
        views = flat.as_strided((3, 2), (4, 1)), flat.as_strided((3, width), (4, 1), start)
        if (start, width) != (0, 2):  # That would be a tie.
            [manifest] = manifests([[Shard(name, view) for name, view in zip("ab", views, strict=True)]])
            assert Footprints.of(manifest).suspects().any() == (start < 2 or start + width > 4), (start, width)

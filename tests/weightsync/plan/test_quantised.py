import torch

from tests.weightsync.plan.harness import manifests, meta
from weightsync import BlockFP8
from weightsync.plan import Planner
from weightsync.shard import Shard, with_scales


def test_tied_shards_share_their_quantised_values_only_if_their_blocks_are_the_same():
    """Rows 0:4 of one tensor and rows 4:8 of another lie in blocks that have different maxima."""
    half = meta(4, 8)
    boxes = {"a": 0, "twin": 0, "other": 4}
    own, rest = manifests(
        [
            [Shard(name, half, (8, 8), (row, 0)) for name, row in boxes.items()],
            [Shard(name, meta(4, 8), (8, 8), (4 - row, 0)) for name, row in boxes.items()],
        ]
    )
    wanted = [Shard(name, meta(8, 8, dtype=torch.float8_e4m3fn), quant=BlockFP8(meta(1, 1), (8, 8))) for name in boxes]
    held = Planner([own, rest]).plan(manifests([with_scales(wanted)])).brief(0).held(own)
    assert held.ties.tolist() == [0, 0, 2, 3, 3, 5]

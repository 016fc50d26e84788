"""The shards that a rollout rank wants, and the checks that it can make of them alone."""

import math
from collections import Counter
from collections.abc import Sequence
from fnmatch import fnmatchcase

from weightsync.errors import PlanError
from weightsync.layout import check_writable
from weightsync.shard import Shard, with_scales
from weightsync.weights import Weights
from weightsync.weights.scales import check_cuts, owners


def wanted_shards(shards: Sequence[Shard], frozen: Sequence[str], weights: Weights) -> list[Shard]:
    """Those that are not frozen, with their FP8 scales. Raises `PlanError` unless a version can be written there."""
    owner = owners(shards)  # Scales are frozen with their weight, and never without it.
    wanted = [each for each in shards if not any(fnmatchcase(owner.get(each.name, each.name), glob) for glob in frozen)]
    check_cuts(wanted, weights)
    wanted = with_scales(wanted)
    if unplaced := [shard.name for shard in wanted if shard.tensor.is_meta]:
        raise PlanError([f"{name}: it is on the meta device, so it has no memory; use to_empty()" for name in unplaced])
    check_writable(wanted)
    return wanted


def held_in_part(shards: Sequence[Shard]) -> str | None:
    """The name of the first tensor that these shards do not cover."""
    held = Counter[str]()
    for shard in shards:
        held[shard.name] += shard.tensor.numel()
    return next((shard.name for shard in shards if held[shard.name] < math.prod(shard.shape)), None)

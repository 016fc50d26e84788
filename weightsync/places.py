"""Where shards lie: on the host, or on which GPU."""

from collections.abc import Iterable

from weightsync.engine import gpus
from weightsync.errors import PlanError
from weightsync.shard import Shard

Place = gpus.Device | None
"""None is the host."""


def place_of(shard: Shard) -> Place:
    place = gpus.holding(shard.tensor)
    if not place and not shard.tensor.is_cpu:
        raise PlanError(f"{shard.name}: it is on {shard.tensor.device}; keep weights on the CPU or on a CUDA GPU")
    return place


def by_place(shards: Iterable[Shard]) -> dict[Place, list[Shard]]:
    """Empty shards lie nowhere."""
    places: dict[Place, list[Shard]] = {}
    for shard in shards:
        if shard.tensor.numel():
            places.setdefault(place_of(shard), []).append(shard)
    return places


def main_place(shards: Iterable[Shard]) -> Place:
    """The one that holds the most bytes."""
    places = by_place(shards)
    return max(places, key=lambda place: sum(shard.tensor.nbytes for shard in places[place]), default=None)


def main_gpu(shards: Iterable[Shard]) -> Place:
    """The GPU that holds the most bytes, by which the engine chooses its NICs."""
    return main_place(shard for shard in shards if place_of(shard))

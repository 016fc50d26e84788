"""Which boxes a DTensor's local tensor holds, from its placements alone."""

from collections.abc import Sequence
from itertools import accumulate, product
from math import prod
from typing import TYPE_CHECKING, Any, NamedTuple, TypeGuard

from torch import Tensor

from weightsync.errors import PlanError
from weightsync.weights.boxes import Box, Held
from weightsync.weights.libraries import is_instance

if TYPE_CHECKING:
    from torch.distributed.tensor import DTensor

# Indices along one dimension of the whole tensor, in the order in which a rank stores them.
Runs = list[range]


class _Cut(NamedTuple):
    """One mesh dimension's placement: of each of `groups` chunks, this rank keeps chunk `rank` of `ranks`."""

    rank: int
    ranks: int
    groups: int


def is_dtensor(value: object) -> TypeGuard["DTensor"]:
    return is_instance(value, "torch.distributed.tensor", "DTensor")


def local_tensor(tensor: Tensor) -> Tensor:
    """The tensor that holds this rank's memory. Unlike `to_local()`, it is the same object at every call."""
    local: Tensor = getattr(tensor, "_local_tensor", tensor)
    return local


def place(name: str, tensor: "DTensor", local: Tensor) -> Held:
    """The boxes of `local`, which is `tensor`'s local tensor. A rank outside the mesh has none."""
    shape, coordinate = tuple(tensor.shape), tensor.device_mesh.get_coordinate()
    if coordinate is None:
        return Held(shape, [])
    cuts = _cuts(name, tensor, coordinate)
    runs = [_keep([range(size)], dim_cuts) for size, dim_cuts in zip(shape, cuts, strict=True)]
    size = tuple(map(_length, runs))
    if not prod(size) and not local.numel():
        return Held(shape, [Box(local.view(size), (0,) * len(shape))])
    if size != local.shape:
        raise PlanError(
            f"{name}: placements {tensor.placements} of {list(shape)} give this rank {list(size)}, but its local "
            f"tensor is {list(local.shape)}; split it as torch.chunk does, or give Shards with their offsets"
        )
    return Held(shape, _boxes(local, runs))


def _cuts(name: str, tensor: "DTensor", coordinate: Sequence[int]) -> list[list[_Cut]]:
    """The cuts along each of the tensor's dimensions."""
    mesh = tensor.device_mesh
    placements: Sequence[Any] = tensor.placements
    cuts: list[list[_Cut]] = [[] for _ in tensor.shape]
    for mesh_dim, (placement, rank) in enumerate(zip(placements, coordinate, strict=True)):
        if placement.is_replicate():
            continue
        if type(placement).__name__ not in ("Shard", "_StridedShard"):
            raise PlanError(
                f"{name}: placement {placement!r} does not leave this rank a box of final values; "
                "redistribute the DTensor to Shard or Replicate placements first"
            )
        # torch deals chunks by group rank in collectives and by coordinate elsewhere, and does not record which.
        if rank != (group_rank := mesh.get_local_rank(mesh_dim)):
            raise PlanError(
                f"{name}: this rank is number {rank} along mesh dimension {mesh_dim} but number {group_rank} in that "
                "dimension's process group, so its chunk could be either; list the mesh's ranks in ascending order"
            )
        cuts[placement.dim].append(_Cut(rank, mesh.size(mesh_dim), getattr(placement, "split_factor", 1)))
    return cuts


def _keep(runs: Runs, cuts: list[_Cut]) -> Runs:
    """What is left of `runs` after `cuts`, which are in the mesh's order."""
    if not cuts:
        return runs
    cut, *later = cuts
    if later and cut.groups == prod(other.ranks for other in later):
        # This is how FSDP2 says that it cut what tensor parallelism had left, although its mesh dimension is first.
        return _chunk(_keep(runs, later), cut.rank, cut.ranks)
    groups = (_chunk(runs, group, cut.groups) for group in range(cut.groups))
    return _keep([run for group in groups for run in _chunk(group, cut.rank, cut.ranks)], later)


def _chunk(runs: Runs, index: int, count: int) -> Runs:
    """As `torch.chunk` cuts: all chunks have the size rounded up, except the last ones, which may be empty."""
    size = -(-_length(runs) // count)
    start, kept = index * size, []
    for run in runs:
        if part := run[max(start, 0) : max(start + size, 0)]:
            kept.append(part)
        start -= len(run)
    return kept


def _length(runs: Runs) -> int:
    return sum(map(len, runs))


def _boxes(local: Tensor, runs: list[Runs]) -> list[Box]:
    """One box for each choice of a run along every dimension."""
    choices = [zip(along, accumulate(map(len, along), initial=0), strict=False) for along in runs]
    return [
        Box(local[tuple(slice(at, at + len(run)) for run, at in choice)], tuple(run.start for run, _ in choice))
        for choice in product(*choices)
    ]

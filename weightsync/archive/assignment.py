"""Which trainer rank stores what: each element once, though several ranks or several names hold it."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from weightsync._native.copies import DTYPES, ITEMSIZES
from weightsync.archive.heads import STORED_DTYPES
from weightsync.errors import PlanError
from weightsync.fp8 import Format
from weightsync.manifest import Ints, Manifest
from weightsync.plan import Sources
from weightsync.plan.arrays import changes
from weightsync.plan.boxes import Boxes

# What `push` holds in memory, and the most that the patches of one file can take.
FILE_BYTES = 1 << 30
_IS_STORED = np.array([name in STORED_DTYPES for name in DTYPES])
_REMEDY = "or leave it out with the Sender's `rename=`"


class Cut(NamedTuple):
    """A box within the shards in those `rows` of a rank's manifest, which are tied."""

    rows: tuple[int, ...]
    offset: tuple[int, ...]
    size: tuple[int, ...]


def assign(sources: Sources) -> list[list[Cut]]:
    """Each rank's *share*: what it stores. A team divides the cells that it holds by bytes."""
    _check(sources)
    leaders = _leaders(sources)
    is_leader = leaders[sources.tensors] == sources.tensors
    claims = sources.partition.split(sources.boxes(np.flatnonzero(sources.usable & is_leader)))
    cells = claims[np.unique(claims.cells, return_index=True)[1]]
    shards = sources.holder(cells.cells, _members(sources, cells))

    # A tensor with no elements is in no cell, and a checkpoint has it all the same.
    empty = sources.first_shards[(sources.shapes == 0).any(axis=1)]
    offsets = np.concatenate([cells.offsets, np.zeros((len(empty), sources.width), np.int64)])
    sizes = np.concatenate([cells.sizes, sources.shapes[sources.tensors[empty]]])
    shards = np.r_[shards, empty]

    shares: list[list[Cut]] = [[] for _ in sources.manifests]
    has_aliases = np.bincount(leaders, minlength=len(leaders)) > 1
    for shard, offset, size in zip(shards.tolist(), offsets.tolist(), sizes.tolist(), strict=True):
        rank, manifest, row = sources.locate(shard)
        rows, ndim, tensor = [row], manifest.ndims[row], sources.tensors[shard]
        if has_aliases[tensor]:
            tied = np.flatnonzero(manifest.ties == manifest.ties[row])
            rows = tied[leaders[sources.tensors[shard - row + tied]] == tensor].tolist()
        shares[rank] += _within_a_file(Cut(tuple(rows), tuple(offset[:ndim]), tuple(size[:ndim])), manifest)
    return shares


def _check(sources: Sources) -> None:
    problems: dict[str, Ints] = {
        "its shards disagree on its shape; make them agree": sources.dissenters,
        "its shards disagree on its dtype; make them agree": sources.dtype_clashes[:, 0],
        "a rank holds the same elements in two places; list them once": sources.memory_clashes[:, 0],
        "safetensors lacks its dtype; view it as another": np.flatnonzero(~_IS_STORED[sources.views.dtypes]),
    }
    if faults := [
        f"{sources.names[tensor]}: it cannot be archived, since {problem}, {_REMEDY}"
        for problem, shards in problems.items()
        for tensor in np.unique(sources.tensors[shards])
    ]:
        raise PlanError(faults)


def _leaders(sources: Sources) -> Ints:
    """For each tensor, the first that is the same memory on every rank. Usually that is itself."""
    families, leaders = sources.families, np.arange(len(sources.names))
    views: dict[int, set[object]] = {}
    for shard in np.flatnonzero((np.bincount(families)[families] > 1)[sources.tensors] & sources.usable).tolist():
        rank, manifest, row = sources.locate(shard)
        place = (table[row].tobytes() for table in (manifest.ties, manifest.shapes, manifest.offsets, manifest.formats))
        views.setdefault(int(sources.tensors[shard]), set()).add((rank, manifest.ndims[row], *place))
    seen: dict[frozenset[object], int] = {}
    for tensor, held in sorted(views.items()):
        leaders[tensor] = seen.setdefault(frozenset(held), tensor)
    return leaders


def _members(sources: Sources, cells: Boxes) -> Ints:
    """A team's cells lie end to end, and each member takes those whose middle is in its part of that line."""
    teams = sources.teams[cells.cells]
    order = np.argsort(teams, kind="stable")
    nbytes = (cells.elements * ITEMSIZES[sources.views.dtypes[cells.shards]])[order]
    starts, firsts = np.cumsum(nbytes) - nbytes, changes(teams[order])
    team = np.cumsum(firsts) - 1
    middles = starts - starts[firsts][team] + nbytes / 2
    members = np.zeros(len(cells), np.int64)
    members[order] = middles / np.bincount(team, nbytes)[team] * sources.team_sizes[cells.cells[order]]
    return members


def _within_a_file(cut: Cut, manifest: Manifest, dim: int = 0) -> Iterator[Cut]:
    """Cuts along the first dims, between FP8 blocks."""
    row = cut.rows[0]
    nbytes = math.prod(cut.size) * int(ITEMSIZES[manifest.dtypes[row]])
    if nbytes <= FILE_BYTES or dim == len(cut.size):
        yield cut
        return
    code, extent = int(manifest.formats[row]), cut.size[dim]
    unit = ((1,) * (len(cut.size) - 2) + Format.decode(code)[:2])[dim] if code else 1
    step = max(FILE_BYTES // (nbytes // extent) // unit, 1) * unit
    for start in range(0, extent, step):
        offset, size = list(cut.offset), list(cut.size)
        offset[dim], size[dim] = offset[dim] + start, min(step, extent - start)
        yield from _within_a_file(Cut(cut.rows, tuple(offset), tuple(size)), manifest, dim + 1)

"""What routes, the copies from a trainer rank to a rollout rank, add up to."""

from collections.abc import Sequence
from dataclasses import dataclass, fields

import numpy as np

from weightsync._native.copies import ITEMSIZES, Copies
from weightsync.manifest import Ints, Manifest, Mask
from weightsync.plan.arrays import changes, row_products
from weightsync.plan.parts import Pieces
from weightsync.plan.proof import proven_pieces
from weightsync.plan.sources import Sources


@dataclass(frozen=True, eq=False)
class Traffic:
    """What one sync sends to one replica, indexed `[trainer rank, rollout rank]`. Bytes are counted after the cast."""

    nbytes: Ints
    writes: Ints
    values: Ints
    read_bytes: Ints
    """Of the same values, before the cast."""


def traffic(sources: Sources, replica: Sequence[Manifest]) -> Traffic:
    """The bytes and writes of every route to a replica. Raises `PlanError` with every fault."""
    totals = {}
    for wanted, held, boxes in proven_pieces(sources, replica):
        pieces = Pieces.of(sources, 0, wanted, held, boxes)
        moves = pieces.moves(sources.views, pieces.writers)
        nbytes, starts_write = _measure(moves.copies())
        values = row_products(moves.sizes)
        columns = nbytes, starts_write | changes(moves.ranks), values, values * ITEMSIZES[moves.kinds[:, 0]]
        totals[wanted] = np.zeros((len(columns), sources.world_size), np.int64)
        for total, column in zip(totals[wanted], columns, strict=True):
            np.add.at(total, moves.ranks, column.astype(np.int64))
    table = np.zeros((len(fields(Traffic)), sources.world_size, len(replica)), np.int64)
    for rank, wanted in enumerate(replica):
        table[:, :, rank] = totals[wanted]
    table.flags.writeable = False
    return Traffic(*table)


def _measure(copies: Copies) -> tuple[Ints, Mask]:
    """The bytes that each copy stores, and whether it starts a write. Contiguous destinations that adjoin take one."""
    ndims = copies["ndim"].copy()
    nbytes, contiguous = ITEMSIZES[copies["dst_dtype"]], np.ones(len(copies), np.bool_)
    for dim in reversed(range(ndims.max(initial=0))):
        extents = np.where(dim < ndims, copies["shape"][:, dim], 1)
        contiguous &= (extents == 1) | (copies["dst_strides"][:, dim] == nbytes)
        nbytes *= extents
    starts_write = np.ones(len(copies), np.bool_)
    starts_write[1:] = ~(contiguous[:-1] & contiguous[1:] & (np.diff(copies["dst"]) == nbytes[:-1]))
    return nbytes, starts_write

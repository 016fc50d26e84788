"""Readings: copies that visit the same pieces, in the same order, on a trainer rank and on a rollout rank.

Both go by falling stride of the destination, and in its dtype. They are never merged, so that each has one name.
"""

from dataclasses import replace

import numpy as np

from weightsync._native.copies import Copies
from weightsync.manifest import Ints, Manifest
from weightsync.plan.arrays import widen
from weightsync.plan.boxes import Boxes
from weightsync.plan.demand import Demand
from weightsync.plan.moves import Moves
from weightsync.plan.sources import Sources
from weightsync.plan.views import Views


def read_held(sources: Sources, rank: int, wanted: Manifest) -> tuple[Boxes, Copies]:
    """Every piece of `wanted` that trainer `rank` holds, whoever writes it, and its reading in that rank's buffer."""
    pieces = sources.pieces_held(rank, Demand.of(sources, wanted).boxes)
    src = sources.views.narrow(sources.holder_on(rank, pieces.cells), pieces)
    dst = Views.of(wanted, sources.width).narrow(pieces.shards, pieces)
    offsets, sizes = widen(pieces.offsets, wanted.width, 0), widen(pieces.sizes, wanted.width, 1)
    return replace(pieces, offsets=offsets, sizes=sizes), reading(src, dst, pieces.sizes)


def read_landed(wanted: Manifest, pieces: Boxes) -> Copies:
    """The reading of such pieces in the rollout rank's buffer."""
    views = Views.of(wanted, wanted.width).narrow(pieces.shards, pieces)
    return reading(views, views, pieces.sizes)


def reading(src: Views, dst: Views, sizes: Ints) -> Copies:
    """A reading stores nothing, so its `dst` is 0."""
    zeros = np.zeros(len(sizes), np.int64)
    return Moves.between(zeros, src, replace(dst, addresses=zeros), sizes).copies()

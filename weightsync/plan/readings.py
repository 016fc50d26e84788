"""Readings: copies that visit the same pieces, in the same order, on a trainer rank and on a rollout rank.

Both go by falling stride of the destination, and in its dtype. They are never merged, so that each has one name.
"""

from dataclasses import replace

import numpy as np

from weightsync._native.copies import Copies
from weightsync.manifest import Ints, Manifest
from weightsync.plan.boxes import Boxes
from weightsync.plan.moves import Moves
from weightsync.plan.views import Views


def read_landed(wanted: Manifest, pieces: Boxes) -> Copies:
    """The reading of pieces in the rollout rank's buffer."""
    views = Views.of(wanted, wanted.width).narrow(pieces.shards, pieces)
    return reading(views, views, pieces.sizes)


def reading(src: Views, dst: Views, sizes: Ints) -> Copies:
    """A reading stores nothing, so its `dst` is 0."""
    zeros = np.zeros(len(sizes), np.int64)
    return Moves.between(zeros, src, replace(dst, addresses=zeros), sizes).copies()

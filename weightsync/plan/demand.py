"""What one rollout rank asks of the trainers."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from weightsync.manifest import Ints, Manifest, Mask
from weightsync.plan.arrays import changes, widen
from weightsync.plan.boxes import Boxes
from weightsync.plan.sources import Sources


@dataclass(frozen=True)
class Demand:
    """A rollout rank's manifest, matched by name against the sources. The arrays have an entry for each shard."""

    tensors: Ints  # The trainers' tensor of that name, or -1.
    matched: Mask  # Whether there is one, with the same full shape.
    chosen: Ints  # The shard through which this one's memory is written: itself, one tied to it, or -1 for none.
    boxes: Boxes  # The boxes of those shards, in the manifest's order.

    @classmethod
    def of(cls, sources: Sources, wanted: Manifest) -> Self:
        tensors = sources.find(wanted.names)
        matched = tensors >= 0
        matched[matched] = sources.has_shape(tensors[matched], wanted.ndims[matched], wanted.shapes[matched])

        # Of the names that share a memory, take the first of those that the trainers hold most of.
        rows = np.flatnonzero(matched & wanted.occupied)
        rows = rows[np.lexsort([-sources.elements_held[tensors[rows]], wanted.ties[rows]])]
        rows = np.sort(rows[changes(wanted.ties[rows])])
        chosen = np.full(len(wanted), -1)
        chosen[wanted.ties[rows]] = rows

        offsets, sizes = widen(wanted.offsets, sources.width, 0), widen(wanted.sizes, sources.width, 1)
        return cls(tensors, matched, chosen[wanted.ties], Boxes(rows, tensors[rows], offsets[rows], sizes[rows]))

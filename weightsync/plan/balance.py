"""Choosing one writer for each piece, among the ranks that hold it."""

import numpy as np

from weightsync._native.copies import ITEMSIZES
from weightsync.manifest import Ints, Manifest
from weightsync.plan.arrays import changes, ranges
from weightsync.plan.boxes import Boxes, slice_flat
from weightsync.plan.sources import Sources

# Pieces are not cut more finely than a page, so that a norm on 256 ranks does not become 256 writes.
GRAIN_BYTES = 4096
# A cut may move by this fraction of a share to fall between rows, which keeps both parts single boxes.
SLACK = 1 / 64


def assign(sources: Sources, wanted: Manifest, pieces: Boxes) -> tuple[Ints, Boxes]:
    """The trainer shard that writes each piece, and the pieces, of which some have been cut.

    The result does not depend on addresses or strides, so it holds when the weights move.
    """
    replicated = sources.team_sizes[pieces.cells] > 1
    sole, shared = pieces[~replicated], pieces[replicated]
    shared = shared[np.argsort(sources.teams[shared.cells], kind="stable")]
    members, shared = _share(sources, shared, ITEMSIZES[wanted.dtypes[shared.shards]])
    writers = np.concatenate([sources.holder(sole.cells, 0), sources.holder(shared.cells, members)])
    return writers, Boxes.join(sole, shared)


def _share(sources: Sources, pieces: Boxes, itemsizes: Ints) -> tuple[Ints, Boxes]:
    """Lays each team's pieces end to end, and gives each member an equal stretch of the bytes."""
    elements = pieces.elements
    nbytes = elements * itemsizes
    is_first = changes(sources.teams[pieces.cells])
    firsts, team = np.flatnonzero(is_first), np.cumsum(is_first) - 1
    positions = np.cumsum(nbytes) - nbytes
    positions -= positions[firsts][team]
    share_bytes = -(-np.add.reduceat(nbytes, firsts)[team] // sources.team_sizes[pieces.cells])
    units = _units(pieces.sizes, itemsizes, share_bytes)
    rows, members = ranges(positions // share_bytes, -(-(positions + nbytes) // share_bytes))

    def first_element(members: Ints) -> Ints:
        exact = (members * share_bytes[rows] - positions[rows]) // itemsizes[rows]
        rounded = (exact + units[rows] // 2) // units[rows] * units[rows]
        return np.where(exact >= elements[rows], elements[rows], rounded.clip(0, elements[rows]))

    parts, boxes = slice_flat(pieces[rows], first_element(members), first_element(members + 1))
    return members[parts], boxes


def _units(sizes: Ints, itemsizes: Ints, share_bytes: Ints) -> Ints:
    """For each piece, the number of elements that its cuts are multiples of: all of them if it is small, else rows."""
    grain = GRAIN_BYTES // itemsizes
    tolerance = np.maximum((share_bytes * SLACK).astype(np.int64) // itemsizes, grain)
    blocks = np.cumprod(sizes[:, ::-1], axis=1)
    block = np.where(blocks <= tolerance[:, None], blocks, 1).max(axis=1)
    return np.asarray(np.minimum(block * np.maximum(grain // block, 1), blocks[:, -1]))

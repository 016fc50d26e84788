"""Turns pieces into the table that `kernel.scan` runs. Pure numpy.

A table is 64-bit words: a row for each copy, and then a block's number and its row's for each program. A row has

    src | baseline | its first block | words | is staged | ndim | extent, two strides (for each dimension)

The kernel reads only rows of whole, aligned vectors. Any other copy is first packed into a stage by the engine's
kernel, and its `src` is an offset there.

For `codes.encode`, the scan lists a block's changes as words, and from the next even byte on their places as u16. It
also leaves a tally of 64-bit words:

    changes | their address | the block's words | the bytes of a word
"""

from typing import NamedTuple

import numpy as np

from weightsync._native import copies as records
from weightsync._native.copies import ITEMSIZES
from weightsync._native.deltas import BLOCK_BYTES
from weightsync.deltas.pieces import Pieces
from weightsync.engine.device import table as moves
from weightsync.manifest import Ints

VOUCH, FILL, COMPARE = range(3)
TALLY_BYTES = 32
ENCODE_SETTINGS, PATCH_SETTINGS = {"num_warps": 4}, {"num_warps": 8}


class Launch(NamedTuple):
    """The programs for one pair of dtypes."""

    dtypes: tuple[int, int]
    programs_at: int
    starts: list[int]
    """Each piece's first program, and their end."""


class Table(NamedTuple):
    words: Ints
    width: int
    launches: list[Launch]
    staging: records.Copies
    staging_pieces: Ints
    blocks: Ints
    """Like the next three, a running total before each piece, and after the last."""
    stage_bytes: Ints
    list_bytes: Ints
    coded_bytes: Ints
    """Both if every word changes, and as far as it can."""


def settings(dtypes: tuple[int, int]) -> dict[str, int]:
    """A block stays in registers, so narrow elements take more threads."""
    constants = {name: moves.constants(dtypes)[name] for name in ("SRC", "DST", "SRC_SIZE", "DST_SIZE", "LANES")}
    return constants | {"num_warps": 16 if constants["DST_SIZE"] <= 2 else 8, "enable_fp_fusion": False}


def build(pieces: Pieces, baselines: Ints) -> Table:
    packing, nbytes = pieces.packing(baselines), records.nbytes(pieces.copies)
    dtypes, axes = moves._plain(packing)
    axes = moves._merged(axes)
    is_staged = moves._kinds(np.column_stack([packing["src"], baselines]), axes, ITEMSIZES[dtypes]) != moves.VECTORS
    stage_offsets = _totals(np.diff(pieces.offsets) * is_staged)
    widths = ITEMSIZES[dtypes[:, 1]]
    words, blocks = nbytes // widths, -(-nbytes // BLOCK_BYTES)

    dtypes[is_staged] = moves._kernel_dtypes(dtypes[is_staged][:, [1, 1]])
    axes[is_staged] = 1, 0, 0
    axes[is_staged, 0] = np.column_stack([words, widths, widths])[is_staged]
    lanes = moves.ALIGNMENT // ITEMSIZES[dtypes].min(axis=1)
    axes[:, 0, 0] //= lanes
    axes[:, 0, 1:] *= lanes[:, None]
    ndims = np.maximum(((axes[:, :, 0] > 1) * np.arange(1, axes.shape[1] + 1)).max(axis=1), 1)
    used, firsts = axes[:, : ndims.max(initial=1)], _totals(blocks)
    head = [np.where(is_staged, stage_offsets[:-1], packing["src"]), baselines, firsts[:-1], words, is_staged, ndims]
    rows = np.column_stack([*head, used.reshape(len(used), 3 * used.shape[1])])

    parts, launches, owners = [rows.ravel()], [], np.repeat(np.arange(len(rows)), blocks)
    for src, dst in np.unique(dtypes, axis=0).tolist():
        numbers = np.flatnonzero((dtypes == (src, dst)).all(axis=1)[owners])
        launches.append(Launch((src, dst), sum(map(len, parts)), numbers.searchsorted(firsts[pieces.edges]).tolist()))
        parts.append(np.column_stack([numbers, owners[numbers]]).ravel())
    # A word's sign and gap take at most 3 bits, and its magnitude twice its own. The rest is for heads and padding.
    most_bytes = words * (widths + 2) + 8 * blocks, words * (16 * widths + 3) // 8 + 24 * blocks
    totals = firsts, stage_offsets, *map(_totals, most_bytes)
    staging = pieces.packing(stage_offsets[:-1])[is_staged], pieces.numbers()[is_staged]
    return Table(np.concatenate(parts), rows.shape[1], launches, *staging, *(each[pieces.edges] for each in totals))


def _totals(values: Ints) -> Ints:
    return np.concatenate([[0], np.cumsum(values)])

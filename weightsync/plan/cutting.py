"""Cutting a route into the pieces in which it is patched and relayed."""

import numpy as np

from weightsync._native import copies as records
from weightsync._native.copies import Copies
from weightsync.engine.device import chunks

# Each hop of a chain delays a version by one piece, and each piece costs some Python.
PIECES_PER_ROUTE = 64
MIN_PIECE_BYTES, MAX_PIECE_BYTES = 256 << 10, 8 << 20
# So that a piece's copies fit in one message to a relay even if they do not deflate.
MAX_COPIES = 512


def piece_bytes(route_bytes: int) -> int:
    return min(max(route_bytes // PIECES_PER_ROUTE >> 12 << 12, MIN_PIECE_BYTES), MAX_PIECE_BYTES)


def cut(copies: Copies, limit_bytes: int) -> list[Copies]:
    """The same elements in the same order."""
    parts = chunks.cut(copies[records.nbytes(copies) > 0], limit_bytes)
    within = np.arange(len(parts.numbers)) - parts.numbers.searchsorted(parts.numbers)
    return np.split(parts.copies, np.flatnonzero(within % MAX_COPIES == 0))[1:]

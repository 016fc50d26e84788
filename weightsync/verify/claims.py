"""Claims: a trainer rank's word on what a box of a rollout rank's weights must hold, for `Sender(verify=True)`.

Each trainer rank sends each rollout rank all its claims on a version, in one or more messages, little-endian:

    header   "CLAIM", format u8, width u16, trainer rank u16, part u16, parts u16, granted region's key u64, version u64
    claims   each the shard's row in the rollout's manifest, offsets[width], sizes[width] and the digest, all i64

A trainer rank that holds nothing of it sends one part without claims.
"""

import struct
from dataclasses import dataclass
from typing import Self

import numpy as np
from numpy.typing import NDArray

from weightsync.engine import MAX_MESSAGE_BYTES
from weightsync.errors import WeightSyncError
from weightsync.manifest import Ints, Manifest
from weightsync.plan.boxes import Boxes

PREFIX = b"CLAIM"
_FORMAT = 1
_HEADER = struct.Struct("<5sBHHHHQQ")


def table(pieces: Boxes, digests: NDArray[np.uint64]) -> Ints:
    """A row for each claim."""
    return np.column_stack([pieces.shards, pieces.offsets, pieces.sizes, digests.view(np.int64)])


def boxes(places: Ints) -> Boxes:
    """What claims are about, from their rows without the digests."""
    offsets, sizes = np.hsplit(places[:, 1:], 2)
    return Boxes(places[:, 0], places[:, 0], offsets, sizes)


def encode(claims: Ints, *, key: int, version: int, rank: int) -> list[bytes]:
    columns = claims.shape[1]
    room = (MAX_MESSAGE_BYTES - _HEADER.size) // (8 * columns)
    starts = range(0, max(len(claims), 1), room)
    return [
        _HEADER.pack(PREFIX, _FORMAT, columns // 2 - 1, rank, part, len(starts), key, version)
        + claims[start : start + room].astype("<i8").tobytes()
        for part, start in enumerate(starts)
    ]


@dataclass(frozen=True, eq=False)
class Part:
    """One message."""

    key: int
    version: int
    rank: int
    number: int
    total: int
    claims: Ints

    @classmethod
    def decode(cls, data: bytes, wanted: Manifest) -> Self:
        """For bytes from a peer: unless every box lies within its shard of `wanted`, it raises `WeightSyncError`."""
        if len(data) < _HEADER.size or not data.startswith(PREFIX + bytes([_FORMAT])):
            raise WeightSyncError(f"claims are not in format {_FORMAT}; run one release of weightsync on all ranks")
        _, _, width, rank, number, total, key, version = _HEADER.unpack_from(data)
        columns = 2 * width + 2
        if width != wanted.width or number >= total or (len(data) - _HEADER.size) % (8 * columns):
            raise WeightSyncError(f"claims are malformed: {len(data)} bytes, {width} dims, part {number} of {total}")
        claims = np.frombuffer(data, "<i8", offset=_HEADER.size).reshape(-1, columns)
        if not _lie_within(boxes(claims[:, :-1]), wanted):
            raise WeightSyncError(f"trainer rank {rank} claims a box that this rank does not hold")
        return cls(key, version, rank, number, total, claims)


def _lie_within(pieces: Boxes, wanted: Manifest) -> bool:
    if not ((pieces.shards >= 0) & (pieces.shards < len(wanted))).all():
        return False
    starts = wanted.offsets[pieces.shards]
    stops = starts + wanted.sizes[pieces.shards]
    # Subtracted, since a sum of a peer's numbers could wrap.
    return bool(((pieces.offsets >= starts) & (pieces.sizes > 0) & (pieces.sizes <= stops - pieces.offsets)).all())

"""A rank's share as files, and the copies that bring its weights into their order."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from weightsync._native import copies as records
from weightsync._native.copies import DTYPES, ITEMSIZES, Copies
from weightsync.archive import assignment
from weightsync.archive.assignment import Cut
from weightsync.archive.heads import Box, Pieces, Quant
from weightsync.fp8 import Format
from weightsync.manifest import Ints, Manifest
from weightsync.plan.moves import Moves
from weightsync.plan.views import Views

# Keeps a head far below the format's limit.
MAX_BOXES = 4096


@dataclass(frozen=True, eq=False)
class Packing:
    """One file. Its *body* is its boxes, end to end."""

    name: str
    boxes: tuple[Box, ...]
    rows: Ints
    """The shard that holds each box."""

    @cached_property
    def pieces(self) -> Pieces:
        return Pieces.of(self.boxes)

    @cached_property
    def nbytes(self) -> int:
        return int(self.pieces.lengths.sum())

    def copies(self, manifest: Manifest) -> Copies:
        """From addresses in the rank's buffer to offsets in the body."""
        count, width = len(self.boxes), manifest.width
        offsets, sizes = np.zeros((count, width), np.int64), np.ones((count, width), np.int64)
        for index, box in enumerate(self.boxes):
            offsets[index, : len(box.size)], sizes[index, : len(box.size)] = box.offset, box.size
        dtypes, strides, zeros = manifest.dtypes[self.rows], manifest.strides[self.rows], np.zeros(count, np.int64)
        addresses = manifest.addresses[self.rows] + ((offsets - manifest.offsets[self.rows]) * strides).sum(axis=1)
        spans = np.cumprod(sizes[:, ::-1], axis=1)[:, ::-1] * ITEMSIZES[dtypes][:, None]
        nbytes = spans[:, 0]
        source = Views(dtypes, zeros, addresses, offsets, strides)
        body = Views(dtypes, zeros, np.cumsum(nbytes) - nbytes, offsets, spans // np.maximum(sizes, 1))
        kept = nbytes > 0
        return Moves.between(zeros[kept], source[kept], body[kept], sizes[kept]).copies()

    def scans(self, body: int) -> Copies:
        """For the body at that address, a copy of each piece to the start of a region."""
        pieces = self.pieces
        dtypes = np.array([DTYPES.index(box.dtype) for box in self.boxes], np.int64)[pieces.boxes]
        copies = records.contiguous(body + pieces.starts, 0 * pieces.starts, pieces.lengths // ITEMSIZES[dtypes])
        copies["src_dtype"] = copies["dst_dtype"] = dtypes
        copies["src_strides"][:, 0] = copies["dst_strides"][:, 0] = ITEMSIZES[dtypes]
        return copies


def pack(rank: int, manifest: Manifest, share: Sequence[Cut]) -> list[Packing]:
    groups: list[list[tuple[Box, int]]] = []
    room = 0
    for cut in share:
        box = _box(manifest, cut)
        if not groups or box.nbytes > room or len(groups[-1]) == MAX_BOXES:
            groups.append([])
            room = assignment.FILE_BYTES
        groups[-1].append((box, cut.rows[0]))
        room -= box.nbytes
    packings = []
    for number, group in enumerate(groups):
        boxes, rows = zip(*sorted(group, key=lambda each: -each[0].itemsize), strict=True)
        packings.append(Packing(f"{rank:05d}-{number:03d}.safetensors", boxes, np.array(rows)))
    return packings


def _box(manifest: Manifest, cut: Cut) -> Box:
    row = cut.rows[0]
    form = Format.decode(code) if (code := int(manifest.formats[row])) else None
    return Box(
        names=tuple(dict.fromkeys(manifest.names[each] for each in cut.rows)),
        shape=tuple(manifest.shapes[row, : len(cut.size)].tolist()),
        offset=cut.offset,
        quant=Quant(block=(form.rows, form.columns), pow2=form.pow2) if form else None,
        dtype=DTYPES[manifest.dtypes[row]],
        size=cut.size,
    )

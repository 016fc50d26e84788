"""Scans pieces whose sources, and baseline if they have one, are on one GPU."""

import numpy as np

from weightsync._native import deltas as native
from weightsync.deltas.device import codes, kernel, table
from weightsync.deltas.device.workspace import Workspace
from weightsync.deltas.pieces import ALIGNMENT, Pieces
from weightsync.engine.device.program import Program
from weightsync.engine.gpus import Device
from weightsync.manifest import Ints

BATCH_BYTES = 32 << 20
"""Of the pieces that are scanned together, unless one alone is larger."""


class DeviceScanner:
    """Making one compiles kernels. A batch takes a launch for each pair of dtypes and one more, and allocates nothing.

    Its part of the workspace has the lengths of the list and of the coded blocks, the findings, and those blocks. On
    the GPU the tallies and the list follow, and the stage lies where the blocks will, since the scan ends first.
    """

    def __init__(self, device: Device, pieces: Pieces, baselines: Ints | None, owner: object) -> None:
        self._pieces, self._owner, self._has_baseline = pieces, owner, baselines is not None
        self._copies = native.Copies(pieces.copies)
        self._table = built = table.build(pieces, pieces.offsets[:-1] if baselines is None else baselines)
        self._words = device.upload(built.words)
        self._staging = Program(device, built.staging, built.staging_pieces)
        self.stride = pieces.stride(BATCH_BYTES)

        starts, each = pieces.starts(), np.arange(len(pieces))
        self._reach = np.maximum(starts.searchsorted(starts[:-1] + BATCH_BYTES, "right") - 1, each + 1)

        def room(totals: Ints) -> int:
            return -(-int((totals[self._reach] - totals[each]).max(initial=0)) // ALIGNMENT) * ALIGNMENT

        self._coded_at = ALIGNMENT + room(built.blocks * native.FINDING_BYTES)
        coded_bytes, list_bytes = (room(most) * self._has_baseline for most in (built.coded_bytes, built.list_bytes))
        self._tallies_at = self._coded_at + max(coded_bytes, room(built.stage_bytes))
        self._list_at = self._tallies_at + room(built.blocks * table.TALLY_BYTES)
        # `codes._peek` reads one integer more than it needs.
        self._space = Workspace.of(device, self._list_at + list_bytes + 8, self._coded_at + coded_bytes)
        for launch in built.launches:
            self._space.launch(kernel.scan, 0, [0] * 9, table.settings(launch.dtypes))
        if self._has_baseline:
            self._space.launch(codes.encode, 0, [0] * 4, table.ENCODE_SETTINGS)

    def run(self, first: int, stop: int, compare: bool = True) -> list[list[bytes] | None]:
        self._pieces.rows(first, stop)
        mode = table.VOUCH if not self._has_baseline else table.COMPARE if compare else table.FILL
        results: list[list[bytes] | None] = []
        while first < stop:
            end = min(int(self._reach[first]), stop)
            with self._space.turn():
                self._launch(first, end, mode)
                results += self._collect(first, end, mode)
            first = end
        return results

    def _launch(self, first: int, stop: int, mode: int) -> None:
        built, space, rows = self._table, self._space, self._words.data_ptr()
        space.pinned[:16] = 0
        space.upload(0, 16)
        stage = space.scratch + self._coded_at - int(built.stage_bytes[first])
        for piece in range(first, stop):
            self._staging.run(space.stream, piece, dst_base=stage)
        findings, tallies = space.scratch + ALIGNMENT, space.scratch + self._tallies_at
        before = int(built.blocks[first])
        by_block = findings - before * native.FINDING_BYTES, tallies - before * table.TALLY_BYTES
        shared = mode, stage, *by_block, space.scratch, space.scratch + self._list_at
        for dtypes, programs_at, starts in built.launches:
            if programs := starts[stop] - starts[first]:
                arguments = rows, built.width, rows + 8 * (programs_at + 2 * starts[first]), *shared
                space.launch(kernel.scan, programs, arguments, table.settings(dtypes))
        if mode == table.COMPARE:
            addresses = tallies, findings, space.scratch + 8, space.scratch + self._coded_at
            space.launch(codes.encode, int(built.blocks[stop]) - before, addresses, table.ENCODE_SETTINGS)

    def _collect(self, first: int, stop: int, mode: int) -> list[list[bytes] | None]:
        space, edges, blocks = self._space, self._pieces.edges, self._table.blocks
        if mode == table.FILL:
            space.download(0, 0)
            return [None] * (stop - first)
        *findings, end = (ALIGNMENT + (blocks[first : stop + 1] - blocks[first]) * native.FINDING_BYTES).tolist()
        space.download(0, end)
        if coded_bytes := int(space.pinned[8:16].view(np.int64)[0]):
            space.download(self._coded_at, coded_bytes)
        pinned = space.pinned.ctypes.data
        coded = pinned + self._coded_at if mode == table.COMPARE else 0
        return [
            self._copies.assemble(edges[i], edges[i + 1], pinned + at, coded) for i, at in enumerate(findings, first)
        ]

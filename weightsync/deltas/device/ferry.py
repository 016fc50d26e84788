"""Scans pieces whose sources are not where their baseline is."""

import itertools
import threading
from collections.abc import Callable
from typing import TYPE_CHECKING

import numpy as np

from weightsync._native import deltas as native
from weightsync._native import kernels
from weightsync.deltas.pieces import ALIGNMENT, Pieces
from weightsync.engine.device import block_stream, chunks
from weightsync.engine.device.program import Program
from weightsync.engine.gpus import Mark
from weightsync.places import Place

if TYPE_CHECKING:
    from weightsync.deltas.scanner import Scanner

SLOT_BYTES = 16 << 20
"""Or those of the largest piece."""


class Ferry:
    """Packs and casts the pieces, a slot of pinned memory at a time, for a scanner on the baseline's place."""

    def __init__(self, pieces: Pieces, source: Place, place: Place, scanner: Callable[[Pieces], "Scanner"]) -> None:
        native.Copies(pieces.copies)  # Checks them.
        self._pieces, self._source, self._turn = pieces, source, threading.Lock()
        starts, numbers = pieces.starts(), pieces.numbers()
        loads, places = chunks.group(np.diff(starts), SLOT_BYTES)
        self._loads: list[int] = loads.tolist()
        device = source or place
        assert device
        self._slot = device.pinned(int((places + np.diff(starts)).max(initial=0)) + ALIGNMENT)
        slot = self._slot.data_ptr() + -self._slot.data_ptr() % ALIGNMENT
        addresses = slot + (places - starts[:-1])[numbers] + pieces.offsets[:-1]
        self._packing = pieces.packing(addresses)
        self._program = Program(source, self._packing, numbers) if source else None
        self._scanner = scanner(pieces.packed_at(addresses))
        self.stride = pieces.stride(SLOT_BYTES)

    def run(self, first: int, stop: int, compare: bool = True) -> list[list[bytes] | None]:
        self._pieces.rows(first, stop)
        results = []
        for _, load in itertools.groupby(range(first, stop), self._loads.__getitem__):
            numbers = list(load)
            with self._turn:
                self._pack(numbers[0], numbers[-1] + 1)
                results += self._scanner.run(numbers[0], numbers[-1] + 1, compare)
        return results

    def _pack(self, first: int, stop: int) -> None:
        if not (self._source and self._program):
            kernels.run(self._packing[self._pieces.rows(first, stop)])
            return
        on = block_stream.of(self._source).stream
        try:
            for piece in range(first, stop):
                self._program.run(on, piece)
        finally:
            Mark(self._source, on).wait()

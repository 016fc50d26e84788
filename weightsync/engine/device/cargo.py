"""Cargo: what a write from a GPU carries, and its plan for each way of getting there. A plan is made once."""

from collections.abc import Iterable
from functools import cached_property
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from weightsync._native import copies as records
from weightsync._native import engine as native
from weightsync.engine.device import chunks
from weightsync.engine.device.program import Program
from weightsync.engine.device.table import Ints
from weightsync.engine.gpus import Device

if TYPE_CHECKING:
    from weightsync.engine.region import Pinned

# One launch into a peer's memory. It is long beside the time that Python takes for it, and short enough to cancel.
MAPPED_CHUNK_BYTES = 1 << 30
# A NIC that reads a GPU takes a write for each run. Many shorter runs than this are better off in parcels.
MIN_RUN_BYTES, FEW_RUNS = 1024, 64


class Plan(NamedTuple):
    program: Program
    chunks: int
    unpacking: list[records.Copies]
    """If the chunks are staged: what the link then carries, from a slot at address 0."""


class Cargo:
    """Checked copies, none of them empty, whose sources are on `device` and are kept alive by `owner`."""

    def __init__(self, device: Device, copies: records.Copies, owner: object, *, ordered: bool = True) -> None:
        self.device, self.copies, self.owner, self.ordered = device, copies, owner, ordered
        self.nbytes = int(records.nbytes(copies).sum())
        self._staged: Plan | None = None
        self._unpacked: native.Payload | None = None

    @cached_property
    def mapped(self) -> Plan:
        """Straight into the region."""
        cut = chunks.cut(self.copies, MAPPED_CHUNK_BYTES)
        return Plan(Program(self.device, cut.copies, cut.numbers), cut.total, [])

    def staged(self, slot_bytes: int) -> Plan:
        if not self._staged:
            cut = chunks.cut(self.copies, slot_bytes)
            self._staged = Plan(Program(self.device, cut.packing(), cut.numbers), cut.total, cut.unpacking())
        return self._staged

    def unpacked(self, region_bytes: int) -> native.Payload:
        """For NICs to read where it lies."""
        self._unpacked = self._unpacked or native.Payload.of_copies(self.copies.tobytes(), region_bytes, True)
        return self._unpacked

    @cached_property
    def lands_in_long_runs(self) -> bool:
        return self._has_long_runs("dst")

    def pins_among(self, pins: Iterable["Pinned"]) -> list["Pinned"]:
        """Those that hold the sources, if it needs no packing at all. Otherwise none."""
        used, is_held = [], np.zeros(len(self.copies), np.bool_)
        for pin in pins if self._is_plain else ():
            holds = (self.copies["src"] >= pin.pointer) & (self._source_ends <= pin.pointer + pin.nbytes)
            if holds.any():
                used.append(pin)
                is_held |= holds
        return used if is_held.all() else []

    @cached_property
    def _is_plain(self) -> bool:
        return bool((self.copies["src_dtype"] == self.copies["dst_dtype"]).all()) and self._has_long_runs("src")

    @cached_property
    def _source_ends(self) -> Ints:
        return chunks.source_ends(self.copies)

    def _has_long_runs(self, side: chunks.Side) -> bool:
        return int(chunks.run_counts(self.copies, side).sum()) <= FEW_RUNS + self.nbytes // MIN_RUN_BYTES

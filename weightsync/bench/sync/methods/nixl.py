"""NIXL on UCX, at its fastest: prepared transfers, column slices packed, and polling in place of its own thread."""

import os
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from weightsync.bench.nixl_agent import open_agent
from weightsync.bench.sync.end import End, Packed, Seat
from weightsync.bench.workload import RANKS, Bits

_BAND_ELEMENTS = 1 << 19


class _Agent(End):
    def __init__(self, seat: Seat) -> None:
        super().__init__(seat)
        self.agent = open_agent(seat.transport, "127.0.0.1")

    def register(self, arrays: list[Bits]) -> Any:
        """Returns their descriptors."""
        return self.agent.register_memory([(array.ctypes.data, array.nbytes, 0, "") for array in arrays], "DRAM").trim()


class Trainer(_Agent):
    def __init__(self, seat: Seat) -> None:
        super().__init__(seat)
        self._steps: list[tuple[Callable[[], object], Any]] = []
        """Packing, and then a transfer."""
        self._band = np.zeros(_BAND_ELEMENTS, np.int16)
        self.register([self._band])
        for rollout in seat.peers:
            peer = self.agent.add_remote_agent(seat.store.get(f"agent {rollout}"))
            targets = self.agent.deserialize_descs(seat.store.get(f"{seat.rank} to {rollout}"))
            views, addresses = [], []
            for index, view in enumerate(seat.sources(rollout)):
                if seat.transport == "shm" and not view.flags.c_contiguous:
                    self._add_bands(view, targets[index][0], peer)
                else:
                    views.append(view)
                    addresses.append(targets[index][0])
            packed = Packed(views)
            self.register(packed.arrays)
            self._steps.append((packed.refresh, self._transfer(packed.arrays, addresses, peer, b"done")))

    def run(self) -> None:
        # One peer at a time: over TCP, both at once took a fifth longer. Reads were no faster than writes.
        for pack, transfer in self._steps:
            pack()
            state = self.agent.transfer(transfer)
            while state == "PROC" and (state := self.agent.check_xfer_state(transfer)) == "PROC":
                os.sched_yield()
            if state != "DONE":
                raise ConnectionError("a NIXL transfer failed")

    def _add_bands(self, view: Bits, address: int, peer: str) -> None:
        """A few rows at a time, through a buffer that stays in the cache. It saves a tenth, but nothing over TCP."""
        step = len(self._band) // view.shape[1]
        for first in range(0, len(view), step):
            rows = view[first : first + step]
            band = self._band[: rows.size].reshape(rows.shape)
            transfer = self._transfer([band], [address + first * view[0].nbytes], peer, b"")
            self._steps.append((partial(np.copyto, band, rows), transfer))

    def _transfer(self, arrays: list[Bits], addresses: list[int], peer: str, notification: bytes) -> Any:
        sources, targets = (
            self.agent.get_xfer_descs([(at, each.nbytes, 0) for at, each in zip(starts, arrays, strict=True)], "DRAM")
            for starts in ([array.ctypes.data for array in arrays], addresses)
        )
        return self.agent.initialize_xfer("WRITE", sources, targets, peer, notification)


class Rollout(_Agent):
    def __init__(self, seat: Seat) -> None:
        super().__init__(seat)
        for trainer in seat.peers:
            targets = self.register(seat.targets(trainer))
            seat.store.set(f"{trainer} to {seat.rank}", self.agent.get_serialized_descs(targets))
        seat.store.set(f"agent {seat.rank}", self.agent.get_agent_metadata())

    def run(self) -> None:
        done = 0
        while (done := done + len(self.agent.get_new_notifs())) < RANKS:
            os.sched_yield()  # Sleeping instead was 5% slower.

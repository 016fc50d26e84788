"""The staging ring: slots into which kernels pack, and from which links send."""

import time
from typing import TYPE_CHECKING, NamedTuple

from weightsync.engine.gpus import Device
from weightsync.engine.memory import DeviceMemory
from weightsync.engine.rails import Rails
from weightsync.errors import TransportError

if TYPE_CHECKING:
    from weightsync.engine.core import Core
    from weightsync.engine.region import Pinned

SLOTS = 16
SLOTS_PER_LINK = 4
MIN_SLOT_BYTES, MAX_SLOT_BYTES = 4 << 10, 16 << 20
# How long the links that hold all the slots may stand still, and when to ask again for memory that was refused.
STALL_S, SHORTAGE_S = 0.05, 1.0


def slot_bytes(ring_bytes: int) -> int:
    return min(max(ring_bytes // SLOTS & -MIN_SLOT_BYTES, MIN_SLOT_BYTES), MAX_SLOT_BYTES)


class Slot(NamedTuple):
    pointer: int
    memory: object
    pin: "Pinned"


class Ring:
    """Grows to SLOTS as they are needed, on a GPU or in pinned host memory. One thread takes; any may give back.

    Half the slots are kept for links that have none. Only when stalled links hold them all does it grow further.
    """

    def __init__(self, core: "Core", device: Device, transport: str, nbytes: int, *, on_device: bool) -> None:
        self.on_device, self.slot_bytes = on_device, nbytes
        self._core, self._device, self._transport = core, device, transport
        self._free = [self._new_slot()]
        self._total, self._limit = 1, SLOTS
        self._holders: dict[int, Rails] = {}
        """By the slot's pointer."""
        self._steps, self._look_at = 0, 0.0

    def take(self, rails: Rails, held: int) -> Slot | None:
        """For a link that holds that many."""
        if held >= SLOTS_PER_LINK or (held and self._total - len(self._free) >= self._limit // 2):
            return None
        if not self._free and (self._total < self._limit or self._is_stalled()):
            self._grow()
        if not self._free:
            return None
        slot = self._free.pop()
        self._holders[slot.pointer] = rails
        return slot

    def give_back(self, slot: Slot) -> None:
        del self._holders[slot.pointer]
        self._free.append(slot)

    def _is_stalled(self) -> bool:
        """Whether no link that holds a slot has moved since the last look."""
        if (now := time.monotonic()) < self._look_at:
            return False
        before, self._steps = self._steps, sum(rails.steps for rails in list(self._holders.values()))
        self._look_at = now + STALL_S
        return before == self._steps

    def _grow(self) -> None:
        try:
            self._free.append(self._new_slot())
            self._total += 1
        except TransportError:  # Memory is short. Fewer slots only cost time.
            self._limit, self._look_at = min(self._limit, self._total), time.monotonic() + SHORTAGE_S

    def _new_slot(self) -> Slot:
        if not self.on_device:
            tensor = self._device.pinned(self.slot_bytes)
            return Slot(tensor.data_ptr(), tensor, self._core.pin(tensor.numpy().data))
        memory = DeviceMemory(self.slot_bytes, self._device)
        pin = self._core.pin(memory)
        if self._transport not in pin.transports:
            pin.close()
            raise TransportError(f"{self._transport} cannot read the memory of GPU {self._device.pci_address}")
        return Slot(memory.pointer, memory, pin)

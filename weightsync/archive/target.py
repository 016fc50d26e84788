"""The memory that a load fills, on the host or on a GPU."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

from weightsync._native import kernels
from weightsync._native.copies import Copies
from weightsync.archive import heads
from weightsync.archive.fetcher import Span
from weightsync.archive.heads import Digests
from weightsync.archive.parallel import Stopped
from weightsync.engine import DeviceMemory, Segments, SharedMemory, gpus
from weightsync.engine.memory import as_segments

if TYPE_CHECKING:
    import torch

Memory = SharedMemory | DeviceMemory | Segments

# Pinned memory, through which one thread's copies pass to a GPU.
SLOT_BYTES = 8 << 20


class Target:
    """Any thread may store. Once `close` has returned, none does."""

    def __init__(self, memory: Memory) -> None:
        self._segments = as_segments(memory)
        self._device = None if self._segments.device is None else gpus.named(self._segments.device)
        self._slots: list[torch.Tensor] = []
        self._changed, self._storing, self._is_closed = threading.Condition(), 0, False

    def store(self, copies: Copies, src_base: int) -> None:
        """From the host's memory, to addresses in the rank's buffer."""
        copies = self._located(copies, src_base)
        with self._permit():
            if self._device:
                self._upload(self._device, copies)
            else:
                kernels.run(copies)

    def digest_and_store(self, copies: Copies, span: Span) -> Digests:
        """For copies that read the span's pieces. What they have stored is of use only if the digests are right."""
        if self._device:
            found = span.digests()
            self.store(copies, span.body)
            return found
        with self._permit():
            return heads.digests(span.data, span.places, span.lengths, self._located(copies, span.body))

    def close(self) -> None:
        with self._changed:
            self._is_closed = True
            self._changed.wait_for(lambda: not self._storing)

    def _located(self, copies: Copies, src_base: int) -> Copies:
        offsets, copies = self._segments.offsets, copies.copy()
        copies["dst"] += (self._segments.pointers - offsets)[offsets.searchsorted(copies["dst"], "right") - 1]
        copies["src"] += src_base
        return copies

    @contextmanager
    def _permit(self) -> Iterator[None]:
        with self._changed:
            if self._is_closed:
                raise Stopped
            self._storing += 1
        try:
            yield
        finally:
            with self._changed:
                self._storing -= 1
                self._changed.notify_all()

    def _upload(self, device: gpus.Device, copies: Copies) -> None:
        from weightsync.engine.device import chunks, program

        try:
            slot = self._slots.pop()
        except IndexError:
            slot = device.pinned(SLOT_BYTES)
        cut = chunks.cut(copies, SLOT_BYTES)
        packing = cut.packing()
        unpacking = program.Program(device, chunks.packed(cut.copies, "src", cut.places), cut.numbers)
        for number in range(cut.total):
            kernels.run(packing[cut.numbers == number], dst_base=slot.data_ptr())
            try:
                unpacking.run(device.stream, number, src_base=slot.data_ptr())
            finally:
                gpus.Mark(device, device.stream).wait()
        self._slots.append(slot)

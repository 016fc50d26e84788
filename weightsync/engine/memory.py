"""The kinds of memory that a region can be."""

import os
import weakref
from contextlib import suppress
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from weightsync._native.mapping import Mapping, forbid_shrinking, memfd, prefer_huge_pages
from weightsync.engine import gpus
from weightsync.engine.limits import available_memory, explain
from weightsync.errors import TransportError

if TYPE_CHECKING:
    import torch
    from typing_extensions import Buffer

Source: TypeAlias = "Buffer | torch.Tensor | DeviceMemory"
"""Contiguous bytes, on the host or on a GPU."""


_INPLACE = 'use a Receiver with mode="inplace", which needs no second copy'


class SharedMemory:
    """Zeroed memory that writers on this host store straight into. It has no name, so it dies with its last user.

    If there is not enough, the error advises the user to find more, or to do `instead`.
    """

    def __init__(self, nbytes: int, *, instead: str = _INPLACE) -> None:
        if nbytes <= 0:
            raise ValueError(f"shared memory needs a positive size, not {nbytes}")
        self.nbytes, self._instead = nbytes, instead
        try:
            # The kernel answers a request that is too large with the OOM killer, not with an error.
            available_bytes, limit = available_memory()
            if nbytes > available_bytes:
                raise self._shortage(f"{limit} leaves {max(available_bytes, 0) / 2**20:,.0f} MiB")
            self.fd = memfd("weightsync")
            weakref.finalize(self, os.close, self.fd).atexit = False
            prefer_huge_pages(self.fd, nbytes)
            # Allocated now and never shrunk, so that no later store can end in SIGBUS.
            os.posix_fallocate(self.fd, 0, nbytes)
            forbid_shrinking(self.fd)
        except OSError as error:
            raise self._shortage(explain(error.errno or 0)) from None
        self.mapping = self.map()

    def map(self) -> Mapping:
        """One more mapping. `self.mapping` is the one that transports use, and must not be exchanged."""
        try:
            return Mapping(self.fd, self.nbytes)
        except OSError as error:
            raise self._shortage(explain(error.errno or 0)) from None

    def discard(self) -> None:
        """Returns the pages to the system now, even if a frozen writer still maps them."""
        self.mapping.discard()

    def _shortage(self, cause: str) -> TransportError:
        return TransportError(
            f"cannot get {self.nbytes / 2**20:,.0f} MiB of shared memory: {cause}. Raise that limit, or {self._instead}"
        )


class DeviceMapping:
    """Owns a mapping of a GPU's memory. It is unmapped with its last reference, once its `marks` have passed."""

    def __init__(self, device: gpus.Device, pointer: int, nbytes: int) -> None:
        self.device, self.pointer, self.nbytes = device, pointer, nbytes
        self.marks: list[gpus.Mark] = []
        weakref.finalize(self, _unmap, os.getpid(), device, pointer, nbytes, self.marks).atexit = False


def _unmap(pid: int, device: gpus.Device, pointer: int, nbytes: int, marks: list[gpus.Mark]) -> None:
    if os.getpid() == pid:  # A forked child cannot use CUDA.
        for mark in marks:
            mark.outlast()
        with suppress(TransportError):
            device.unmap(pointer, nbytes)


class DeviceMemory(DeviceMapping):
    """Zeroed memory of a GPU, which the GPUs of writers on this host store straight into. It dies with its last user.

    It is not from torch's allocator, which knows of the kernels that still use a tensor. See `hold`.
    """

    def __init__(self, nbytes: int, device: gpus.DeviceLike = "cuda", *, instead: str = _INPLACE) -> None:
        if nbytes <= 0:
            raise ValueError(f"device memory needs a positive size, not {nbytes}")
        gpu = gpus.named(device)
        try:
            self.fd, pointer = gpu.allocate(nbytes)
        except TransportError as error:
            raise TransportError(
                f"cannot get {nbytes / 2**20:,.0f} MiB on GPU {gpu.pci_address}: {error}. "
                f"Leave that much free, or {instead}"
            ) from None
        weakref.finalize(self, os.close, self.fd).atexit = False
        super().__init__(gpu, pointer, nbytes)

    @property
    def tensor(self) -> "torch.Tensor":
        """Its bytes. The tensor and its views keep it alive."""
        return self.device.wrap(self.pointer, self.nbytes, self)

    def hold(self) -> gpus.Mark:
        """Keeps it, even if it is dropped, until the work that is now on the current stream has ended."""
        mark = gpus.Mark(self.device)
        self.marks[:] = [*(each for each in self.marks if not each.has_passed()), mark]
        return mark


@dataclass(frozen=True, eq=False)
class Segments:
    """Separate stretches of this process's memory, as one region. A write must stay within one of them."""

    offsets: NDArray[np.int64]
    """Where each stretch starts in the region, rising."""
    nbytes: NDArray[np.int64]
    pointers: NDArray[np.int64]
    owner: object
    """Keeps the memory alive."""
    device: "gpus.DeviceLike | None" = None
    """The GPU that holds all of them, if one does."""


class Stretch(NamedTuple):
    """One stretch of memory, as a NIC is told of it. Mirrors `ws_memory` (transport.h)."""

    pointer: int
    nbytes: int
    on_device: bool = False
    dmabuf: int = -1
    dmabuf_offset: int = 0


class Span(NamedTuple):
    """Where a source lies."""

    pointer: int
    nbytes: int
    device: gpus.Device | None
    owner: object
    is_writable: bool = True


def gpu_of(tensor: "torch.Tensor") -> gpus.Device | None:
    """What to give as `device` for this tensor's memory. None on the host."""
    return gpus.holding(tensor)


def span_of(source: "Source | SharedMemory") -> Span:
    if isinstance(source, DeviceMemory):
        return Span(source.pointer, source.nbytes, source.device, source)
    if not hasattr(source, "untyped_storage"):
        array = np.frombuffer(memoryview(source.mapping if isinstance(source, SharedMemory) else source), np.uint8)
        return Span(array.ctypes.data, array.nbytes, None, array, array.flags.writeable)
    tensor: Any = source
    device = gpus.holding(tensor)
    if not tensor.is_contiguous() or not (device or tensor.is_cpu):
        raise ValueError(
            f"a tensor must be contiguous, and on the CPU or a CUDA GPU, but this has strides {tensor.stride()} on "
            f"{tensor.device}; `Link.prepare` takes strided sources"
        )
    pointer, nbytes, storage = tensor.data_ptr(), tensor.nbytes, tensor.untyped_storage()
    if nbytes and (not pointer or tensor.storage_offset() * tensor.element_size() + nbytes > storage.nbytes()):
        raise ValueError("the tensor has no memory of its own: it was freed, or it wraps others, as a DTensor does")
    return Span(pointer, nbytes, device, storage)

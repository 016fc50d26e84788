"""The `Device` that is a real GPU: all the CUDA calls that Python makes. Those of C are in `_native/src/device/`."""

import ctypes
import mmap
import os
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any, cast

import numpy as np
import torch
from cuda.bindings import driver
from numpy.typing import NDArray

from weightsync._native.device import ENTRY_POINTS, Hook
from weightsync.engine.device import kernel, table
from weightsync.engine.gpus import Event, Stream
from weightsync.engine.memory import Stretch
from weightsync.errors import TransportError

HOOK_BYTES = 8 << 20
"""The pinned memory through which parcels reach a GPU."""

_POSIX_FD = driver.CUmemAllocationHandleType.CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR
_DMABUF = driver.CUmemRangeHandleType.CU_MEM_RANGE_HANDLE_TYPE_DMA_BUF_FD
_ON_DEVICE = driver.CUmemLocationType.CU_MEM_LOCATION_TYPE_DEVICE

_lock = threading.RLock()
_devices: dict[int, "CudaDevice"] = {}


def get(name: object) -> "CudaDevice":
    """One for each GPU, for the life of the process: torch's allocator remembers its streams."""
    device = torch.device("cuda", name) if isinstance(name, int) else torch.device(name)  # type: ignore[call-overload]
    if device.type != "cuda":
        raise ValueError(f'device must be a GPU, such as "cuda:0", not {name!r}')
    if not torch.cuda.is_available() or torch.version.hip:
        raise TransportError(f"torch {torch.__version__} sees no NVIDIA GPU; install a CUDA build and a driver")
    index = torch.cuda.current_device() if device.index is None else device.index
    with _lock:
        if index not in _devices:
            _devices[index] = CudaDevice(index)
        return _devices[index]


def _call(function: Callable[..., tuple[Any, ...]], *arguments: object) -> Any:
    status, *results = function(*arguments)
    if status != driver.CUresult.CUDA_SUCCESS:
        raise TransportError(f"{function.__name__} failed with {status.name}")
    return results[0] if results else None


class CudaDevice:
    """See `gpus.Device`. Its streams and events are torch's."""

    def __init__(self, index: int) -> None:
        _call(driver.cuInit, 0)
        self._index, self._torch = index, torch.device("cuda", index)
        self._device = _call(driver.cuDeviceGet, index)
        self._context = _call(driver.cuDevicePrimaryCtxRetain, self._device)  # The one that torch uses.
        self.pci_address: str = _call(driver.cuDeviceGetPCIBusId, 32, self._device).partition(b"\0")[0].decode()
        self._hook: Hook | None = None
        self.stream, self._uploads = self.new_stream(), cast(torch.cuda.Stream, self.new_stream())

    @property
    def hook(self) -> int:
        with _lock, self._current():
            self._hook = self._hook or self._new_hook()
            return self._hook.address

    # ---- Streams ----

    def current_stream(self) -> Stream:
        with self._current():
            stream = torch.cuda.current_stream(self._torch)
            status = _call(driver.cuStreamIsCapturing, stream.cuda_stream)
        if status != driver.CUstreamCaptureStatus.CU_STREAM_CAPTURE_STATUS_NONE:
            raise TransportError("this call cannot be captured in a CUDA graph; make it before or after the capture")
        return cast(Stream, stream)

    def record(self, stream: Stream) -> Event:
        with self._current():
            return cast(Event, cast(torch.cuda.Stream, stream).record_event())

    def has_passed(self, event: Event) -> bool:
        with self._current():
            return bool(cast(Any, event).query())

    def copy(self, stream: Stream, dst: int, src: int, nbytes: int) -> None:
        with self._current():
            _call(driver.cuMemcpyAsync, dst, src, nbytes, cast(torch.cuda.Stream, stream).cuda_stream)

    def launch(
        self, stream: Stream, words: torch.Tensor, tiles: int, arguments: Sequence[int], constants: Mapping[str, int]
    ) -> None:
        self.run(stream, kernel.move[(tiles,)], words, *arguments, **constants, **table.OPTIONS)
        words.record_stream(cast(torch.cuda.Stream, stream))

    def run(self, stream: Stream, launcher: Callable[..., object], *arguments: object, **settings: object) -> None:
        """Launches any Triton kernel, which goes to torch's current device and stream."""
        with self._current(), torch.cuda.stream(cast(torch.cuda.Stream, stream)):
            try:
                launcher(*arguments, **settings)
            except Exception as error:  # Triton's first launch runs compilers, which fail in many ways.
                raise TransportError(
                    f"Triton cannot run a kernel on {self._torch} ({type(error).__name__}: {error}); "
                    "it needs a C compiler, Python's headers and a TRITON_CACHE_DIR that it can write"
                ) from error

    def new_stream(self) -> Stream:
        """One that waits for no other, and lasts as long as the process."""
        adopt: Callable[[int, torch.device], torch.cuda.Stream] = torch.cuda.ExternalStream
        with self._current():
            return cast(Stream, adopt(self._new_stream(), self._torch))

    # ---- Memory ----

    def upload(self, array: NDArray[np.int64]) -> torch.Tensor:
        """A blocking copy waits for its own stream alone."""
        with self._current(), torch.cuda.stream(self._uploads):
            return torch.from_numpy(array).to(self._torch)

    def pinned(self, nbytes: int) -> torch.Tensor:
        with self._current():
            return torch.empty(nbytes, dtype=torch.uint8, device="cpu", pin_memory=True)

    def allocate(self, nbytes: int) -> tuple[int, int]:
        with self._current(), ExitStack() as always, ExitStack() as undo:
            handle = self._create(self._rounded(nbytes))
            always.callback(driver.cuMemRelease, handle)
            fd = int(_call(driver.cuMemExportToShareableHandle, handle, _POSIX_FD, 0))
            undo.callback(os.close, fd)
            os.set_inheritable(fd, False)
            pointer = self._map(handle, self._rounded(nbytes))
            undo.callback(self.unmap, pointer, nbytes)
            _call(driver.cuMemsetD8Async, pointer, 0, nbytes, self._uploads.cuda_stream)
            _call(driver.cuStreamSynchronize, self._uploads.cuda_stream)
            undo.pop_all()
        return fd, pointer

    def map(self, fd: int, nbytes: int) -> int:
        with self._current():
            handle = _call(driver.cuMemImportFromShareableHandle, fd, _POSIX_FD)
            try:
                return self._map(handle, self._rounded(nbytes))
            finally:
                driver.cuMemRelease(handle)

    def unmap(self, pointer: int, nbytes: int) -> None:
        with self._current():
            _call(driver.cuMemUnmap, pointer, self._rounded(nbytes))
            _call(driver.cuMemAddressFree, pointer, self._rounded(nbytes))

    def wrap(self, pointer: int, nbytes: int, owner: object) -> torch.Tensor:
        with self._current():
            return torch.as_tensor(_Array(pointer, nbytes, owner), device=self._torch)

    def expose(self, pointer: int, nbytes: int) -> Stretch:
        with self._current():
            # Memory from cuMemCreate refuses this. It matters only to the owner's synchronous copies.
            driver.cuPointerSetAttribute(1, driver.CUpointer_attribute.CU_POINTER_ATTRIBUTE_SYNC_MEMOPS, pointer)
            if not self._attribute("DMA_BUF_SUPPORTED"):
                return Stretch(pointer, nbytes, True)
            offset = pointer % mmap.PAGESIZE
            span = -(-(offset + nbytes) // mmap.PAGESIZE) * mmap.PAGESIZE
            status, fd = driver.cuMemGetHandleForAddressRange(pointer - offset, span, _DMABUF, 0)
        if status != driver.CUresult.CUDA_SUCCESS:
            return Stretch(pointer, nbytes, True)
        os.set_inheritable(int(fd), False)
        return Stretch(pointer, nbytes, True, int(fd), offset)

    @contextmanager
    def _current(self) -> Iterator[None]:
        """Makes this GPU the thread's. In the relaxed mode, a call does not spoil another thread's graph capture.

        torch is told as well as the driver, since it remembers a current device that has no context yet. Leaving a
        stream would give that one a context, and popping ours would then leave the caller on the wrong device.
        """
        relaxed = driver.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED
        try:
            with torch.cuda.device(self._index), ExitStack() as stack:
                _call(driver.cuCtxPushCurrent, self._context)
                stack.callback(driver.cuCtxPopCurrent)
                before = _call(driver.cuThreadExchangeStreamCaptureMode, relaxed)
                stack.callback(driver.cuThreadExchangeStreamCaptureMode, before)
                yield
        except RuntimeError as error:  # From torch.
            raise TransportError(f"{self._torch} failed: {error}") from error

    def _attribute(self, name: str) -> int:
        """0 if the driver is too old to know it."""
        attribute = getattr(driver.CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}")
        status, value = driver.cuDeviceGetAttribute(attribute, self._device)
        return int(value) if status == driver.CUresult.CUDA_SUCCESS else 0

    def _new_stream(self) -> int:
        """Not from torch's pool, whose streams are shared. Its kernels go ahead of those that wait for the GPU."""
        _, _, highest = driver.cuCtxGetStreamPriorityRange()
        flags = driver.CUstream_flags.CU_STREAM_NON_BLOCKING.value
        return int(_call(driver.cuStreamCreateWithPriority, flags, highest or 0))

    def _new_hook(self) -> Hook:
        library = ctypes.CDLL("libcuda.so.1")
        entry_points = [ctypes.cast(getattr(library, name), ctypes.c_void_p).value or 0 for name in ENTRY_POINTS]
        flags = driver.CUevent_flags.CU_EVENT_DISABLE_TIMING.value
        events = int(_call(driver.cuEventCreate, flags)), int(_call(driver.cuEventCreate, flags))
        ordering = driver.CUGPUDirectRDMAWritesOrdering.CU_GPU_DIRECT_RDMA_WRITES_ORDERING_OWNER.value
        from_host = driver.CUflushGPUDirectRDMAWritesOptions.CU_FLUSH_GPU_DIRECT_RDMA_WRITES_OPTION_HOST.value
        flushes = self._attribute("GPU_DIRECT_RDMA_WRITES_ORDERING") < ordering and bool(
            self._attribute("GPU_DIRECT_RDMA_FLUSH_WRITES_OPTIONS") & from_host
        )
        staging = self.pinned(HOOK_BYTES).numpy()
        return Hook(entry_points, int(self._context), self._new_stream(), events, staging, flushes)

    def _properties(self) -> Any:
        properties = driver.CUmemAllocationProp()
        properties.type = driver.CUmemAllocationType.CU_MEM_ALLOCATION_TYPE_PINNED
        properties.requestedHandleTypes = _POSIX_FD
        properties.location.type, properties.location.id = _ON_DEVICE, self._index
        properties.allocFlags.gpuDirectRDMACapable = self._attribute("GPU_DIRECT_RDMA_WITH_CUDA_VMM_SUPPORTED")
        return properties

    def _rounded(self, nbytes: int) -> int:
        minimum = driver.CUmemAllocationGranularity_flags.CU_MEM_ALLOC_GRANULARITY_MINIMUM
        granularity = int(_call(driver.cuMemGetAllocationGranularity, self._properties(), minimum))
        return -(-nbytes // granularity) * granularity

    def _create(self, nbytes: int) -> Any:
        status, handle = driver.cuMemCreate(nbytes, self._properties(), 0)
        if status == driver.CUresult.CUDA_SUCCESS:
            return handle
        if status == driver.CUresult.CUDA_ERROR_OUT_OF_MEMORY:
            torch.cuda.empty_cache()  # As torch itself does before it gives up.
        return _call(driver.cuMemCreate, nbytes, self._properties(), 0)

    def _map(self, handle: Any, nbytes: int) -> int:
        access = driver.CUmemAccessDesc()
        access.location.type, access.location.id = _ON_DEVICE, self._index
        access.flags = driver.CUmemAccess_flags.CU_MEM_ACCESS_FLAGS_PROT_READWRITE
        with ExitStack() as undo:
            pointer = _call(driver.cuMemAddressReserve, nbytes, 0, 0, 0)
            undo.callback(driver.cuMemAddressFree, pointer, nbytes)
            _call(driver.cuMemMap, pointer, nbytes, 0, handle, 0)
            undo.callback(driver.cuMemUnmap, pointer, nbytes)
            _call(driver.cuMemSetAccess, pointer, nbytes, [access], 1)
            undo.pop_all()
        return int(pointer)


class _Array:
    """A tensor that is made from this keeps it alive."""

    def __init__(self, pointer: int, nbytes: int, owner: object) -> None:
        self.__cuda_array_interface__ = {"shape": (nbytes,), "typestr": "|u1", "data": (pointer, False), "version": 2}
        self._owner = owner

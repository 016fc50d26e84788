"""The memory that a GPU's scanners and patchers share. It goes with the last of them."""

import threading
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from weakref import WeakValueDictionary

import numpy as np
from numpy.typing import NDArray

from weightsync._native import deltas as native
from weightsync.engine.device import block_stream
from weightsync.engine.gpus import Device, Mark
from weightsync.engine.memory import DeviceMapping
from weightsync.scratch import on_gpu

_lock = threading.Lock()
_workspaces: WeakValueDictionary[Device, "Workspace"] = WeakValueDictionary()


class Workspace:
    """`scratch` is on the GPU, and `pinned` on the host. They may be used, and stay where they are, during a `turn`."""

    scratch: int
    pinned: NDArray[np.uint8]

    def __init__(self, device: Device) -> None:
        self._device, self._launcher = device, block_stream.of(device)
        self.stream = self._launcher.stream
        self._keys = device.upload(native.KEYS.copy())
        self._turn = threading.Lock()
        self._memory: DeviceMapping | None = None
        self.pinned = np.zeros(0, np.uint8)

    @staticmethod
    def of(device: Device, scratch_bytes: int, pinned_bytes: int) -> "Workspace":
        """With at least that much of each."""
        with _lock:
            self = _workspaces.get(device) or _workspaces.setdefault(device, Workspace(device))
        with self._turn:
            if not self._memory or self._memory.nbytes < scratch_bytes:
                self._memory = on_gpu(device, scratch_bytes, "the work on deltas", "turn deltas off")
                self.scratch = self._memory.pointer
            if len(self.pinned) < pinned_bytes:
                self.pinned = device.pinned(pinned_bytes).numpy()
        return self

    @contextmanager
    def turn(self) -> Iterator[None]:
        """Even after a failure, no kernel is left running."""
        with self._turn:
            try:
                yield
            except BaseException:
                Mark(self._device, self.stream).outlast()
                raise

    def launch(self, kernel: object, programs: int, arguments: Sequence[int], settings: Mapping[str, int]) -> None:
        self._launcher.run(kernel, programs, self._keys, arguments, settings)

    def upload(self, offset: int, nbytes: int) -> None:
        """From `pinned` to the same offset in `scratch`."""
        if nbytes:
            self._device.copy(self.stream, self.scratch + offset, self.pinned.ctypes.data + offset, nbytes)

    def download(self, offset: int, nbytes: int) -> None:
        """The reverse. It waits for that, and so for all before it."""
        if nbytes:
            self._device.copy(self.stream, self.pinned.ctypes.data + offset, self.scratch + offset, nbytes)
        Mark(self._device, self.stream).wait()

"""Runs the block boxes of a `quantiser.Job` on a GPU."""

from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
from numpy.typing import NDArray

from weightsync._native.blocks import BlockBoxes
from weightsync.engine.device import block_stream, block_table
from weightsync.engine.gpus import Mark
from weightsync.engine.memory import DeviceMapping


class DeviceKernels:
    """Making one compiles kernels. A call then takes a launch for each kind of box, and allocates nothing there."""

    def __init__(self, memory: DeviceMapping, num_blocks: int, edges: BlockBoxes, boxes: BlockBoxes) -> None:
        self._memory, self._device, self._stream = memory, memory.device, block_stream.of(memory.device)
        self._maxima = self._device.upload(np.zeros(num_blocks // 2 + 1, np.int64))
        self._pinned = self._device.pinned(4 * num_blocks).numpy().view(np.uint32)
        self._tables = {}
        for measures, each in ((True, edges), (False, boxes)):
            table = block_table.build(each, measures=measures)
            self._tables[measures] = self._device.upload(table.words), table.owners_at, table.launches
            self._launch(measures, only_loads=True)

    def measure(self, maxima: NDArray[np.uint32]) -> None:
        with self._running(maxima):
            self._launch(measures=True)
            self._copy(self._pinned.ctypes.data, self._maxima.data_ptr())
        maxima[:] = self._pinned

    def quantise(self, maxima: NDArray[np.uint32]) -> None:
        with self._running(maxima):
            self._launch(measures=False)

    @contextmanager
    def _running(self, maxima: NDArray[np.uint32]) -> Iterator[None]:
        """Even after a failure, no kernel is left to read the sources."""
        self._pinned[:] = maxima
        try:
            self._copy(self._maxima.data_ptr(), self._pinned.ctypes.data)
            yield
        finally:
            Mark(self._device, self._stream.stream).wait()

    def _copy(self, dst: int, src: int) -> None:
        self._device.copy(self._stream.stream, dst, src, self._pinned.nbytes)

    def _launch(self, measures: bool, only_loads: bool = False) -> None:
        words, owners_at, launches = self._tables[measures]
        for launch in launches:
            arguments = launch.first, owners_at, self._maxima.data_ptr(), self._memory.pointer
            self._stream.launch(words, 0 if only_loads else launch.programs, arguments, launch.constants)

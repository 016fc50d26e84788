"""Progress: the other end of a watcher's word."""

from collections import deque
from operator import index
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from weightsync.engine import gpus

if TYPE_CHECKING:
    import torch

_TABLE_VALUES = 4096


class Progress:
    """A `word` for a `Watcher`, which rises after the work on `device`'s current stream, or else at once."""

    word: NDArray[np.int64]
    """One integer of host memory, which starts at 0."""

    def __init__(self, device: "gpus.DeviceLike | None" = None) -> None:
        self._device = gpus.named_or_host(device)
        self.word = self._device.pinned(8).numpy().view(np.int64) if self._device else np.empty(1, np.int64)
        self.word[0] = self._value = 0
        # The GPU copies each value out of a table, since CUDA orders no copy from host to host on a stream.
        self._tables: deque[tuple[int, torch.Tensor]] = deque()
        self._last: gpus.Mark | None = None

    def advance(self, value: int) -> None:
        """Has the word reach `value`, and does not wait. Values must rise, and their streams must run in that order."""
        if not self._value < index(value) < 1 << 62:
            raise ValueError(f"the word is to reach {self._value} already, so it cannot advance to {value}")
        if self._device:
            self._copy(self._device, value)
        else:
            self.word[0] = value
        self._value = value

    def close(self) -> None:
        """Waits until the GPU has stored the last value. Before that, the word must not be dropped."""
        if self._last:
            self._last.outlast()

    def _copy(self, device: gpus.Device, value: int) -> None:
        stream, tables = device.current_stream(), self._tables
        if not tables or value >= tables[-1][0] + _TABLE_VALUES:
            tables.append((value, device.upload(np.arange(value, value + _TABLE_VALUES, dtype=np.int64))))
        while len(tables) > 1 and self.word[0] >= tables[1][0]:
            tables.popleft()
        first, table = tables[-1]
        device.copy(stream, self.word.ctypes.data, table.data_ptr() + 8 * (value - first), 8)
        self._last = gpus.Mark(device, stream)

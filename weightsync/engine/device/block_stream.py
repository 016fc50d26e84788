"""The stream on which a real GPU works on blocks: those of FP8, and those of deltas.

It is not the engine's, whose transfers would queue behind it.
"""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, cast

import torch

from weightsync.engine.device import block_kernel, block_table
from weightsync.engine.gpus import Device

if TYPE_CHECKING:
    from weightsync.engine.device.cuda import CudaDevice


class BlockStream:
    def __init__(self, device: "CudaDevice") -> None:
        self._device, self.stream = device, device.new_stream()

    def run(
        self, kernel: Any, programs: int, first: torch.Tensor, arguments: Sequence[int], settings: Mapping[str, int]
    ) -> None:
        """With no programs it only compiles and loads the kernel. The caller keeps `first` until it has run."""
        self._device.run(self.stream, kernel[(programs,)], first, *arguments, **settings)

    def launch(self, words: torch.Tensor, programs: int, arguments: Sequence[int], constants: dict[str, int]) -> None:
        """Runs the kernel that quantises."""
        self.run(block_kernel.quantise, programs, words, arguments, constants | block_table.options(constants))


_streams: dict[Device, BlockStream] = {}


def of(device: Device) -> BlockStream:
    """One for each GPU, for the life of the process, like the device's other streams."""
    return _streams.get(device) or _streams.setdefault(device, BlockStream(cast("CudaDevice", device)))

"""The stream on which a real GPU quantises. It is not the engine's, whose transfers would queue behind it."""

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, cast

import torch

from weightsync.engine.device import block_kernel, block_table
from weightsync.engine.gpus import Device, Stream
from weightsync.errors import TransportError

if TYPE_CHECKING:
    from weightsync.engine.device.cuda import CudaDevice


class BlockStream:
    def __init__(self, device: "CudaDevice") -> None:
        self._device = device
        with device._current():
            adopt: Callable[[int, torch.device], torch.cuda.Stream] = torch.cuda.ExternalStream
            self._torch = adopt(device._new_stream(), device._torch)
        self.stream = cast(Stream, self._torch)

    def launch(self, words: torch.Tensor, programs: int, arguments: Sequence[int], constants: dict[str, int]) -> None:
        """With no programs it only compiles and loads the kernel. The caller keeps `words` until it has run."""
        with self._device._current(), torch.cuda.stream(self._torch):
            try:
                block_kernel.quantise[(programs,)](words, *arguments, **constants, **block_table.options(constants))
            except Exception as error:  # Triton's first launch runs compilers, which fail in many ways.
                raise TransportError(
                    f"Triton cannot quantise on GPU {self._device.pci_address} ({type(error).__name__}: {error}); "
                    "it needs a C compiler, Python's headers and a TRITON_CACHE_DIR that it can write"
                ) from error


_streams: dict[Device, BlockStream] = {}


def of(device: Device) -> BlockStream:
    """One for each GPU, for the life of the process, like the device's other streams."""
    return _streams.get(device) or _streams.setdefault(device, BlockStream(cast("CudaDevice", device)))

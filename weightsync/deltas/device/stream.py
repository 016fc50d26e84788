"""The stream on which a real GPU scans and patches. It is not the engine's, whose transfers would queue behind it."""

from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, cast

import torch

from weightsync.deltas.device import kernel
from weightsync.engine.gpus import Device, Stream
from weightsync.errors import TransportError

if TYPE_CHECKING:
    from weightsync.engine.device.cuda import CudaDevice


class DeltaStream:
    def __init__(self, device: "CudaDevice") -> None:
        self._device = device
        with device._current():
            adopt: Callable[[int, torch.device], torch.cuda.Stream] = torch.cuda.ExternalStream
            self._torch = adopt(device._new_stream(), device._torch)
        self.stream = cast(Stream, self._torch)

    def launch(
        self, name: str, programs: int, keys: torch.Tensor, arguments: Sequence[int], settings: Mapping[str, int]
    ) -> None:
        """Launches that function of `kernel`. With no programs it only compiles and loads it."""
        with self._device._current(), torch.cuda.stream(self._torch):
            try:
                getattr(kernel, name)[(programs,)](keys, *arguments, **settings)
            except Exception as error:  # Triton's first launch runs compilers, which fail in many ways.
                raise TransportError(
                    f"Triton cannot run deltas on GPU {self._device.pci_address} ({type(error).__name__}: {error}); "
                    "it needs a C compiler, Python's headers and a TRITON_CACHE_DIR that it can write"
                ) from error


_streams: dict[Device, DeltaStream] = {}


def of(device: Device) -> DeltaStream:
    """One for each GPU, for the life of the process, like the device's other streams."""
    return _streams.get(device) or _streams.setdefault(device, DeltaStream(cast("CudaDevice", device)))

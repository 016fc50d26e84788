"""The stream on which a real GPU scans and patches. It is not the engine's, whose transfers would queue behind it."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, cast

import torch

from weightsync.deltas.device import kernel
from weightsync.engine.gpus import Device

if TYPE_CHECKING:
    from weightsync.engine.device.cuda import CudaDevice


class DeltaStream:
    def __init__(self, device: "CudaDevice") -> None:
        self._device, self.stream = device, device.new_stream()

    def launch(
        self, name: str, programs: int, keys: torch.Tensor, arguments: Sequence[int], settings: Mapping[str, int]
    ) -> None:
        """Launches that function of `kernel`. With no programs it only compiles and loads it."""
        self._device.run(self.stream, getattr(kernel, name)[(programs,)], keys, *arguments, **settings)


_streams: dict[Device, DeltaStream] = {}


def of(device: Device) -> DeltaStream:
    """One for each GPU, for the life of the process, like the device's other streams."""
    return _streams.get(device) or _streams.setdefault(device, DeltaStream(cast("CudaDevice", device)))

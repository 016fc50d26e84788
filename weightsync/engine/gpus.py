"""What the engine needs of a GPU, and the way to get one. Nothing of CUDA is imported until a CUDA tensor appears."""

import logging
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from importlib import import_module
from typing import TYPE_CHECKING, NewType, Protocol, TypeAlias

import numpy as np
from numpy.typing import NDArray

from weightsync.errors import TransportError

if TYPE_CHECKING:
    import torch

    from weightsync.engine.memory import Stretch

logger = logging.getLogger(__name__)
"""Hears of each slower way that a GPU's bytes must take. The doctor listens to it."""

Stream = NewType("Stream", object)
Event = NewType("Event", object)
DeviceLike: TypeAlias = "Device | torch.device | str | int"

GPU_DIRECT_TRANSPORTS = ("verbs", "efa")
"""Those whose NICs may reach a GPU's memory."""
# An event is looked at after a sixteenth of the time for which it has been awaited, within these bounds.
MIN_NAP_S, MAX_NAP_S = 20e-6, 2e-3


class Device(Protocol):
    """One GPU. Any thread may call any method. A failure is a `TransportError`."""

    pci_address: str
    stream: Stream
    """The engine's own. It never waits for another, so what is on it ends soon."""

    @property
    def hook(self) -> int:
        """The `ws_device *` (transport.h) through which parcels reach this GPU."""

    def current_stream(self) -> Stream: ...
    def record(self, stream: Stream) -> Event: ...
    def has_passed(self, event: Event) -> bool: ...

    def copy(self, stream: Stream, dst: int, src: int, nbytes: int) -> None:
        """Either side may be pinned host memory."""

    def launch(
        self, stream: Stream, words: "torch.Tensor", tiles: int, arguments: Sequence[int], constants: Mapping[str, int]
    ) -> None:
        """Launches `kernel.move`, which may take a while the first time. `words` may be dropped at once."""

    def upload(self, array: NDArray[np.int64]) -> "torch.Tensor":
        """A copy on the GPU, which any stream may read at once."""

    def pinned(self, nbytes: int) -> "torch.Tensor":
        """Bytes of host memory that kernels reach at the same address."""

    def allocate(self, nbytes: int) -> tuple[int, int]:
        """A descriptor and a mapping of zeroed memory, which lives for as long as any process has one of either."""

    def map(self, fd: int, nbytes: int) -> int: ...
    def unmap(self, pointer: int, nbytes: int) -> None: ...

    def wrap(self, pointer: int, nbytes: int, owner: object) -> "torch.Tensor":
        """Mapped memory as a tensor of bytes, which keeps `owner` alive."""

    def expose(self, pointer: int, nbytes: int) -> "Stretch":
        """Readies memory for NICs. The caller closes its dmabuf, if it gets one."""


def holding(memory: object) -> Device | None:
    """The GPU of a tensor or a storage. None for anything else."""
    return named(memory.device) if getattr(memory, "is_cuda", False) else None  # type: ignore[attr-defined]


def named(device: DeviceLike) -> Device:
    if hasattr(device, "pci_address"):
        return device  # type: ignore[return-value]
    require_extra()
    from weightsync.engine.device import cuda

    return cuda.get(device)


def named_or_host(device: "DeviceLike | None") -> Device | None:
    """None for the host, so that a user can give any tensor's `device`."""
    return None if device is None or str(device).partition(":")[0] == "cpu" else named(device)


def require_extra() -> None:
    try:
        import_module("weightsync.engine.device.cuda")
    except ImportError as error:
        raise TransportError(
            f"GPU memory needs {error.name or error}, which is missing; run `pip install 'weightsync[cuda]'`"
        ) from None


class Mark:
    """The work that is on a stream now: by default, the calling thread's current one."""

    def __init__(self, device: Device, stream: Stream | None = None) -> None:
        self._device = device
        self._event = device.record(device.current_stream() if stream is None else stream)

    def has_passed(self) -> bool:
        return self._device.has_passed(self._event)

    def wait(self) -> None:
        """By polling, so that Ctrl-C works and no core spins."""
        since = time.monotonic()
        while not self.has_passed():
            time.sleep(nap_s(since))

    def outlast(self) -> None:
        """Like `wait`, for cleaning up: a GPU that has failed runs nothing any more."""
        with suppress(TransportError):
            self.wait()


def nap_s(since: float) -> float:
    return min(max((time.monotonic() - since) / 16, MIN_NAP_S), MAX_NAP_S)

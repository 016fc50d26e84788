"""Large memory that this process alone uses. If there is not enough, the error names its `purpose` and a `remedy`."""

import os

import numpy as np
from numpy.typing import NDArray

from weightsync.engine.gpus import Device
from weightsync.engine.limits import available_memory
from weightsync.engine.memory import DeviceMapping
from weightsync.errors import TransportError

ALIGNMENT = 64


def on_host(nbytes: int, purpose: str, remedy: str) -> NDArray[np.uint8]:
    """Zeros, from a multiple of `ALIGNMENT` on."""
    # The kernel answers a request that is too large with the OOM killer, not with an error.
    available_bytes, limit = available_memory()
    if nbytes > available_bytes:
        raise TransportError(
            f"cannot get {nbytes / 2**20:,.0f} MiB for {purpose}: {limit} leaves "
            f"{max(available_bytes, 0) / 2**20:,.0f} MiB. Leave that much free, or {remedy}"
        )
    memory = np.zeros(nbytes + ALIGNMENT, np.uint8)
    return memory[-memory.ctypes.data % ALIGNMENT :][:nbytes]


def on_gpu(device: Device, nbytes: int, purpose: str, remedy: str) -> DeviceMapping:
    try:
        fd, pointer = device.allocate(max(nbytes, 1))
    except TransportError as error:
        raise TransportError(
            f"cannot get {nbytes / 2**20:,.0f} MiB for {purpose} on GPU {device.pci_address}: {error}. "
            f"Leave that much free, or {remedy}"
        ) from None
    os.close(fd)
    return DeviceMapping(device, pointer, max(nbytes, 1))

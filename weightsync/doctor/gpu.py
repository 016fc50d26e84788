"""A real write from a GPU's memory to its memory, between two engines in one process. Only this check needs torch."""

import logging
import os
from logging.handlers import BufferingHandler

import numpy as np
import torch

from weightsync._native import copies as records
from weightsync.doctor.loopback import IMMEDIATE, NBYTES, RING_BYTES, await_write, compare
from weightsync.engine import DeviceMemory, Engine, gpus
from weightsync.engine.engine import nics_of
from weightsync.errors import TransportError

_GUARD_BYTES = 64


def count() -> int:
    """How many GPUs this process may use. Raises, with the remedy, if it can use none."""
    if not torch.version.cuda:
        raise TransportError(f"torch {torch.__version__} has no CUDA; install a CUDA build of torch")
    if not torch.cuda.is_available():
        raise TransportError(
            f"torch {torch.__version__} sees no GPU; "
            f"check `nvidia-smi`, CUDA_VISIBLE_DEVICES, and that the driver supports CUDA {torch.version.cuda}"
        )
    gpus.require_extra()
    return torch.cuda.device_count()


def write(transport: str, gpu: gpus.DeviceLike) -> dict[str, object]:
    """Over the rails that a rank on `gpu` would get. `detours` has the engine's reasons for any slower way."""
    device, log, heard = gpus.named(gpu), logging.getLogger(gpus.__name__), BufferingHandler(100)
    log.addHandler(heard)
    try:
        rails = _write(transport, device)
    finally:
        log.removeHandler(heard)
    detours = [record.getMessage() for record in heard.buffer]
    return {"nbytes": NBYTES, "pci": device.pci_address, "rails": rails, "detours": detours}


def _write(transport: str, device: gpus.Device) -> list[str]:
    payload = bytearray(os.urandom(NBYTES))
    origin, memory = DeviceMemory(NBYTES, device), DeviceMemory(NBYTES + 2 * _GUARD_BYTES, device)
    origin.tensor.copy_(torch.frombuffer(payload, dtype=torch.uint8))
    # In two copies, as in a sync, since one alone would not need the kernel.
    starts = np.array([0, NBYTES // 2 & -_GUARD_BYTES])
    copies = records.contiguous(origin.pointer + starts, _GUARD_BYTES + starts, np.diff(starts, append=NBYTES))
    with (
        Engine(transport, device=device, ring_bytes=RING_BYTES) as target,
        Engine(transport, device=device, ring_bytes=RING_BYTES) as source,
    ):
        link = source.connect(target.register(memory).descriptor)
        await_write(target, link.prepare(copies, owner=origin, device=device).submit(imm=IMMEDIATE))
        compare(memory.tensor.cpu().numpy().tobytes(), bytes(_GUARD_BYTES) + payload + bytes(_GUARD_BYTES))
        return [rail.name for rail in nics_of(source)]

"""A real write, between two engines in one process."""

import os
from collections.abc import Sequence
from concurrent.futures import Future

import numpy as np

from weightsync.engine import Engine, SharedMemory
from weightsync.engine.engine import nics_of
from weightsync.errors import SyncTimeout, TransportError

NBYTES = (4 << 20) + 13  # Several pieces for each rail, and an odd tail.
_GUARD_BYTES = 61
RING_BYTES = 32 << 20  # RDMA locks it, and several checks run at once.
IMMEDIATE = 7
_TIMEOUT_S = 10.0


def write(transport: str, nics: Sequence[str]) -> dict[str, object]:
    """Over `nics`, or the rails that a rank would get. Raises unless exactly the right bytes change."""
    if nics:
        os.environ["WEIGHTSYNC_NICS"] = ",".join(nics)
    payload = os.urandom(NBYTES)
    with Engine(transport, ring_bytes=RING_BYTES) as target, Engine(transport, ring_bytes=RING_BYTES) as source:
        memory = SharedMemory(NBYTES + 2 * _GUARD_BYTES)
        link = source.connect(target.register(memory).descriptor)
        await_write(target, link.write(payload, _GUARD_BYTES, imm=IMMEDIATE))
        compare(bytes(memoryview(memory.mapping)[: memory.nbytes]), bytes(_GUARD_BYTES) + payload + bytes(_GUARD_BYTES))
        rails = nics_of(source)
    emulated = any(rail.device.startswith("shuffled:") for rail in rails)
    return {"nbytes": NBYTES, "rails": [rail.name for rail in rails], "emulated": emulated}


def await_write(target: Engine, sent: Future[None]) -> None:
    try:
        target.counter.wait(IMMEDIATE, timeout=_TIMEOUT_S)
    except SyncTimeout:
        if sent.done():
            sent.result()
        raise TransportError(f"a write to this same process had not arrived after {_TIMEOUT_S:g} s") from None


def compare(found: bytes, expected: bytes) -> None:
    if len(wrong := np.flatnonzero(np.frombuffer(found, np.uint8) != np.frombuffer(expected, np.uint8))):
        raise TransportError(
            f"a write was counted, yet {len(wrong):,} bytes are wrong, the first at offset {wrong[0]:,}; "
            "do not use this transport here until its driver and firmware are updated and this check passes"
        )

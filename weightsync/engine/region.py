"""Regions, which stay with their memory, and descriptors, which travel to writers."""

import secrets
from typing import TYPE_CHECKING, Annotated

import numpy as np
from pydantic import BaseModel, ConfigDict, Field

from weightsync._native import engine as native
from weightsync.engine.limits import explain
from weightsync.engine.memory import Segments, SharedMemory
from weightsync.errors import TransportError

if TYPE_CHECKING:
    from typing_extensions import Buffer

    from weightsync.engine.engine import Engine

_Word = Annotated[str, Field(max_length=255)]
_Hex = Annotated[str, Field(pattern=r"^([0-9a-f]{2})*$", max_length=2 * native.MAX_ADDRESS_BYTES)]


class Descriptor(BaseModel):
    """All that a peer needs to reach a region. Ship it with `model_dump_json` and `model_validate_json`."""

    model_config = ConfigDict(frozen=True)

    host: _Word
    scope: _Word
    """Equal for processes that can share memory."""
    addresses: dict[_Word, _Hex] = Field(max_length=8)
    """By transport."""
    key: int = Field(ge=0, lt=1 << 64)
    """Unguessable, and never used for another region."""
    nbytes: int = Field(ge=0, lt=1 << 62)
    direct: bool
    """Whether the region is one stretch of memory, which a network can write without its owner's help."""


class Region:
    """Memory that peers may write. Made by `Engine.register`."""

    def __init__(self, engine: "Engine", memory: "SharedMemory | Segments | Buffer") -> None:
        self._engine = engine
        self._memory = memory
        self._segments = _as_segments(memory)
        table = np.stack([self._segments.offsets, self._segments.nbytes, self._segments.pointers], axis=1)
        table = np.ascontiguousarray(table[table[:, 1] > 0], np.int64)
        key = secrets.randbits(64)
        direct = len(table) == 1 and not table[0, 0]
        fd = memory.fd if isinstance(memory, SharedMemory) else -1

        self._inboxes: dict[str, native.Inbox] = {}
        try:
            for transport, port in engine._ports.items():
                self._inboxes[transport] = native.Inbox(port, key, table, direct, fd)
        except OSError as error:
            self.close()
            raise TransportError(f"cannot listen on {transport}: {explain(error.errno or 0)}") from None
        self.descriptor = Descriptor(
            host=engine.host,
            scope=engine.scope,
            addresses={transport: inbox.address.hex() for transport, inbox in self._inboxes.items()},
            key=key,
            nbytes=int(table[-1, :2].sum()) if len(table) else 0,
            direct=direct,
        )

    def close(self) -> None:
        """Breaks the links to the region. Afterwards no write to it is counted.

        No more bytes land either, with one exception: a writer that has mapped `SharedMemory` and is frozen will
        finish its current piece when it wakes. To be safe from it, give that memory up.
        """
        with self._engine._lock:
            while self._inboxes:
                self._inboxes.popitem()[1].close()
            self._engine._open.discard(self)
        self._memory = self._segments = NO_MEMORY


def _as_segments(memory: "SharedMemory | Segments | Buffer") -> Segments:
    if isinstance(memory, Segments):
        ends = memory.offsets + memory.nbytes
        if (memory.offsets < 0).any() or (memory.nbytes < 0).any() or (memory.offsets[1:] < ends[:-1]).any():
            raise ValueError("a region's segments must rise and not overlap")
        return memory
    array = np.frombuffer(memoryview(memory.mapping if isinstance(memory, SharedMemory) else memory), np.uint8)
    if not array.flags.writeable:
        raise ValueError("a region's memory must be writable")
    return Segments(np.array([0]), np.array([array.nbytes]), np.array([array.ctypes.data]), array)


NO_MEMORY = _as_segments(bytearray())

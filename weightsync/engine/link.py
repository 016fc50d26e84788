"""Links: connections to one region each."""

from concurrent.futures import Future
from typing import TYPE_CHECKING

import numpy as np

from weightsync._native import copies as records
from weightsync._native import engine as native
from weightsync.engine.region import Descriptor
from weightsync.errors import TransportError

if TYPE_CHECKING:
    from typing_extensions import Buffer

    from weightsync.engine.engine import Engine


class Link:
    """A connection to one region. Made by `Engine.connect`.

    Operations start in order. Each one's future finishes when its source may change again. Only the receiver's count
    proves that it arrived. An error breaks the link for good: connect again.
    """

    def __init__(self, engine: "Engine", target: Descriptor, transport: str) -> None:
        self.target = target
        self.transport = transport
        self._engine = engine
        self._name = f"the {transport} link to {target.host} is down"
        ticket, self.broken = engine._dispatcher.issue(self._name)
        """Fails with the cause when the link breaks or is closed. Until then it is pending."""
        address = bytes.fromhex(target.addresses[transport])
        self._native: native.Link | None = native.Link(
            engine._ports[transport], address, target.key, target.nbytes, target.direct, ticket
        )

    @property
    def steps(self) -> int:
        """Grows, at least once a MiB, while the link makes progress. It tells a slow link from a stalled one."""
        link = self._native
        return link.steps if link else 0

    def send(self, message: bytes) -> Future[None]:
        """Sends a message to the `on_message` of the engine that owns the region."""
        if len(message) > native.MAX_MESSAGE_BYTES:
            raise ValueError(f"a message has at most {native.MAX_MESSAGE_BYTES} bytes, not {len(message)}")
        with self._engine._lock:
            link = self._open()
            ticket, future = self._engine._dispatcher.issue(self._name)
            link.send(ticket, bytes(message))
        return future

    def write(self, source: "Buffer", offset: int = 0, *, imm: int | None = None) -> Future[None]:
        """Writes `source` at `offset` of the region. Then `imm`, if given, counts once at the region's owner."""
        array = np.frombuffer(memoryview(source), np.uint8)
        copies = records.contiguous(np.array([array.ctypes.data]), np.array([offset]), np.array([array.nbytes]))
        return self.prepare(copies, owner=array).submit(imm=imm)

    def prepare(self, copies: records.Copies, *, owner: object = None) -> "Batch":
        """Checks a list of copies once, to be replayed any number of times.

        A copy's `src` is an address in this process, which `owner` or the caller keeps alive. Its `dst` is an offset in
        the region.
        """
        return Batch(self, copies, owner)

    def close(self) -> None:
        """Fails the operations that have not finished. Afterwards none of their sources is read."""
        with self._engine._lock:
            link, self._native = self._native, None
            if link:
                link.close()
            self._engine._open.discard(self)

    def _open(self) -> native.Link:
        if not self._native:
            raise TransportError(f"{self._name}: it was closed here")
        return self._native


class Batch:
    """A prepared list of writes. Made by `Link.prepare`."""

    def __init__(self, link: Link, copies: records.Copies, owner: object) -> None:
        if copies.dtype != records.COPY:
            raise TypeError(f"copies must have the dtype COPY, not {copies.dtype}")
        nbytes = records.nbytes(copies)
        self.link = link
        self.nbytes = int(nbytes.sum())
        self._checked = native.CheckedCopies(copies[nbytes != 0].tobytes(), link.target.nbytes)
        self._owner = owner

    def submit(self, *, imm: int | None = None) -> Future[None]:
        """Replays the writes. When all have landed, `imm`, if given, counts once at the region's owner."""
        if imm is not None and not 0 <= imm < 1 << 32:
            raise ValueError(f"an immediate has 32 bits, so it cannot be {imm}")
        engine = self.link._engine
        with engine._lock:
            link = self.link._open()
            ticket, future = engine._dispatcher.issue(self.link._name, lent=self)
            link.write(ticket, self._checked, imm)
        return future

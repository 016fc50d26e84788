from concurrent.futures import Future
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray
from typing_extensions import Buffer

MESSAGE_TICKET: int
MAX_MESSAGE_BYTES: int
MAX_ADDRESS_BYTES: int
CANCELLED: int
WHOLE: int
IDLE: int
BUSY: int

class _Memory(Protocol):
    @property
    def pointer(self) -> int: ...
    @property
    def nbytes(self) -> int: ...
    @property
    def on_device(self) -> bool: ...
    @property
    def dmabuf(self) -> int: ...
    @property
    def dmabuf_offset(self) -> int: ...

class _Pages(Protocol):
    indices: NDArray[np.int64]
    stride: int
    offset: int

class Hub:
    pending: dict[int, Any]
    """Futures by ticket. The hub itself may finish and remove one that has neither `_condition` nor `parts` set."""

    refusal: str
    """Why no ticket could be finished any more, once that is so."""

    def __init__(self, future_type: type[Future[None]], error_type: type[Exception]) -> None: ...
    def issue(self, what: str, lent: object = None) -> tuple[int, Future[None]]:
        """A ticket for native code to finish, and the future that tells of it. `what` opens its error message."""
    def take(self) -> list[tuple[int, int, bytes]]:
        """Sleeps until there are events: (ticket, errno, message). Empty once stopped."""
    def finish(self, ticket: int, error: int) -> None: ...
    def stop(self) -> None: ...
    def expect(self, imm: int, count: int, ticket: int) -> None: ...
    def withdraw(self, imm: int, ticket: int) -> bool: ...
    def forget(self, imm: int) -> None: ...
    def clear(self) -> None: ...
    def add(self, imm: int) -> None: ...
    def read(self, imm: int) -> int: ...
    def lend(self, port: Port) -> None:
        """Lets `work_until` borrow the port."""
    def work_until(self, imm: int, count: int) -> int:
        """Works the ports until it can consume the arrivals, and gives 0 or their errno. Or else IDLE or BUSY."""
    def recall(self) -> None:
        """Gives borrowed ports back to their threads."""

class Port:
    def __init__(self, hub: Hub, transport: str, host: str, device: str, ring_bytes: int) -> None: ...
    def close(self) -> None: ...

class Inbox:
    def __init__(
        self, port: Port, key: int, segments: NDArray[np.int64], whole: _Memory | None, fd: int, device: int
    ) -> None:
        """`segments` has a row of (offset, nbytes, pointer) for each stretch. `device` is a `ws_device *`, or 0."""
    @property
    def address(self) -> bytes: ...
    @property
    def direct(self) -> bool: ...
    def close(self) -> None: ...

class Pin:
    def __init__(self, port: Port, memory: _Memory) -> None: ...
    def close(self) -> None: ...

class Payload:
    """What a write carries, checked against the region's length."""

    @property
    def nbytes(self) -> int: ...
    @staticmethod
    def of_buffer(source: Buffer | NDArray[Any], offset: int, region_bytes: int) -> Payload: ...
    @staticmethod
    def of_pages(
        source: Buffer | NDArray[Any], page_size: int, source_pages: _Pages, target_pages: _Pages, region_bytes: int
    ) -> Payload: ...
    @staticmethod
    def of_copies(records: bytes, region_bytes: int, on_device: bool = False) -> Payload:
        """Sources on a device must be pinned, need no cast, and go over a direct link. Otherwise the link breaks."""

class Link:
    def __init__(self, port: Port, address: bytes, key: int, nbytes: int, direct: bool, ticket: int) -> None: ...
    @property
    def steps(self) -> int: ...
    @property
    def device_fd(self) -> int:
        """On shm, once an operation has finished: the `fd` of a GPU's region, or -1. It is closed with the link."""
    def send(self, ticket: int, message: bytes) -> None: ...
    def write(
        self, ticket: int, payload: Payload, imm: int | tuple[int, int, int] | None, stripe: int = 0, stripes: int = 1
    ) -> None:
        """`payload` and its sources must outlive the operation. A tuple is (imm, group, share)."""
    def write_buffer(self, what: str, source: Buffer | NDArray[Any], offset: int, imm: int | None) -> Future[None]:
        """`Payload.of_buffer`, `Hub.issue` and `write`, in one call."""
    def cancel(self, ticket: int, imm: int | None) -> None: ...
    def close(self) -> None: ...

class Word:
    def __init__(self, memory: Buffer | NDArray[Any]) -> None: ...
    def read(self) -> int: ...
    def await_change(self, old: int) -> int:
        """Sleeps until the word is not `old`, or until `stop`, and returns it."""
    def stop(self) -> None: ...
    def wake(self) -> None: ...

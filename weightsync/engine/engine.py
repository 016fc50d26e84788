"""The engine: its transports, and the choice among them."""

import atexit
import functools
import hashlib
import ipaddress
import logging
import os
import threading
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Self

from weightsync._native import engine as native
from weightsync.engine.counter import ImmCounter
from weightsync.engine.dispatcher import Dispatcher
from weightsync.engine.limits import DESCRIPTORS_TO_START, require_descriptors
from weightsync.engine.link import Link
from weightsync.engine.memory import Segments, SharedMemory
from weightsync.engine.region import NO_MEMORY, Descriptor, Region
from weightsync.errors import TransportError

if TYPE_CHECKING:
    from typing_extensions import Buffer

logger = logging.getLogger(__name__)

TRANSPORTS = ("shm", "tcp")
"""Fastest first."""
Transports = str | Sequence[str]
"""One of `TRANSPORTS`, several, or "auto" for all that work here."""


class Engine:
    """One process's end of the transfers, with a progress thread for each transport.

    It listens on `WEIGHTSYNC_HOST` if that is set, and otherwise on `host`. `ring_bytes` bounds the staging through
    which strided or cast sources reach a network. `on_message`, and the callbacks of all futures, run on one thread,
    and must not wait for another future of this engine.
    """

    def __init__(
        self,
        transport: Transports = "auto",
        *,
        host: str = "127.0.0.1",
        on_message: Callable[[bytes], None] | None = None,
        ring_bytes: int = 256 << 20,
    ) -> None:
        allowed = _allowed(transport)
        require_descriptors(DESCRIPTORS_TO_START)
        self.host = os.environ.get("WEIGHTSYNC_HOST") or host
        self.scope = _scope()
        self.missing: dict[str, str] = {}
        """The allowed transports that do not work here, with the reasons."""
        self._pid = os.getpid()
        self._lock = threading.RLock()
        self._open: set[Region | Link] = set()
        self._ports: dict[str, native.Port] = {}
        self._dispatcher = Dispatcher(on_message)
        self.counter = ImmCounter(self._dispatcher)
        atexit.register(self.close)
        try:
            self._open_ports(allowed, ring_bytes)
            self.mailbox = self.register(NO_MEMORY).descriptor
            """Where peers send messages: a region with no memory."""
        except BaseException:
            self.close()
            raise

    @property
    def transports(self) -> tuple[str, ...]:
        return tuple(self._ports)

    def register(self, memory: "SharedMemory | Segments | Buffer") -> Region:
        """Lets peers write `memory`. On one host only `SharedMemory` is written directly, the rest through a ring."""
        with self._lock:
            self._check_open()
            region = Region(self, memory)
            self._open.add(region)
        return region

    def connect(self, target: Descriptor) -> Link:
        """Opens a link over the fastest transport that both ends have. It does not wait for the peer."""
        with self._lock:
            self._check_open()
            link = Link(self, target, self.transport_to(target))
            self._open.add(link)
        return link

    def transport_to(self, target: Descriptor) -> str:
        """The transport that a link to `target` would use."""
        obstacles = {name: self._obstacle(name, target) for name in TRANSPORTS}
        for name, obstacle in obstacles.items():
            if not obstacle:
                if name != "shm" and "shm" in self._ports and _same_machine(self.scope, target.scope):
                    _log_once(f"using {name} within one machine, which is slower than shm: {obstacles['shm']}")
                return name
        reasons = "; ".join(f"{name}: {obstacle}" for name, obstacle in obstacles.items())
        raise TransportError(f"no transport reaches the peer at {target.host} ({reasons})")

    def close(self) -> None:
        """Closes the links and regions, and stops the threads."""
        if os.getpid() != self._pid:
            return  # A forked child has none of the threads.
        atexit.unregister(self.close)
        with self._lock:
            for each in list(self._open):
                each.close()
            while self._ports:
                self._ports.popitem()[1].close()
        self._dispatcher.stop()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _open_ports(self, allowed: Sequence[str], ring_bytes: int) -> None:
        # Without this, a library that Debian's libfabric loads takes over SIGINT, SIGTERM and SIGSEGV.
        os.environ.setdefault("IPATH_NO_BACKTRACE", "1")
        for name in allowed:
            try:
                self._ports[name] = native.Port(self._dispatcher.hub, name, self.host, ring_bytes)
            except OSError as error:
                self.missing[name] = str(error)
        if not self._ports:
            raise TransportError("; ".join(f"{name} is unavailable: {why}" for name, why in self.missing.items()))

    def _check_open(self) -> None:
        if not self._ports:
            raise TransportError("the engine is closed")

    def _obstacle(self, transport: str, target: Descriptor) -> str | None:
        if transport not in self._ports:
            return self.missing.get(transport, "`transport` rules it out here")
        if transport not in target.addresses:
            return "the peer does not offer it"
        if transport == "shm":
            return None if target.scope == self.scope else "the peer has another host, network namespace or user"
        if not _same_network(self.scope, target.scope) and (_is_loopback(target.host) or _is_loopback(self.host)):
            return "one side listens on loopback only; set WEIGHTSYNC_HOST there to an address that the other can reach"
        return None


def _allowed(transport: Transports) -> Sequence[str]:
    if transport == "auto":
        return TRANSPORTS
    names = {transport} if isinstance(transport, str) else set(transport)
    if not names or names - set(TRANSPORTS):
        raise ValueError(f'transport must be "auto", one of {TRANSPORTS} or a tuple of them, not {transport!r}')
    return [name for name in TRANSPORTS if name in names]


def _scope() -> str:
    """Machine, network namespace and user: abstract sockets, and so shared memory, work only where all three match."""
    machine = hashlib.sha256(Path("/proc/sys/kernel/random/boot_id").read_bytes()).hexdigest()[:12]
    return f"{machine}/{Path('/proc/thread-self/ns/net').stat().st_ino:x}/{os.geteuid()}"


def _same_machine(scope: str, other: str) -> bool:
    return scope.split("/")[:1] == other.split("/")[:1]


def _same_network(scope: str, other: str) -> bool:
    return scope.split("/")[:2] == other.split("/")[:2]


def _is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


@functools.cache
def _log_once(message: str) -> None:
    logger.warning(message)

"""The transports that work in this process, and the choice among them for each peer."""

import hashlib
import ipaddress
import logging
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from weightsync._native import engine as native
from weightsync.engine import topology
from weightsync.engine.descriptor import Descriptor, doors_of
from weightsync.engine.limits import require_locked
from weightsync.engine.logs import warn_once
from weightsync.errors import TransportError

logger = logging.getLogger(__name__)

TRANSPORTS = ("shm", "verbs", "efa", "tcp")
"""Fastest first."""

# What each rail of an RDMA transport locks for receiving, besides its part of the sender's ring.
RECEIVE_BYTES = 64 << 20


def allowed(transport: str | Sequence[str]) -> Sequence[str]:
    """The transports that a user's argument names, fastest first."""
    if transport == "auto":
        return TRANSPORTS
    names = {transport} if isinstance(transport, str) else set(transport)
    if not names or names - set(TRANSPORTS):
        raise ValueError(f'transport must be "auto", one of {TRANSPORTS} or a tuple of them, not {transport!r}')
    return [name for name in TRANSPORTS if name in names]


class Transports:
    """An engine's ports: one for each NIC of each transport, with its progress thread."""

    def __init__(self, hub: native.Hub, host: str, ring_bytes: int) -> None:
        self.host, self.scope = host, _scope()
        self.ports: dict[topology.Nic, native.Port] = {}
        self.missing: dict[str, str] = {}
        self._hub, self._ring_bytes = hub, ring_bytes
        self._present: set[str] = set()
        """Those for which this host has NICs, even if they did not open."""

    @property
    def names(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys(nic.transport for nic in self.ports))

    def open(self, names: Sequence[str], nics: Sequence[str], gpu: str | None) -> None:
        """Raises only if none opens. `gpu` is a PCI address."""
        # Without this, a library that Debian's libfabric loads takes over SIGINT, SIGTERM and SIGSEGV.
        os.environ.setdefault("IPATH_NO_BACKTRACE", "1")
        for name in names:
            try:
                chosen = topology.choose(name, host=self.host, nics=nics, gpu=gpu)
                self._present.add(name)
                self._open_rails(chosen)
            except (OSError, TransportError) as error:
                self.missing[name] = str(error)
        if not self.ports:
            raise TransportError("; ".join(f"{name} is unavailable: {why}" for name, why in self.missing.items()))

    def close(self) -> None:
        while self.ports:
            self.ports.popitem()[1].close()

    def fastest_to(self, target: Descriptor) -> str:
        obstacles: dict[str, str] = {}
        for name in TRANSPORTS:
            if obstacle := self._obstacle(name, target):
                obstacles[name] = obstacle
                continue
            for faster in (faster for faster in obstacles if self._was_expected(faster, target)):
                warn_once(logger, f"using {name}, which is slower than {faster}: {obstacles[faster]}")
            return name
        reasons = "; ".join(f"{name}: {obstacle}" for name, obstacle in obstacles.items())
        raise TransportError(f"no transport reaches the peer at {target.host} ({reasons})")

    def _open_rails(self, nics: Sequence[topology.Nic]) -> None:
        """Raises only if none opens."""
        if nics[0].locks_memory:
            require_locked(self._ring_bytes + len(nics) * RECEIVE_BYTES)
        failures = {}
        for nic in nics:
            try:
                with _running_on(nic.cpus):
                    port = native.Port(self._hub, nic.transport, self.host, nic.device, self._ring_bytes // len(nics))
            except OSError as error:
                failures[nic.name] = error
                continue
            self.ports[nic] = port
            if len(nics) == 1:  # One waiting thread could not do the work of several.
                self._hub.lend(port)
        if len(failures) == len(nics):
            raise failures[nics[0].name]
        for name, failure in failures.items():
            warn_once(logger, f"going on without {name}: {failure}")

    def _was_expected(self, transport: str, target: Descriptor) -> bool:
        """Whether a user would think that a link to `target` takes this transport."""
        return transport in self._present and (transport != "shm" or _same_machine(self.scope, target.scope))

    def _obstacle(self, transport: str, target: Descriptor) -> str | None:
        if transport not in self.names:
            return self.missing.get(transport, "`transport` rules it out here")
        if not (doors := doors_of(target, transport)):
            return "the peer does not offer it"
        if transport == "shm":
            return None if target.scope == self.scope else "the peer has another host, network namespace or user"
        if transport == "efa" or _same_network(self.scope, target.scope):
            return None
        # tcp listens on its NICs, and verbs makes its connections through the host's address.
        ours = [nic.network for nic in self.ports if nic.transport == transport]
        ends = (ours, [door.network for door in doors]) if transport == "tcp" else ([self.host], [target.host])
        if any(all(map(_is_loopback, addresses)) for addresses in ends):
            return "one side listens on loopback only; set WEIGHTSYNC_HOST there to an address that the other can reach"
        return None


@contextmanager
def _running_on(cpus: frozenset[int]) -> Iterator[None]:
    """A thread that is started meanwhile stays on these CPUs, and memory that is touched comes from their node."""
    before = os.sched_getaffinity(0)
    os.sched_setaffinity(0, cpus or before)
    try:
        yield
    finally:
        os.sched_setaffinity(0, before)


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

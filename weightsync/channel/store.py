"""The three kinds of store, behind the four calls that discovery needs."""

import ctypes
import re
import socket
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import Protocol, TypeVar

import torch
import torch.distributed as dist

from weightsync.errors import WeightSyncError

T = TypeVar("T")
StoreLike = dist.Store | str | None

_HOST = re.compile(r"([\w-]{1,63}\.)*[\w-]{1,63}\.?|\[?[\da-fA-F.]*:[\da-fA-F:.]+(%\w+)?]?")
"""A name, an IPv4 address, or an IPv6 address."""
_WARNINGS, _ERRORS = 1, 2
"""Levels of the log of torch's C++ code. The first is its default."""


class StoreDown(WeightSyncError):
    """The store cannot be reached now."""


class Store(Protocol):
    """Calls raise `StoreDown`. They are made from one thread."""

    def local_host(self) -> str:
        """The address at which the store's other users can reach this process."""

    def get(self, key: str) -> bytes | None: ...
    def set(self, key: str, value: bytes) -> None: ...
    def delete(self, key: str) -> None: ...
    def compare_set(self, key: str, expected: bytes, value: bytes) -> bytes:
        """As `torch.distributed.Store` does: a missing key counts as empty, and otherwise answers `expected`."""


def has_ray() -> bool:
    ray = sys.modules.get("ray")
    return bool(ray and ray.is_initialized())


def open_store(store: StoreLike, timeout_s: float) -> Store:
    if store is None:
        if not has_ray():
            raise WeightSyncError(
                "store=None means Ray, which is not initialised in this process; call ray.init() first, "
                'or pass store="host:port" of a `weightsync serve`, or a torch.distributed.Store'
            )
        from weightsync.channel.ray_store import RayStore

        return RayStore(timeout_s)
    if isinstance(store, str):
        return _AddressedStore(*parse_address(store), timeout_s)
    if not isinstance(store, dist.Store):
        raise TypeError(f'store must be "host:port", a torch.distributed.Store or None, not {type(store).__name__}')
    return _GivenStore(store)


def parse_address(address: str) -> tuple[str, int]:
    host, _, port = address.rpartition(":")
    if not _HOST.fullmatch(host) or not port.isdecimal() or not 0 < int(port) < 1 << 16:
        raise ValueError(f'a store\'s address has the form "host:port", such as "127.0.0.1:29600", not {address!r}')
    return host.strip("[]"), int(port)


def serve(host: str, port: int) -> dist.TCPStore:
    """Hosts a TCPStore on that address alone. Left to itself, a TCPStore listens on all."""
    family, *_, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
    listener = socket.create_server(address, family=family, backlog=socket.SOMAXCONN)
    port = listener.getsockname()[1]
    with _without_warnings():
        return dist.TCPStore(host, port, is_master=True, wait_for_workers=False, master_listen_fd=listener.detach())


@contextmanager
def _without_warnings() -> Iterator[None]:
    """Where DNS is out of reach, a process's first TCPStore prints that an address has no name, which harms nothing.

    torch reads TORCH_CPP_LOG_LEVEL only as it is imported, and has no call that sets the level.
    """
    try:
        level = ctypes.c_int.in_dll(ctypes.CDLL(torch._C.__file__), "FLAGS_caffe2_log_level")
    except ValueError:  # It was built with glog.
        level = ctypes.c_int()
    if level.value != _WARNINGS:  # The user has chosen it, or another thread is in here.
        yield
        return
    level.value = _ERRORS
    try:
        yield
    finally:
        level.value = _WARNINGS


def _route_to(host: str) -> str:
    """This machine's address on the way to `host`. Connecting a datagram socket sends nothing."""
    try:
        family, kind, *_, address = min(socket.getaddrinfo(host, 1, type=socket.SOCK_DGRAM))  # IPv4 if there is one.
        with socket.socket(family, kind) as probe:
            probe.connect(address)
            return str(probe.getsockname()[0])
    except OSError as error:
        raise StoreDown(f"there is no route to the store's host {host!r}: {error}") from None


class _TorchStore:
    def _call(self, call: Callable[[dist.Store], T]) -> T:
        raise NotImplementedError

    def get(self, key: str) -> bytes | None:
        # `Store.get` would wait for a missing key. No value is ever this one, so nothing is set.
        value = self.compare_set(key, b"\0", b"\0")
        return None if value == b"\0" else value

    def set(self, key: str, value: bytes) -> None:
        self._call(lambda store: store.set(key, value))  # type: ignore[arg-type]

    def delete(self, key: str) -> None:
        self._call(lambda store: store.delete_key(key))

    def compare_set(self, key: str, expected: bytes, value: bytes) -> bytes:
        return self._call(lambda store: store.compare_set(key, expected, value))  # type: ignore[arg-type]


class _GivenStore(_TorchStore):
    def __init__(self, store: dist.Store) -> None:
        self._store = store

    def local_host(self) -> str:
        store = self._store
        while isinstance(store, dist.PrefixStore):
            store = store.underlying_store
        if isinstance(store, dist.TCPStore):
            return _route_to(store.host)
        return "127.0.0.1"  # Nothing says where the other users of this store are.

    def _call(self, call: Callable[[dist.Store], T]) -> T:
        try:
            return call(self._store)
        except RuntimeError as error:
            raise StoreDown(f"the store failed: {str(error).splitlines()[0]}") from None


class _AddressedStore(_TorchStore):
    """A TCPStore that is connected again after a failure."""

    def __init__(self, host: str, port: int, timeout_s: float) -> None:
        self._host, self._port, self._timeout_s = host, port, timeout_s
        self._store: dist.Store | None = None

    def local_host(self) -> str:
        return _route_to(self._host)

    def _call(self, call: Callable[[dist.Store], T]) -> T:
        try:
            if self._store is None:
                # A TCPStore would retry a refused connection for the whole timeout, and print each try.
                with socket.create_connection((self._host, self._port), self._timeout_s) as probe:
                    address = probe.getpeername()[0]
                with _without_warnings():
                    self._store = dist.TCPStore(address, self._port, timeout=timedelta(seconds=self._timeout_s))
            return call(self._store)
        except (OSError, RuntimeError) as error:
            self._store = None
            raise StoreDown(
                f"the store at {self._host}:{self._port} does not answer ({str(error).splitlines()[0]}); "
                f"start one there with `weightsync serve --host {self._host} --port {self._port}`"
            ) from None

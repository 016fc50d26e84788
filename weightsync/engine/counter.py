"""The ImmCounter, and the immediates that it counts."""

import os
import threading
import time
from concurrent.futures import Future
from operator import index
from typing import NamedTuple

from weightsync._native import engine as native
from weightsync.engine.dispatcher import Dispatcher
from weightsync.engine.limits import explain
from weightsync.errors import SyncTimeout, TransportError


class Share(NamedTuple):
    """Part of one count. The writes that carry all its parts, to one engine, count once together."""

    imm: int
    group: int
    weight: int


def split(imm: int | Share, parts: int) -> list[Share]:
    """Divides one count of `imm` among several writes. The receiver need not know how many they are."""
    imm, group, weight = imm if isinstance(imm, Share) else (checked(imm), int.from_bytes(os.urandom(8)), native.WHOLE)
    if not 0 < parts <= weight:
        raise ValueError(f"this count can be split into 1 to {weight} parts, not {parts}")
    each, rest = divmod(weight, index(parts))
    return [Share(imm, group, each + (part < rest)) for part in range(parts)]


def checked(imm: int) -> int:
    if not 0 <= (imm := index(imm)) < 1 << 32:
        raise ValueError(f"an immediate has 32 bits, so it cannot be {imm}")
    return imm


class ImmCounter:
    """Counts the immediates that arrive at an engine's regions.

    An arrival is kept until an expectation consumes it. So a write may come before anybody waits for it, and one
    value serves round after round. Once a write has not landed whole, its immediate's counts fail until `forget`.
    """

    def __init__(self, dispatcher: Dispatcher) -> None:
        self._dispatcher = dispatcher

    def expect(self, imm: int, count: int = 1) -> Future[None]:
        """Finishes once `count` arrivals of `imm` are there to consume. Expectations are met in order."""
        _check(imm, count)
        return self._expect(imm, count)[1]

    def wait(self, imm: int, count: int = 1, *, timeout: float) -> None:
        """Consumes `count` arrivals of `imm`. If they do not come in time, it consumes none.

        This is the quickest way to hear of a write: the caller polls for a millisecond before it sleeps.
        """
        _check(imm, count)
        if self._dispatcher.hub.refusal:
            raise TransportError(self._dispatcher.hub.refusal)
        deadline = time.monotonic() + timeout
        while (error := self._dispatcher.hub.work_until(imm, count)) == native.BUSY and time.monotonic() < deadline:
            pass
        if error < 0:
            self._sleep(imm, count, deadline, timeout)
        elif error:
            raise TransportError(f"{_void(imm)}: {explain(error)}")

    def arrived(self, imm: int) -> int:
        """The arrivals of `imm` that nothing has consumed yet."""
        return self._dispatcher.hub.read(checked(imm))

    def forget(self, imm: int) -> None:
        """Drops the arrivals of `imm`, and fails its expectations."""
        self._dispatcher.hub.forget(checked(imm))

    def clear(self) -> None:
        """Forgets every immediate."""
        self._dispatcher.hub.clear()

    def add(self, imm: int) -> None:
        """Counts one arrival, for something that this process has had to finish itself."""
        self._dispatcher.hub.add(checked(imm))

    def _sleep(self, imm: int, count: int, deadline: float, timeout: float) -> None:
        if self._dispatcher.is_calling:
            raise RuntimeError("a callback cannot wait for a count of its own engine; use `expect` instead")
        ticket, future = self._expect(imm, count)
        try:
            future.exception(min(deadline - time.monotonic(), threading.TIMEOUT_MAX))
        except BaseException as error:
            if self._dispatcher.hub.withdraw(imm, ticket):
                self._dispatcher.discard(ticket)
                if isinstance(error, TimeoutError):
                    raise SyncTimeout(
                        f"immediate {imm} arrived {self.arrived(imm)} of {count} times within {timeout:g} s"
                    ) from None
            if not isinstance(error, TimeoutError):
                raise
        future.result()

    def _expect(self, imm: int, count: int) -> tuple[int, Future[None]]:
        ticket, future = self._dispatcher.issue(_void(imm))
        self._dispatcher.hub.expect(imm, count, ticket)
        return ticket, future


def _check(imm: int, count: int) -> None:
    if not (0 <= index(imm) < 1 << 32 and 0 <= index(count) < 1 << 64):
        raise ValueError(f"cannot expect immediate {imm} {count} times: it has 32 bits, and a count 64, without sign")


def _void(imm: int) -> str:
    return f"the count of immediate {imm} is void"

"""The ImmCounter, and the immediates that it counts."""

import os
import threading
import time
from concurrent.futures import Future
from dataclasses import dataclass
from operator import index

from weightsync._native import engine as native
from weightsync.engine.dispatcher import Dispatcher
from weightsync.engine.limits import explain
from weightsync.errors import SyncTimeout, TransportError


@dataclass(frozen=True, slots=True)
class Share:
    """Part of one count, to give to one write as its `imm`. The writes that carry all the parts count once together.

    They must go to one engine, which need not know how many they are. Do not send a share again after a failure.
    Made by `Share.whole`.
    """

    imm: int
    """The immediate that is counted."""
    weight: int
    """The count is full when the weights that have arrived add up to that of the whole."""
    _group: int

    @staticmethod
    def whole(imm: int) -> "Share":
        """One new count of `imm`, to be divided."""
        return Share(checked(imm), native.WHOLE, int.from_bytes(os.urandom(8)))

    def split(self, parts: int) -> "list[Share]":
        """Divides it evenly."""
        if not 0 < parts <= self.weight:
            raise ValueError(f"this count can be split into 1 to {self.weight} parts, not {parts}")
        each, rest = divmod(self.weight, index(parts))
        return [Share(self.imm, each + (part < rest), self._group) for part in range(parts)]

    def part(self, weight: int) -> "Share":
        """That much of it, for writes whose number is not known in advance. The parts must add up to its own weight."""
        if not 0 < index(weight) <= self.weight:
            raise ValueError(f"a part of this count can weigh 1 to {self.weight}, not {weight}")
        return Share(self.imm, index(weight), self._group)


def split(imm: int | Share, parts: int) -> list[Share]:
    return (imm if isinstance(imm, Share) else Share.whole(imm)).split(parts)


def signal_of(imm: int | Share | None) -> int | tuple[int, int, int] | None:
    """As a native link takes it."""
    return (imm.imm, imm._group, imm.weight) if isinstance(imm, Share) else imm


def checked(imm: int) -> int:
    if not 0 <= (imm := index(imm)) < 1 << 32:
        raise ValueError(f"an immediate has 32 bits, so it cannot be {imm}")
    return imm


class ImmCounter:
    """Counts the immediates that arrive at an engine's regions.

    An arrival is kept until an expectation consumes it. So a write may come before anybody waits for it, and one
    value serves round after round. Once a write has not landed whole, its immediate's counts fail until `forget`.
    Made by `Engine`, as its `counter`.
    """

    def __init__(self, dispatcher: Dispatcher) -> None:
        self._dispatcher = dispatcher

    def expect(self, imm: int, count: int = 1) -> Future[None]:
        """Finishes once `count` arrivals of `imm` are there to consume. Expectations are met in order."""
        _check(imm, count)
        return self._expect(imm, count)[1]

    def wait(self, imm: int, count: int = 1, *, timeout: float) -> None:
        """Consumes `count` arrivals of `imm`. After `timeout` seconds it raises `SyncTimeout`, and consumes none.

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

    def forget(self, imm: int | None = None) -> None:
        """Drops the arrivals of `imm`, or of every immediate, and fails their expectations."""
        if imm is None:
            self._dispatcher.hub.clear()
        else:
            self._dispatcher.hub.forget(checked(imm))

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


def count_locally(counter: ImmCounter, imm: int) -> None:
    """One arrival, for something that this process has had to finish itself."""
    counter._dispatcher.hub.add(checked(imm))


def _check(imm: int, count: int) -> None:
    if not (0 <= index(imm) < 1 << 32 and 0 <= index(count) < 1 << 64):
        raise ValueError(f"cannot expect immediate {imm} {count} times: it has 32 bits, and a count 64, without sign")


def _void(imm: int) -> str:
    return f"the count of immediate {imm} is void"

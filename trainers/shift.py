"""One sync's work in the background. It reads the weights, and so must not outlast the sync."""

import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import TypeVar

from weightsync.channel.worker import Worker
from weightsync.errors import TransportError
from weightsync.trainers.placement import Placement

T = TypeVar("T")


class Shift:
    def __init__(self, worker: Worker, placement: Placement) -> None:
        self.placement = placement
        """Where this version is."""
        self.is_scanned = False
        """Whether it is in the baselines instead, and the weights may have changed since."""
        self.has_ended = False
        self.steps = 0
        """Grows while there is work."""
        self._worker, self._reading = worker, threading.Lock()
        self._at_end: list[Callable[[], object]] = []

    def submit(self, call: Callable[[], T]) -> Future[T]:
        def read() -> T:
            with self._reading:
                if self.has_ended:
                    raise TransportError("the sync has ended")
                self.steps += 1
                return call()

        return self._worker.submit(read)

    def at_end(self, call: Callable[[], object]) -> None:
        self._at_end.append(call)

    def end(self) -> None:
        """Once it returns, nothing reads the weights."""
        self.has_ended = True
        with self._reading:
            while self._at_end:
                self._at_end.pop()()
            del self.placement  # What has been prepared for it goes when the weights move.

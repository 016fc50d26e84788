"""Background work that reads the weights, and so must not outlast its sync."""

import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import TypeVar

from weightsync.channel.worker import Worker
from weightsync.errors import TransportError

T = TypeVar("T")


class Shift:
    """The work on one round's weights. Once `end` has returned, none of it reads them."""

    def __init__(self, worker: Worker) -> None:
        self._worker, self._reading, self.has_ended = worker, threading.Lock(), False

    def submit(self, call: Callable[[], T]) -> Future[T]:
        def read() -> T:
            with self._reading:
                if self.has_ended:
                    raise TransportError("the sync has ended")
                return call()

        return self._worker.submit(read)

    def end(self) -> None:
        self.has_ended = True
        with self._reading:
            pass

"""A sync's work in the background: the lease under which it reads the weights, and tasks of several steps."""

import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import TypeVar

from weightsync.channel.station import Station
from weightsync.channel.worker import Worker
from weightsync.errors import TransportError
from weightsync.trainers.placement import Placement

T = TypeVar("T")


class Lease:
    """One sync's right to read the weights. What is submitted runs on the reader's thread, never after `end`."""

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


class Task:
    """Work that goes on in steps, each when some future is done. It ends at the first error, or when no step is left.

    Methods and steps run inside `with station:`.
    """

    def __init__(self, station: Station, done: Callable[[Exception | None], None]) -> None:
        self._station = station
        self._done: Callable[[Exception | None], None] | None = done
        self._steps_left = 0

    @property
    def is_open(self) -> bool:
        return self._done is not None

    def begin(self, step: Callable[[], None]) -> None:
        self._steps_left += 1
        self._take(step)

    def then(self, future: Future[T], step: Callable[[T], None] = lambda _: None) -> None:
        """Takes a step with the future's result, unless the task has ended by then."""
        self._steps_left += 1
        self._station.when_done(future, lambda _: self._take(lambda: step(future.result())))

    def cancel(self) -> None:
        """Ends it, and tells nobody."""
        self._done = None

    def _take(self, step: Callable[[], None]) -> None:
        if not self._done:
            return
        try:
            step()
        except Exception as error:
            self._end(error)
        self._steps_left -= 1
        if not self._steps_left:
            self._end(None)

    def _end(self, error: Exception | None) -> None:
        done, self._done = self._done, None
        if done:
            done(error)

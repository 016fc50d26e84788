"""Work that goes on in steps, each when some future is done."""

from collections.abc import Callable
from concurrent.futures import Future
from typing import TypeVar

from weightsync.channel.station import Station

T = TypeVar("T")


class Errand:
    """It ends at the first error, or when no step is left. Methods and steps run inside `with station:`."""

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
        """Takes a step with the future's result, unless the errand has ended by then."""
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

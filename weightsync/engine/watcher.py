"""The watcher: how a GPU kernel tells the CPU to start a transfer."""

import logging
import threading
from collections.abc import Callable
from concurrent.futures import Future
from operator import index
from typing import TYPE_CHECKING, Any, Self

from weightsync._native import engine as native
from weightsync.errors import TransportError

if TYPE_CHECKING:
    from numpy.typing import NDArray
    from typing_extensions import Buffer

logger = logging.getLogger(__name__)


class Watcher:
    """Polls a 64-bit word of host memory, and calls `on_change(old, new)` on its own thread when that has changed.

    For a kernel to write the word, it must be pinned, as that of a `Progress` is.
    Values can be skipped, but each `old` is the `new` before it, and the last value is always reported.
    """

    value: int
    """The last one that was seen."""

    def __init__(self, word: "Buffer | NDArray[Any]", on_change: Callable[[int, int], None] | None = None) -> None:
        self._word, self._on_change = native.Word(word), on_change
        self.value = self._word.read()
        self._lock = threading.Lock()
        self._expected: list[tuple[int, Future[int]]] = []
        self._is_closed = self._is_over = False
        self._thread = threading.Thread(target=self._run, name="weightsync-watcher", daemon=True)
        self._thread.start()

    def expect(self, value: int) -> Future[int]:
        """Finishes, with the word, once that has reached `value` and `on_change` has heard of it."""
        future = Future[int]()
        future.set_running_or_notify_cancel()
        with self._lock:
            self._expected.append((index(value), future))
        self._settle()
        return future

    def wake(self) -> None:
        """Has it look now, and as often as after a change. Otherwise an idle watcher is up to 2 ms late."""
        self._word.wake()

    def close(self) -> None:
        """Reports a last change, if there is one, and fails the expectations that are left."""
        self._is_closed = True
        self._word.stop()
        if threading.current_thread() is not self._thread:
            self._thread.join()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _run(self) -> None:
        is_last = False
        while not is_last:
            is_last = self._is_closed
            new = self._word.await_change(self.value)
            try:
                if self._on_change and new != self.value:
                    self._on_change(self.value, new)
            except BaseException:
                logger.exception("the watcher's callback raised")
            self.value = new
            self._is_over = is_last
            self._settle()

    def _settle(self) -> None:
        with self._lock:
            is_over, value = self._is_over, self.value  # In this order, so that it is the last value.
            due = [each for each in self._expected if is_over or each[0] <= value]
            self._expected = [] if is_over else [each for each in self._expected if each[0] > value]
        for wanted, future in due:
            if wanted <= value:
                future.set_result(value)
            else:
                future.set_exception(TransportError(f"the watcher was closed at {value}, before it saw {wanted}"))

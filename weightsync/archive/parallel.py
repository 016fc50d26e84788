"""Calls that run side by side, and may never return."""

import threading
from collections import deque
from collections.abc import Callable, Iterable
from typing import Any, TypeVar

from weightsync.errors import ArchiveError

T = TypeVar("T")
R = TypeVar("R")
POLL_S = 0.02


class Stopped(ArchiveError):
    def __init__(self) -> None:
        super().__init__("the load from the archive was stopped")


def gather(call: Callable[[T], R], items: Iterable[T], width: int, stop: threading.Event | None = None) -> list[R]:
    """`map`, on `width` threads. The first error, or `stop`, ends it at once, and leaves running calls to themselves.

    Unlike those of a `ThreadPoolExecutor`, its threads cannot keep the interpreter from exiting.
    """
    waiting = deque(enumerate(items))
    results: list[Any] = [None] * len(waiting)
    errors: list[BaseException] = []
    ended = threading.Semaphore(0)

    def work() -> None:
        try:
            while True:
                try:
                    index, item = waiting.popleft()
                except IndexError:
                    return
                results[index] = call(item)
        except BaseException as error:
            errors.append(error)
        finally:
            ended.release()

    running = min(width, len(waiting))
    try:
        for _ in range(running):
            threading.Thread(target=work, name="weightsync-reader", daemon=True).start()
        while running:
            running -= ended.acquire(timeout=POLL_S)
            if stop and stop.is_set():
                raise Stopped
            if errors:
                raise errors.pop(0)
    finally:
        waiting.clear()
    return results

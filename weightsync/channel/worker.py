"""A background thread for calls that may be slow, or may never return."""

import queue
import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, TypeVar

T = TypeVar("T")


class Worker:
    """Runs calls in order. Unlike a `ThreadPoolExecutor`, it cannot keep the interpreter from exiting."""

    def __init__(self, name: str) -> None:
        self._calls: queue.SimpleQueue[tuple[Future[Any], Callable[[], Any]] | None] = queue.SimpleQueue()
        self._thread = threading.Thread(target=self._run, name=f"weightsync-{name}", daemon=True)
        self._thread.start()

    def submit(self, call: Callable[[], T], future: Future[T] | None = None) -> Future[T]:
        future = future or Future()
        future.set_running_or_notify_cancel()
        self._calls.put((future, call))
        return future

    def stop(self, patience_s: float) -> None:
        """Lets the calls that were submitted finish, and waits a while for that."""
        self._calls.put(None)
        if threading.current_thread() is not self._thread:
            self._thread.join(patience_s)

    def _run(self) -> None:
        while self._run_one():
            pass

    def _run_one(self) -> bool:
        if not (item := self._calls.get()):
            return False
        future, call = item
        try:
            future.set_result(call())
        except Exception as error:
            future.set_exception(error)
            del item, future  # Its traceback has this frame, and a cycle would keep whatever the call was using.
        return True

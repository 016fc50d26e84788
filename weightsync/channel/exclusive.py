"""Keeps two threads out of a call that ranks match up by counting."""

import threading

from weightsync.errors import WeightSyncError


class ExclusiveCall:
    """A lock that refuses instead of waiting: calls that queued up would be in another order on another rank."""

    def __init__(self, method: str) -> None:
        self._method = method
        self._lock = threading.RLock()  # So that a thread which Ctrl-C stopped on its way out may come back.

    def __enter__(self) -> None:
        if not self._lock.acquire(blocking=False):
            raise WeightSyncError(f"another thread is in {self._method}(); call it from one thread at a time")

    def __exit__(self, *_: object) -> None:
        self._lock.release()

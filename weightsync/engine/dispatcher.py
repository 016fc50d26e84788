"""The thread that turns the progress threads' events into futures and callbacks."""

import errno
import itertools
import logging
import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import NamedTuple

from weightsync._native import engine as native
from weightsync.engine.limits import explain
from weightsync.errors import TransportError

logger = logging.getLogger(__name__)


class _Pending(NamedTuple):
    future: Future[None]
    what: str
    lent: object  # Native code holds only pointers into this.


class Dispatcher:
    def __init__(self, on_message: Callable[[bytes], None] | None) -> None:
        self.hub = native.Hub()
        self._on_message = on_message
        self._tickets = itertools.count(native.MESSAGE_TICKET + 1)
        self._pending: dict[int, _Pending] = {}
        self._thread = threading.Thread(target=self._run, name="weightsync-events", daemon=True)
        self._thread.start()

    def issue(self, what: str, lent: object = None) -> tuple[int, Future[None]]:
        """A ticket for native code to finish, and the future that tells of it. `what` opens its error message."""
        ticket, future = next(self._tickets), Future[None]()
        future.set_running_or_notify_cancel()  # Cancelling a future could not stop the work.
        self._pending[ticket] = _Pending(future, what, lent)
        return ticket, future

    def discard(self, ticket: int) -> None:
        del self._pending[ticket]

    def stop(self) -> None:
        self.hub.stop()
        if threading.current_thread() is not self._thread:
            self._thread.join()

    def _run(self) -> None:
        while events := self.hub.take():
            for ticket, error, message in events:
                if ticket == native.MESSAGE_TICKET:
                    self._deliver(message)
                else:
                    self._finish(ticket, error)
        for ticket in list(self._pending):
            self._finish(ticket, errno.ECANCELED)

    def _deliver(self, message: bytes) -> None:
        try:
            if self._on_message:
                self._on_message(message)
        except Exception:
            logger.exception("the message callback raised")

    def _finish(self, ticket: int, error: int) -> None:
        future, what, _ = self._pending.pop(ticket)
        if error:
            future.set_exception(TransportError(f"{what}: {explain(error)}"))
        else:
            future.set_result(None)

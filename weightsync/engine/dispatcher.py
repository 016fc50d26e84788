"""The thread that turns the ports' events into futures and callbacks."""

import errno
import logging
import threading
from collections.abc import Callable
from concurrent.futures import Future

from weightsync._native import engine as native
from weightsync.engine.limits import explain
from weightsync.errors import TransportError

logger = logging.getLogger(__name__)


class _Future(Future[None]):
    """Always running, since cancelling a future could not stop the work.

    Most are never looked at, and a `Future` costs as much as a small write. So its lock and lists appear at first use.
    """

    _state, _result, _exception = "RUNNING", None, None
    parts, error = 1, 0
    # Set by `Hub.issue`, which does not call `__init__`.
    hub: native.Hub
    what: str
    lent: object  # Native code holds only pointers into this.

    def __getattr__(self, name: str) -> object:
        if name not in ("_condition", "_waiters", "_done_callbacks"):
            raise AttributeError(name)
        return vars(self).setdefault(name, threading.Condition() if name == "_condition" else [])

    def done(self) -> bool:
        return self._state == "FINISHED"

    def result(self, timeout: float | None = None) -> None:
        self._hurry()
        return super().result(timeout)

    def exception(self, timeout: float | None = None) -> BaseException | None:
        if self.done():  # Without making the lock.
            return self._exception
        self._hurry()
        return super().exception(timeout)

    def _hurry(self) -> None:
        if self._state == "RUNNING":
            self.hub.recall()


class Dispatcher:
    def __init__(self, on_message: Callable[[bytes], None] | None) -> None:
        self.hub = native.Hub(_Future, TransportError)
        self.issue = self.hub.issue
        self._on_message = on_message
        self._pending: dict[int, _Future] = self.hub.pending
        self._thread = threading.Thread(target=self._run, name="weightsync-events", daemon=True)
        self._thread.start()

    @property
    def is_calling(self) -> bool:
        """Whether the caller is one of its callbacks."""
        return threading.current_thread() is self._thread

    def divide(self, ticket: int, parts: int) -> None:
        """Before it is used: the ticket will be finished this many times, and its future waits for the last."""
        self._pending[ticket].parts = parts

    def discard(self, ticket: int) -> None:
        self._pending.pop(ticket, None)

    def stop(self, *, wait: bool) -> None:
        self.hub.stop()
        if wait and not self.is_calling:
            self._thread.join()

    def _run(self) -> None:
        while events := self.hub.take():
            for ticket, error, message in events:
                if ticket == native.MESSAGE_TICKET:
                    self._deliver(message)
                else:
                    self._finish(ticket, error)
        self.hub.refusal = "the engine is closed"
        for ticket in list(self._pending):
            if future := self._pending.pop(ticket, None):
                future.error = future.error or errno.ECANCELED
                _settle(future)

    def _deliver(self, message: bytes) -> None:
        try:
            if self._on_message:
                self._on_message(message)
        except BaseException:
            logger.exception("the message callback raised")

    def _finish(self, ticket: int, error: int) -> None:
        future = self._pending[ticket]
        future.parts -= 1
        future.error = future.error or error
        if not future.parts:
            _settle(self._pending.pop(ticket))


def _settle(future: _Future) -> None:
    future.lent = None
    try:
        if future.error == native.CANCELLED:
            future.set_exception(TransportError("the write was cancelled"))
        elif future.error:
            future.set_exception(TransportError(f"{future.what}: {explain(future.error)}"))
        else:
            future.set_result(None)
    except BaseException:  # A future itself logs only an `Exception`.
        logger.exception("a future's callback raised")

"""The ImmCounter."""

from concurrent.futures import Future

from weightsync.engine.dispatcher import Dispatcher
from weightsync.errors import SyncTimeout


class ImmCounter:
    """Counts the immediates that arrive at an engine's regions.

    An arrival is kept until an expectation consumes it. So a write may come before anybody waits for it, and one
    value serves round after round.
    """

    def __init__(self, dispatcher: Dispatcher) -> None:
        self._dispatcher = dispatcher

    def expect(self, imm: int, count: int = 1) -> Future[None]:
        """Finishes once `count` arrivals of `imm` are there to consume. Expectations are met in order."""
        return self._expect(imm, count)[1]

    def wait(self, imm: int, count: int = 1, *, timeout: float) -> None:
        """Consumes `count` arrivals of `imm`. If they do not come in time, it consumes none."""
        ticket, future = self._expect(imm, count)
        try:
            future.exception(timeout)
        except BaseException as error:
            if self._dispatcher.hub.withdraw(imm, ticket):
                self._dispatcher.discard(ticket)
                if isinstance(error, TimeoutError):
                    raise SyncTimeout(
                        f"immediate {imm} arrived {self.arrived(imm)} of {count} times within {timeout:g} s"
                    ) from None
            if not isinstance(error, TimeoutError):
                raise
        future.result()

    def arrived(self, imm: int) -> int:
        """The arrivals of `imm` that nothing has consumed yet."""
        return self._dispatcher.hub.read(imm)

    def forget(self, imm: int) -> None:
        """Drops the arrivals of `imm`, and fails its expectations."""
        self._dispatcher.hub.forget(imm)

    def _expect(self, imm: int, count: int) -> tuple[int, Future[None]]:
        if not 0 <= imm < 1 << 32 or count < 0:
            raise ValueError(f"cannot expect immediate {imm} {count} times: it has 32 bits, and counts start at 0")
        ticket, future = self._dispatcher.issue(f"the count of immediate {imm} is void")
        self._dispatcher.hub.expect(imm, count, ticket)
        return ticket, future

"""How much to spend on a replica that answers, but whose transfers stall or have to be repeated."""

from dataclasses import dataclass

MAX_REST_TIMEOUTS = 7
MAX_REST_SYNCS = 63
TRIALS_PER_TIMEOUT = 8
# Room for a new connection on a busy host.
MIN_TRIAL_S = 0.5


@dataclass(slots=True)
class Backoff:
    """Only a transfer can show that a data path works, so it is tried briefly: after 0, 1, 3, 7, 7... timeouts."""

    timeout_s: float
    cause: str = ""
    """Why the last transfer stalled, if it did."""
    rests_until: float = 0.0
    _next_rest_timeouts: int = 0

    @property
    def patience_s(self) -> float:
        """How long the next transfer may stand still."""
        trial_s = max(self.timeout_s / TRIALS_PER_TIMEOUT, MIN_TRIAL_S)
        return min(trial_s, self.timeout_s) if self.cause else self.timeout_s

    def stall(self, now: float, cause: str) -> None:
        self.cause, self.rests_until = cause, now + self._next_rest_timeouts * self.timeout_s
        self._next_rest_timeouts = min(2 * self._next_rest_timeouts + 1, MAX_REST_TIMEOUTS)

    def recover(self) -> None:
        self.cause, self.rests_until, self._next_rest_timeouts = "", 0.0, 0


@dataclass(slots=True)
class Rest:
    """A shortcut that has failed for a replica is left out for 0, 1, 3, 7... syncs, so that it cannot cost much."""

    _left: int = 0
    _next: int = 0

    def is_over(self) -> bool:
        """Asked once in each sync."""
        was_over, self._left = not self._left, max(self._left - 1, 0)
        return was_over

    def fail(self) -> None:
        self._left, self._next = self._next, min(2 * self._next + 1, MAX_REST_SYNCS)

    def succeed(self) -> None:
        self._next = 0

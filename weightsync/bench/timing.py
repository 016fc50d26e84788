"""Rounds, and their times. Moments are on CLOCK_MONOTONIC, which all processes of a host share."""

import statistics
import time
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import NamedTuple, TypeVar

import numpy as np

Method = TypeVar("Method")
T = TypeVar("T")

WARM_UPS = 2
"""One for each of a receiver's buffers."""
_NOTICE_S = 0.02  # For every rank to get its order and fall asleep.


@dataclass(frozen=True, slots=True)
class Timing:
    rounds_seconds: Sequence[float]

    @property
    def best_seconds(self) -> float:
        return min(self.rounds_seconds)

    @property
    def p50_seconds(self) -> float:
        return statistics.median(self.rounds_seconds)

    @property
    def p99_seconds(self) -> float:
        """With up to 100 rounds, the slowest."""
        return float(np.percentile(self.rounds_seconds, 99, method="higher"))

    def as_json(self) -> dict[str, object]:
        return {key: getattr(self, key) for key in ("best_seconds", "p50_seconds", "p99_seconds", "rounds_seconds")}


class Span(NamedTuple):
    start_s: float
    end_s: float


def elapsed(spans: Collection[Span]) -> float:
    """From the first start to the last end."""
    return max(span.end_s for span in spans) - min(span.start_s for span in spans)


def soon() -> float:
    """A moment at which all ranks can start."""
    return time.monotonic() + _NOTICE_S


def start_at(moment_s: float) -> float:
    """Sleeping until an agreed moment is a barrier that takes no core from the others. Gives the real start."""
    time.sleep(max(moment_s - time.monotonic(), 0))
    return time.monotonic()


def take_turns(
    play: Callable[[Method, int], T], methods: Collection[Method], rounds: int, warm_ups: int = WARM_UPS
) -> dict[Method, list[T]]:
    """Each round plays every method, so that a noisy moment does not fall on one alone. `play` gets its number."""
    table = [{method: play(method, number) for method in methods} for number in range(warm_ups + rounds)]
    return {method: [row[method] for row in table[warm_ups:]] for method in methods}

"""The percentiles of many timed rounds."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Self

import numpy as np


@dataclass(frozen=True, slots=True)
class Latency:
    p50_seconds: float
    p99_seconds: float
    """With up to 100 rounds, the slowest."""

    @classmethod
    def of(cls, rounds_seconds: Iterable[float]) -> Self:
        seconds = list(rounds_seconds)
        return cls(float(np.median(seconds)), float(np.percentile(seconds, 99, method="higher")))

    def as_milliseconds(self) -> list[str]:
        return [f"{1e3 * seconds:,.2f}" for seconds in (self.p50_seconds, self.p99_seconds)]

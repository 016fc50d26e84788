"""The results, and their targets."""

import statistics
from collections.abc import Iterator
from dataclasses import asdict, dataclass

from weightsync.bench.fleet.rank import Case
from weightsync.bench.target import Target

# The targets are stated for these.
FRACTION, LINK_GBPS = 0.01, 1.0


@dataclass(frozen=True, slots=True)
class Result:
    """Each has an entry for every round."""

    rounds_seconds: tuple[float, ...]
    rounds_bytes: tuple[int, ...]
    rounds_pause_seconds: tuple[float, ...]

    @property
    def seconds(self) -> float:
        return statistics.median(self.rounds_seconds)

    @property
    def nbytes(self) -> int:
        """What all trainer ranks sent."""
        return statistics.median_high(self.rounds_bytes)

    @property
    def pause_seconds(self) -> float:
        return statistics.median(self.rounds_pause_seconds)


@dataclass(frozen=True, slots=True)
class Report:
    nbytes: int
    link_gbps: float | None
    results: dict[Case, Result]
    scan_over_memcpy: dict[float, float]
    """By the fraction that has changed."""

    @property
    def title(self) -> str:
        link = f"{self.link_gbps:g} Gbit/s links" if self.link_gbps else "loopback"
        return f"{self.nbytes / 2**20:,.0f} MiB of bf16 from 2 trainer ranks to TP 2, over {link}"

    @property
    def targets(self) -> list[Target]:
        return list(self._judge())

    def as_json(self) -> dict[str, object]:
        return {
            "nbytes": self.nbytes,
            "link_gbps": self.link_gbps,
            "cases": [
                asdict(case)
                | {"seconds": result.seconds, "nbytes": result.nbytes, "pause_seconds": result.pause_seconds}
                | asdict(result)
                for case, result in self.results.items()
            ],
            "scan_over_memcpy": {f"{fraction:g}": ratio for fraction, ratio in self.scan_over_memcpy.items()},
            "targets": [asdict(target) | {"met": target.met} for target in self.targets],
        }

    def _judge(self) -> Iterator[Target]:
        dense, few, every = (self.results.get(Case(1, changed)) for changed in (None, FRACTION, 1))
        assert dense
        if few:
            yield Target("1% changed: dense's bytes, over these", dense.nbytes / few.nbytes, "at least", 100)
            yield Target("compare and encode: speed, over memcpy's", self.scan_over_memcpy[FRACTION], "at least", 0.5)
        if few and self.link_gbps == LINK_GBPS:
            yield Target("1% changed: speed, over dense's", dense.seconds / few.seconds, "at least", 25)
        if every and self.link_gbps == LINK_GBPS:
            yield Target("all changed: time, over dense's", every.seconds / dense.seconds, "at most", 1.1)
        for case, result in self.results.items():
            if self.link_gbps and case.replicas > 1 and case.changed is None:
                yield Target(f"{case}: time, over one's", result.seconds / dense.seconds, "at most", 1.3)

"""Times trials against each other."""

import itertools
import statistics
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial

from weightsync.bench.crew import Crew, Member
from weightsync.bench.errors import BenchError
from weightsync.bench.rank import Rank, Trial
from weightsync.bench.workload import RANKS, Side

WARM_UPS = 2
"""One for each of a receiver's buffers."""
NOTICE_S = 0.02  # For every rank to get its order and fall asleep.
_seeds = itertools.count()


@dataclass(frozen=True, slots=True)
class Timing:
    rounds_seconds: tuple[float, ...]

    @property
    def best_seconds(self) -> float:
        return min(self.rounds_seconds)

    @property
    def median_seconds(self) -> float:
        return statistics.median(self.rounds_seconds)


@contextmanager
def two_by_two() -> Iterator[Crew[Rank]]:
    sides: tuple[Side, ...] = ("trainer", "rollout")
    with tempfile.TemporaryDirectory(prefix="weightsync-bench-") as folder:
        members = [Member(side, rank) for side in sides for rank in range(RANKS)]
        with Crew({each: partial(Rank, each.side, each.rank, f"{folder}/store") for each in members}) as crew:
            yield crew


def compare(trials: Sequence[Trial], rounds: int) -> dict[Trial, Timing]:
    """The trials take turns in the same four processes, so that a noisy moment does not fall on one alone."""
    with two_by_two() as crew:
        for workload in {trial.workload for trial in trials}:
            crew.call(Rank.allocate, workload)
        for trial in trials:
            crew.call(Rank.open, trial)
        table = [[play_round(crew, trial) for trial in trials] for _ in range(WARM_UPS + rounds)]
    columns = zip(*table[WARM_UPS:], strict=True)
    return {trial: Timing(column) for trial, column in zip(trials, columns, strict=True)}


def play_round(crew: Crew[Rank], trial: Trial) -> float:
    """Moves fresh values, and checks them. Returns the seconds from the first start to the last rollout's end.

    If no rollout is timed, the round ends with the last trainer.
    """
    seed = next(_seeds)
    crew.call(Rank.prepare, trial.name, seed)
    spans = crew.call(Rank.run, trial.name, time.monotonic() + NOTICE_S)
    for member, names in crew.call(Rank.wrong, trial.name, seed).items():
        if names:
            raise BenchError(f"{trial.method.label}: {len(names)} tensors are wrong on {member}, first {names[0]}")
    timed = [span for span in spans.values() if span]
    last = [span for member, span in spans.items() if span and member.side == "rollout"] or timed
    return max(span.end_s for span in last) - min(span.start_s for span in timed)

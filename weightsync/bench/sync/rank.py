"""What runs in each of the four processes, and one round among them."""

import itertools
import time
from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import partial
from importlib import import_module

from torch.distributed import FileStore, PrefixStore

from weightsync.bench.crew import Crew, Member, with_file_store
from weightsync.bench.errors import BenchError
from weightsync.bench.sync.end import End, Seat
from weightsync.bench.sync.methods import Method
from weightsync.bench.timing import Span, soon, start_at
from weightsync.bench.workload import RANKS, Side, Tensors, Workload

_seeds = itertools.count()


@dataclass(frozen=True, slots=True)
class Trial:
    """One method on one workload."""

    name: str
    method: Method
    workload: Workload


class Rank:
    def __init__(self, side: Side, rank: int, store_path: str) -> None:
        self._side, self._rank = side, rank
        self._store = FileStore(store_path, -1)
        self._tensors: dict[Workload, Tensors] = {}
        self._ends: dict[str, End] = {}

    def allocate(self, workload: Workload) -> None:
        self._tensors[workload] = workload.allocate(self._side, self._rank)

    def open(self, trial: Trial) -> None:
        tensors, store = self._tensors[trial.workload], PrefixStore(trial.name, self._store)
        seat = Seat(self._side, self._rank, trial.workload, tensors, store, trial.method.transport)
        module = import_module(f"weightsync.bench.sync.methods.{trial.method.module}")
        self._ends[trial.name] = getattr(module, getattr(trial.method, self._side))(seat)

    def prepare(self, name: str, seed: int) -> None:
        end = self._ends[name]
        if self._side == "trainer":
            end.seat.workload.fill(end.tensors, self._side, self._rank, seed)
        end.prepare(seed)
        end.seat.workload.synchronize()

    def run(self, name: str, at_s: float) -> Span | None:
        end = self._ends[name]
        if not end.is_timed:
            return None
        start_s = start_at(at_s)
        end.run()
        end.seat.workload.synchronize()
        return Span(start_s, time.monotonic())

    def wrong(self, name: str, seed: int) -> list[str]:
        return self._ends[name].wrong(seed) if self._side == "rollout" else []

    def close(self) -> None:
        for end in self._ends.values():
            end.close()


def two_by_two() -> AbstractContextManager[Crew[Rank]]:
    sides: tuple[Side, ...] = ("trainer", "rollout")
    return with_file_store({Member(side, rank): partial(Rank, side, rank) for side in sides for rank in range(RANKS)})


def play_round(crew: Crew[Rank], trial: Trial) -> float:
    """Moves fresh values, and checks them. Returns the seconds from the first start to the last rollout's end.

    If no rollout is timed, the round ends with the last trainer.
    """
    seed = next(_seeds)
    crew.call(Rank.prepare, trial.name, seed)
    spans = crew.call(Rank.run, trial.name, soon())
    for member, names in crew.call(Rank.wrong, trial.name, seed).items():
        if names:
            raise BenchError(f"{trial.method.label}: {len(names)} tensors are wrong on {member}, first {names[0]}")
    timed = [span for span in spans.values() if span]
    last = [span for member, span in spans.items() if span and member.side == "rollout"] or timed
    return max(span.end_s for span in last) - min(span.start_s for span in timed)

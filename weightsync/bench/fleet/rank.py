"""What runs in each process."""

import os
import time
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

import weightsync as ws
from weightsync.bench import hosts
from weightsync.bench.crew import Member
from weightsync.bench.errors import BenchError
from weightsync.bench.fleet.changes import change
from weightsync.bench.timing import start_at
from weightsync.bench.workload import Workload, bits


@dataclass(frozen=True, slots=True)
class Case:
    replicas: int
    changed: float | None
    """The fraction of the values that each step changes. None is a dense sync of new values."""

    def __str__(self) -> str:
        kind = "dense" if self.changed is None else f"deltas, {100 * self.changed:g}% changed"
        return kind if self.replicas == 1 else f"{kind}, {self.replicas} replicas"


class Part(NamedTuple):
    """One rank's in one round."""

    start_s: float
    end_s: float
    nbytes: int = 0
    pause_s: float = 0.0


class Rank:
    """Every rank works out the right values of its own boxes. A trainer's are its weights."""

    def __init__(self, member: Member, workload: Workload, store: str, host: tuple[str, str] | None) -> None:
        if host:
            hosts.enter(host[0])
            os.environ["WEIGHTSYNC_HOST"] = host[1]
        self._member, self._workload, self._store = member, workload, store
        self._values = self._weights = workload.allocate(member.side, member.rank)
        self._end: ws.Sender | ws.Receiver | None = None

    def open(self, case: Case, transport: str) -> None:
        (side, rank, replica), workload = self._member, self._workload
        world_size, store = workload.ranks, self._store
        if side == "trainer":
            self._end = ws.Sender(
                workload.shards(self._weights, side, rank),
                str(case),
                rank=rank,
                world_size=world_size,
                store=store,
                transport=transport,
                min_replicas=case.replicas,
                delta=case.changed is not None,
            )
        elif replica < case.replicas:
            self._weights = workload.allocate(side, rank)
            self._end = ws.Receiver(
                workload.shards(self._weights, side, rank),
                str(case),
                replica=f"replica {replica}",
                rank=rank,
                world_size=world_size,
                store=store,
                transport=transport,
            )

    def step(self, changed: float | None, seed: int) -> None:
        side, rank, _ = self._member
        if self._end and changed in (None, 1):
            self._workload.fill(self._values, side, rank, seed)
        elif self._end and changed:
            change(self._workload, self._values, side, rank, changed, seed)

    def run(self, at_s: float) -> Part | None:
        if not self._end:
            return None
        start_s = start_at(at_s)
        if isinstance(self._end, ws.Sender):
            nbytes = self._end.sync().nbytes
            return Part(start_s, time.monotonic(), nbytes)
        version = self._end.wait(self._end.version + 1)
        whole_s = time.monotonic()
        self._end.swap(version)
        return Part(start_s, end_s := time.monotonic(), pause_s=end_s - whole_s)

    def repeat(self, count: int) -> list[float]:
        """Syncs and swaps back to back. Gives a trainer's seconds in each `sync()`."""
        if isinstance(self._end, ws.Sender):
            return [self._end.sync().seconds for _ in range(count)]
        assert self._end
        last = self._end.version + count
        while self._end.swap(self._end.version + 1) < last:
            pass
        return []

    def check(self) -> None:
        for name, tensor in self._weights.items() if isinstance(self._end, ws.Receiver) else ():
            if not np.array_equal(bits(tensor), bits(self._values[name])):
                raise BenchError(f"{name} is wrong")

    def close(self) -> None:
        if self._end:
            self._end.close()
        self._end, self._weights = None, self._values

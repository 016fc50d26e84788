"""The first process. It posts the writes and keeps the time, in the same loop for every method."""

import itertools
import math
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Self

from weightsync.bench.engine import pool
from weightsync.bench.engine.control import Bare, Control, Open, Turn
from weightsync.bench.engine.methods import LIMITS, BaseWriter, Method, Site, open_writer
from weightsync.bench.engine.pool import Case
from weightsync.bench.errors import BenchError

TURN_S = 0.1
"""What a turn aims to last."""
# The fewest writes in a turn. Five rounds then give a p99 a hundred samples.
_MIN_FOR_LATENCY, _MIN_FOR_BANDWIDTH = 20, 4


@dataclass(frozen=True, slots=True)
class Effort:
    pool_bytes: int
    rounds: int
    depth: int = 16
    """The most writes in flight, when bandwidth is measured."""


@dataclass(slots=True)
class Result:
    method: Method
    case: Case
    rounds_bytes_per_second: list[float] = field(default_factory=list)
    latencies_seconds: list[float] = field(default_factory=list)

    @property
    def bytes_per_second(self) -> float:
        return max(self.rounds_bytes_per_second)

    def latency_seconds(self, percentile: int) -> float:
        return sorted(self.latencies_seconds)[math.ceil(percentile * len(self.latencies_seconds) / 100) - 1]


class Sender:
    """Methods that are compared with each other."""

    def __init__(self, control: Control, site: Site, effort: Effort) -> None:
        self._control, self._site, self._effort = control, site, effort
        self._source = pool.source(effort.pool_bytes)
        self._writers: dict[Method, BaseWriter] = {}
        self._seeds = itertools.count()

    def open(self, method: Method) -> None:
        with _blaming(str(method)):
            writer = open_writer(method, self._site, self._source)
            try:
                if writer.target is None:
                    order = Open(method=method, pool_bytes=len(self._source), card=writer.card)
                    writer.connect(self._control.ask(order))
            except BaseException:
                writer.close()
                raise
        self._writers[method] = writer

    def warm_up(self) -> None:
        """Connects, and touches every page of the pools."""
        for method in self._writers:
            self._turn(method, Case(1 << 20), len(self._source) >> 20, self._effort.depth)

    def compare(self, case: Case, *, with_latency: bool = True) -> list[Result]:
        """The methods take turns, so that a noisy moment does not fall on one alone."""
        methods = [method for method in self._writers if case.pages == 1 or method.kind not in LIMITS.values()]
        results = [Result(method, case) for method in methods]
        depth = min(self._effort.depth, len(self._source) // case.nbytes)
        streams = [self._turns(method, case, depth, _MIN_FOR_BANDWIDTH) for method in methods]
        singles = [self._turns(method, case, 1, _MIN_FOR_LATENCY) for method in methods]
        for _ in range(self._effort.rounds):
            for result, turns in zip(results, streams, strict=True):
                writes, times = next(turns)
                result.rounds_bytes_per_second.append(writes * case.nbytes / (times[-1] - times[0]))
            for result, turns in zip(results, singles, strict=True) if with_latency else ():
                result.latencies_seconds += [end - start for start, end in itertools.pairwise(next(turns)[1])]
        return results

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error: type[BaseException] | None, *_: object) -> None:
        while self._writers:
            self._writers.popitem()[1].close()
        if error is None:
            self._control.ask(Bare(order="close"))

    def _turns(self, method: Method, case: Case, depth: int, fewest: int) -> Iterator[tuple[int, Sequence[float]]]:
        """Each has as many writes as the best pace so far allows. The first pace comes from a turn that is left out."""
        writes = max(2, min((4 << 20) // case.nbytes, 64))
        times, pace = self._turn(method, case, writes, depth), 0.0
        while True:
            pace = max(pace, writes / (times[-1] - times[0]))
            writes = max(round(pace * TURN_S), fewest)
            times = self._turn(method, case, writes, depth)
            yield writes, times

    def _turn(self, method: Method, case: Case, writes: int, depth: int) -> Sequence[float]:
        writer = self._writers[method]
        turn = Turn(method=method, case=case, seed=next(self._seeds), writes=writes, group=max(depth // 2, 1))
        route = turn.route(len(self._source))
        with _blaming(f"{method}, {case}"):
            writer.prepare(route)
            if writer.target is None:
                self._control.ask(turn)
            times = stream(writer.post, writer.await_acknowledgement, turn, len(route.sources), depth)
            writer.finish()
            if writer.target is None:
                self._control.ask(Bare(order="check"))
            else:
                pool.check_and_clear(writer.target, route)
        return times


def stream(post: Callable[[int], None], wait: Callable[[], None], turn: Turn, rows: int, depth: int) -> list[float]:
    """The clock at the start, and at each acknowledgement. At most `depth` writes are ever unacknowledged."""
    writes, group, clock, posted = turn.writes, turn.group, time.perf_counter, 0
    times = [clock()]
    for acknowledged in range(0, writes, group):
        while posted < writes and posted < acknowledged + depth:
            post(posted % rows)
            posted += 1
        wait()
        times.append(clock())
    return times


@contextmanager
def _blaming(what: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # NIXL's have no common base.
        raise BenchError(f"{what}: {str(error) or repr(error)}") from error

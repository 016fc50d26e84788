"""A whole run, and its report."""

import itertools
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from functools import partial
from operator import methodcaller

from weightsync.bench.crew import Crew, Member
from weightsync.bench.errors import BenchError
from weightsync.bench.kv.ends import PAGE_BYTES, DecodeEnd, End, PrefillEnd, Workload
from weightsync.bench.latency import Latency
from weightsync.bench.target import Target
from weightsync.engine import Engine
from weightsync.engine.limits import available_memory

METHODS = ("weightsync", "gloo", "memcpy")
WARM_UPS = 2
GLOO_MESSAGE_PAGES = (16, 64, 256)
"""Small messages stay in the caches, and large ones wake fewer threads. Which is best depends on the machine."""
_TRIALS = 3
_PREFILLER, _DECODER = Member("rollout", 0), Member("rollout", 1)


@dataclass(frozen=True, slots=True)
class Report:
    workload: Workload
    transport: str
    rounds: int
    gloo_message_pages: int
    times: dict[str, Latency]

    def speedup(self, method: str) -> float:
        return self.times[method].p50_seconds / self.times["weightsync"].p50_seconds

    @property
    def targets(self) -> list[Target]:
        """They are stated for one host."""
        bounds = {"gloo": 3.0, "memcpy": 0.8} if self.transport == "shm" else {}
        return [Target(f"speed, over {name}'s", self.speedup(name), "at least", low) for name, low in bounds.items()]

    def as_json(self) -> dict[str, object]:
        return {
            **self.workload._asdict(),
            "page_bytes": PAGE_BYTES,
            "nbytes": self.workload.nbytes,
            "transport": self.transport,
            "rounds": self.rounds,
            "gloo_message_pages": self.gloo_message_pages,
            "methods": {method: asdict(latency) for method, latency in self.times.items()},
            "speedup": {f"vs_{method}": self.speedup(method) for method in METHODS[1:]},
            "targets": [asdict(target) | {"met": target.met} for target in self.targets],
        }


def run(workload: Workload, rounds: int, transport: str, say: Callable[[str], None]) -> Report:
    """The methods take turns in the same two processes, so that a noisy moment does not fall on one alone."""
    available_bytes, limit = available_memory()
    if (nbytes := 5 * workload.nbytes) > available_bytes:
        raise BenchError(
            f"{limit} leaves {available_bytes >> 20:,} MiB, and this takes {nbytes >> 20:,}; lower --pages"
        )
    with Engine(transport) as engine:
        transport = engine.transports[0]
    say(f"Timing {rounds} rounds of each method")
    with two_ends(workload, transport) as crew:
        seeds = itertools.count()

        def gloo_seconds(pages: int) -> float:
            crew.call(End.size_messages, pages)
            return min(play(crew, "gloo", next(seeds)) for _ in range(_TRIALS))

        crew.call(End.size_messages, best := min(GLOO_MESSAGE_PAGES, key=gloo_seconds))
        table = [[play(crew, method, next(seeds)) for method in METHODS] for _ in range(WARM_UPS + rounds)]
    columns = zip(*table[WARM_UPS:], strict=True)
    return Report(workload, transport, rounds, best, dict(zip(METHODS, map(Latency.of, columns), strict=True)))


@contextmanager
def two_ends(workload: Workload, transport: str) -> Iterator[Crew[End]]:
    with tempfile.TemporaryDirectory(prefix="weightsync-bench-") as folder:
        kinds = {_PREFILLER: PrefillEnd, _DECODER: DecodeEnd}
        with Crew[End](
            {who: partial(kind, workload, transport, f"{folder}/store") for who, kind in kinds.items()}
        ) as crew:
            yield crew


def play(crew: Crew[End], method: str, seed: int) -> float:
    return float(crew.call(methodcaller("play", method, seed))[_DECODER])

"""Plays the rounds, and judges them."""

import itertools
from contextlib import AbstractContextManager
from functools import partial
from operator import methodcaller

from weightsync.bench.crew import Crew, Member, with_file_store
from weightsync.bench.errors import require_memory
from weightsync.bench.kv.rank import PAGE_BYTES, DecodeEnd, End, PrefillEnd, Workload
from weightsync.bench.report import Report, Target, milliseconds, say
from weightsync.bench.timing import Timing, take_turns
from weightsync.engine import Engine

METHODS = ("weightsync", "gloo", "memcpy")
GLOO_MESSAGE_PAGES = (16, 64, 256)
"""Small messages stay in the caches, and large ones wake fewer threads. Which is best depends on the machine."""
_TRIALS = 3
_BOUNDS = {"gloo": 3.0, "memcpy": 0.8}  # They are stated for one host.
_PREFILLER, _DECODER = Member("rollout", 0), Member("rollout", 1)


def run(workload: Workload, rounds: int, transport: str) -> Report:
    require_memory(5 * workload.nbytes, "--pages")
    with Engine(transport) as engine:
        transport = engine.transports[0]
    say(f"Timing {rounds} rounds of each method")
    with two_ends(workload, transport) as crew:
        seeds = itertools.count()

        def gloo_seconds(pages: int) -> float:
            crew.call(End.size_messages, pages)
            return min(play(crew, "gloo", next(seeds)) for _ in range(_TRIALS))

        crew.call(End.size_messages, best := min(GLOO_MESSAGE_PAGES, key=gloo_seconds))
        played = take_turns(lambda method, _: play(crew, method, next(seeds)), METHODS, rounds)

    times, nbytes = {method: Timing(seconds) for method, seconds in played.items()}, workload.nbytes
    speedups = {method: times[method].p50_seconds / times["weightsync"].p50_seconds for method in _BOUNDS}
    rows = [
        [method, *milliseconds(timing.p50_seconds, timing.p99_seconds), f"{nbytes / timing.p50_seconds / 1e9:.2f}"]
        for method, timing in times.items()
    ]
    targets = [Target(f"speed, over {method}'s", speedups[method], "at least", low) for method, low in _BOUNDS.items()]
    return Report(
        f"One request of {nbytes / 2**20:,g} MiB in scattered pages, on {transport}, checked bit for bit",
        [[["Method", "p50 ms", "p99 ms", "GB/s"], *rows]],
        {
            **workload._asdict(),
            "page_bytes": PAGE_BYTES,
            "nbytes": nbytes,
            "transport": transport,
            "gloo_message_pages": best,
            "times": {method: timing.as_json() for method, timing in times.items()},
            "speedup": {f"vs_{method}": speedup for method, speedup in speedups.items()},
        },
        targets if transport == "shm" else [],
    )


def two_ends(workload: Workload, transport: str) -> AbstractContextManager[Crew[End]]:
    kinds = {_PREFILLER: PrefillEnd, _DECODER: DecodeEnd}
    return with_file_store({who: partial(kind, workload, transport) for who, kind in kinds.items()})


def play(crew: Crew[End], method: str, seed: int) -> float:
    return float(crew.call(methodcaller("play", method, seed))[_DECODER])

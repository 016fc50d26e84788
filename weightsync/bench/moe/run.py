"""Plays the rounds, and judges them."""

import tempfile
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass
from functools import partial

from weightsync.bench.crew import Crew, Member
from weightsync.bench.errors import BenchError
from weightsync.bench.latency import Latency
from weightsync.bench.moe.rank import EXPERTS, HIDDEN_SIZE, METHODS, TOP_K, Rank, Seconds
from weightsync.bench.target import Target
from weightsync.engine.limits import available_memory

WARM_UPS = 3


@dataclass(frozen=True, slots=True)
class Case:
    tokens: int
    rounds: int
    transport: str
    times: dict[str, dict[str, Latency]]
    """By method, and then of "dispatch", "combine" and "both"."""

    @property
    def speedup(self) -> float:
        return self.times["gloo"]["both"].p50_seconds / self.times["weightsync"]["both"].p50_seconds


@dataclass(frozen=True, slots=True)
class Report:
    ranks: int
    cases: list[Case]

    @property
    def targets(self) -> list[Target]:
        """They are stated for one host."""
        cases = [case for case in self.cases if case.transport == "shm"]
        return [Target(f"{case.tokens:,} tokens: speed, over gloo's", case.speedup, "at least", 3) for case in cases]

    def as_json(self) -> dict[str, object]:
        return {
            "ranks": self.ranks,
            "experts": EXPERTS,
            "top_k": TOP_K,
            "hidden_size": HIDDEN_SIZE,
            "cases": [asdict(case) | {"speedup": {"vs_gloo": case.speedup}} for case in self.cases],
            "speedup": {"vs_gloo": min(case.speedup for case in self.cases)},
            "targets": [asdict(target) | {"met": target.met} for target in self.targets],
        }


def run(ranks: int, sizes: Sequence[int], rounds: int | None, transport: str, say: Callable[[str], None]) -> Report:
    # For each choice, up to six rows: grouped and returned by each method, the output, and gloo's packed copy of it.
    # For each token, a row in every rank's two inboxes.
    needed_bytes = ranks * max(sizes) * (6 * TOP_K + 2 * ranks + 3) * HIDDEN_SIZE * 2
    available_bytes, limit = available_memory()
    if needed_bytes > available_bytes:
        raise BenchError(
            f"{ranks} ranks of {max(sizes):,} tokens need {needed_bytes / 2**30:,.1f} GiB, and {limit} leaves "
            f"{available_bytes / 2**30:,.1f}; lower --tokens or --ranks"
        )
    cases = []
    for tokens in sizes:
        count = rounds or min(max((1 << 16) // tokens, 40), 500)
        say(f"Timing {count:,} rounds of {tokens:,} tokens")
        cases.append(_measure(ranks, tokens, count, transport))
    return Report(ranks, cases)


def _measure(ranks: int, tokens: int, rounds: int, transport: str) -> Case:
    """The methods take turns in the same processes, so that a noisy moment does not fall on one alone."""
    played: dict[str, list[Seconds]] = {method: [] for method in METHODS}
    with tempfile.TemporaryDirectory(prefix="weightsync-bench-") as folder:
        make = partial(Rank, ranks=ranks, tokens=tokens, transport=transport, path=f"{folder}/store")
        with Crew({Member("rollout", rank): partial(make, rank) for rank in range(ranks)}) as crew:
            first = Member("rollout", 0)
            used = crew.call(Rank.transport)[first]
            for seed in range(WARM_UPS + rounds):
                for method in METHODS:
                    played[method].append(crew.call(Rank.play, method, seed)[first])
    return Case(tokens, rounds, used, {method: _summary(each[WARM_UPS:]) for method, each in played.items()})


def _summary(rounds: list[Seconds]) -> dict[str, Latency]:
    columns = zip(Seconds._fields, zip(*rounds, strict=True), strict=True)
    return {step: Latency.of(seconds) for step, seconds in columns} | {"both": Latency.of(map(sum, rounds))}

"""Plays the rounds, and judges them."""

from collections.abc import Sequence
from functools import partial
from typing import Any

from weightsync.bench.crew import Member, with_file_store
from weightsync.bench.errors import require_memory
from weightsync.bench.moe.rank import EXPERTS, HIDDEN_SIZE, METHODS, TOP_K, Rank, Seconds
from weightsync.bench.report import Report, Target, milliseconds, say
from weightsync.bench.timing import Timing, take_turns

_WARM_UPS = 3
_STEPS = (*Seconds._fields, "both")


def run(ranks: int, sizes: Sequence[int], rounds: int | None, transport: str) -> Report:
    # For each choice, up to six rows: grouped and returned by each method, the output, and gloo's packed copy of it.
    # For each token, a row in every rank's two inboxes.
    require_memory(ranks * max(sizes) * (6 * TOP_K + 2 * ranks + 3) * HIDDEN_SIZE * 2, "--tokens or --ranks")
    table = [["Tokens", "", *(f"{step}\n{share}" for step in _STEPS for share in ("p50", "p99"))]]
    cases: list[dict[str, Any]] = []
    targets = []
    for tokens in sizes:
        used, times = _measure(ranks, tokens, rounds or min(max((1 << 16) // tokens, 40), 500), transport)
        for method, steps in times.items():
            seconds = [each for timing in steps.values() for each in (timing.p50_seconds, timing.p99_seconds)]
            table.append([f"{tokens:,}", method, *milliseconds(*seconds)])
        speedup = times["gloo"]["both"].p50_seconds / times["weightsync"]["both"].p50_seconds
        figures = {method: {step: each.as_json() for step, each in steps.items()} for method, steps in times.items()}
        cases.append({"tokens": tokens, "transport": used, "times": figures, "speedup": {"vs_gloo": speedup}})
        if used == "shm":  # The target is stated for one host.
            targets.append(Target(f"{tokens:,} tokens: speed, over gloo's", speedup, "at least", 3))
    return Report(
        f"Milliseconds for {ranks} ranks on {used}, in bf16. Every round's sums were exact.",
        [table],
        {
            "ranks": ranks,
            "experts": EXPERTS,
            "top_k": TOP_K,
            "hidden_size": HIDDEN_SIZE,
            "cases": cases,
            "speedup": {"vs_gloo": min(case["speedup"]["vs_gloo"] for case in cases)},
        },
        targets,
    )


def _measure(ranks: int, tokens: int, rounds: int, transport: str) -> tuple[str, dict[str, dict[str, Timing]]]:
    """The transport that was used, and the times by method and by step."""
    say(f"Timing {rounds:,} rounds of {tokens:,} tokens")
    members = [Member("rollout", rank) for rank in range(ranks)]
    with with_file_store({each: partial(Rank, each.rank, ranks, tokens, transport) for each in members}) as crew:
        used = crew.call(Rank.transport)[members[0]]
        played = take_turns(
            lambda method, seed: crew.call(Rank.play, method, seed)[members[0]], METHODS, rounds, _WARM_UPS
        )
    return used, {method: _by_step(seconds) for method, seconds in played.items()}


def _by_step(rounds: list[Seconds]) -> dict[str, Timing]:
    columns = zip(*((*seconds, sum(seconds)) for seconds in rounds), strict=True)
    return dict(zip(_STEPS, map(Timing, columns), strict=True))

"""Runs the cases one after another, in the same processes."""

import itertools
import statistics
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import asdict, dataclass
from functools import partial

from weightsync.bench import hosts
from weightsync.bench.crew import Crew, Member
from weightsync.bench.fleet.changes import scan_over_memcpy
from weightsync.bench.fleet.rank import Case, Rank
from weightsync.bench.report import Report, Target, milliseconds, say
from weightsync.bench.timing import WARM_UPS, Timing, soon
from weightsync.bench.workload import Weight, Workload, llama
from weightsync.channel.store import serve
from weightsync.units import format_bytes

# The targets are stated for these.
_FRACTION, _LINK_GBPS = 0.01, 1.0


@dataclass(frozen=True, slots=True)
class _Result:
    timing: Timing
    nbytes: int
    """What all trainer ranks sent, in the median round."""
    pause_seconds: float

    @property
    def seconds(self) -> float:
        return self.timing.p50_seconds


def run(nbytes: int, changed: Sequence[float], replicas: int, link_gbps: float | None, rounds: int) -> Report:
    """Dense beside each fraction of changes, to one replica and to all. Without a link's speed, on loopback."""
    workload, results, seeds = llama(nbytes), {}, itertools.count()
    with _crew(workload, replicas, link_gbps) as crew:
        for case in (Case(count, fraction) for count in sorted({1, replicas}) for fraction in (None, *changed)):
            say(f"Timing {case}")
            crew.call(Rank.open, case, "tcp")
            played = [_play(crew, case.changed if turn else None, next(seeds)) for turn in range(WARM_UPS + rounds)]
            seconds, sent, pauses = zip(*played[WARM_UPS:], strict=True)
            results[case] = _Result(Timing(seconds), statistics.median_high(sent), statistics.median(pauses))
            crew.call(Rank.close)
    scans = {each: scan_over_memcpy(workload.nbytes // 2, each, max(rounds, 3)) for each in changed if each < 1}

    table, cases = [["Case", "p50 ms", "pause ms", "trainers sent"]], []
    for case, result in results.items():
        table.append([str(case), *milliseconds(result.seconds, result.pause_seconds), format_bytes(result.nbytes)])
        costs = {"nbytes": result.nbytes, "pause_seconds": result.pause_seconds}
        cases.append({"name": str(case)} | asdict(case) | costs | result.timing.as_json())
    link = f"{link_gbps:g} Gbit/s links" if link_gbps else "loopback"
    return Report(
        f"{workload.nbytes / 2**20:,.0f} MiB of bf16 from 2 trainer ranks to TP 2, over {link}, checked bit for bit",
        [table],
        {
            "nbytes": workload.nbytes,
            "link_gbps": link_gbps,
            "cases": cases,
            "scan_over_memcpy": {f"{fraction:g}": ratio for fraction, ratio in scans.items()},
        },
        list(_judge(results, scans, link_gbps)),
    )


def fixed_cost(ranks: int, rounds: int) -> Report:
    """`sync()` on small tensors, with every rank writing to every other."""
    workload = Workload(tuple(Weight(f"w{dim}", (4 * ranks, 4 * ranks), dim, ranks) for dim in (0, 1)))
    with _crew(workload, 1, None) as crew:
        crew.call(Rank.open, Case(1, None), "auto")
        for seed in range(WARM_UPS):
            _play(crew, None, seed)
        crew.call(Rank.step, None, WARM_UPS)
        timing = Timing(crew.call(Rank.repeat, rounds)[Member("trainer", 0)])
        crew.call(Rank.check)
    return Report(
        "sync() on small tensors, back to back, with a TCPStore",
        [
            [
                ["Ranks", "p50 ms", "p99 ms"],
                [f"{ranks} to {ranks}", *milliseconds(timing.p50_seconds, timing.p99_seconds)],
            ]
        ],
        {"ranks": ranks} | timing.as_json(),
        [Target("a sync's fixed cost, ms", 1e3 * timing.p50_seconds, "at most", 2)] if ranks == 2 else [],
    )


@contextmanager
def _crew(workload: Workload, replicas: int, link_gbps: float | None) -> Iterator[Crew[Rank]]:
    """The trainers share a host, and so do each replica's ranks."""
    with ExitStack() as stack:
        places: list[tuple[str, str] | None] = [None] * (1 + replicas)
        if link_gbps:
            switch, others = stack.enter_context(hosts.star(1 + replicas, 1000 * link_gbps))
            store = switch.call(serve, host := hosts.address(switch), 0)
            places = [(each.namespace, hosts.address(each)) for each in others]
        else:
            store = serve(host := "127.0.0.1", 0)
        ranks = range(workload.ranks)
        members = {Member("trainer", rank): places[0] for rank in ranks}
        members |= {Member("rollout", rank, each): places[1 + each] for each in range(replicas) for rank in ranks}
        address = f"{host}:{store.port}"
        yield stack.enter_context(
            Crew({each: partial(Rank, each, workload, address, at) for each, at in members.items()})
        )


def _play(crew: Crew[Rank], changed: float | None, seed: int) -> tuple[float, int, float]:
    """The seconds from the first start to the last swap's end, the trainers' bytes, and the longest pause."""
    crew.call(Rank.step, changed, seed)
    parts = {member: part for member, part in crew.call(Rank.run, soon()).items() if part}
    crew.call(Rank.check)
    end_s = max(part.end_s for member, part in parts.items() if member.side == "rollout")
    start_s = min(part.start_s for part in parts.values())
    return end_s - start_s, sum(part.nbytes for part in parts.values()), max(part.pause_s for part in parts.values())


def _judge(results: Mapping[Case, _Result], scans: Mapping[float, float], link_gbps: float | None) -> Iterator[Target]:
    dense, few, every = results[Case(1, None)], results.get(Case(1, _FRACTION)), results.get(Case(1, 1))
    if few:
        yield Target("1% changed: dense's bytes, over these", dense.nbytes / few.nbytes, "at least", 100)
        yield Target("compare and encode: speed, over memcpy's", scans[_FRACTION], "at least", 0.5)
    if few and link_gbps == _LINK_GBPS:
        yield Target("1% changed: speed, over dense's", dense.seconds / few.seconds, "at least", 25)
    if every and link_gbps == _LINK_GBPS:
        yield Target("all changed: time, over dense's", every.seconds / dense.seconds, "at most", 1.1)
    for case, result in results.items():
        if link_gbps and case.replicas > 1 and case.changed is None:
            yield Target(f"{case}: time, over one's", result.seconds / dense.seconds, "at most", 1.3)

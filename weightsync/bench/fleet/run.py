"""Runs the cases one after another, in the same processes."""

import itertools
import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial

from weightsync.bench import hosts
from weightsync.bench.crew import Crew, Member
from weightsync.bench.fleet.changes import scan_over_memcpy
from weightsync.bench.fleet.rank import Case, Rank
from weightsync.bench.fleet.report import Report, Result
from weightsync.bench.timing import NOTICE_S, WARM_UPS
from weightsync.bench.workload import Weight, Workload, llama
from weightsync.channel.store import serve

FIXED_COST_SYNCS = 200


def compare(
    nbytes: int,
    changed: Sequence[float],
    replicas: int,
    link_gbps: float | None,
    rounds: int,
    say: Callable[[str], None],
) -> Report:
    """Dense beside each fraction of changes, to one replica and to all. Without a link's speed, on loopback."""
    workload, results, seeds = llama(nbytes), {}, itertools.count()
    with _crew(workload, replicas, link_gbps) as crew:
        for case in (Case(count, fraction) for count in sorted({1, replicas}) for fraction in (None, *changed)):
            say(f"Timing {case}")
            crew.call(Rank.open, case, "tcp")
            played = [_play(crew, case.changed if turn else None, next(seeds)) for turn in range(WARM_UPS + rounds)]
            results[case] = Result(*zip(*played[WARM_UPS:], strict=True))
            crew.call(Rank.close)
    scans = {each: scan_over_memcpy(workload.nbytes // 2, each, max(rounds, 3)) for each in changed if each < 1}
    return Report(workload.nbytes, link_gbps, results, scans)


def fixed_cost(ranks: int) -> tuple[float, float]:
    """The median and the 99th percentile of `sync()` on small tensors, with every rank writing to every other."""
    workload = Workload(tuple(Weight(f"w{dim}", (4 * ranks, 4 * ranks), dim, ranks) for dim in (0, 1)))
    with _crew(workload, 1, None) as crew:
        crew.call(Rank.open, Case(1, None), "auto")
        for seed in range(WARM_UPS):
            _play(crew, None, seed)
        crew.call(Rank.step, None, WARM_UPS)
        seconds = crew.call(Rank.repeat, FIXED_COST_SYNCS)[Member("trainer", 0)]
        crew.call(Rank.check)
    return statistics.median(seconds), statistics.quantiles(seconds, n=100)[-1]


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
    parts = {member: part for member, part in crew.call(Rank.run, time.monotonic() + NOTICE_S).items() if part}
    crew.call(Rank.check)
    end_s = max(part.end_s for member, part in parts.items() if member.side == "rollout")
    start_s = min(part.start_s for part in parts.values())
    return end_s - start_s, sum(part.nbytes for part in parts.values()), max(part.pause_s for part in parts.values())

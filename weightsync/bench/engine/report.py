"""A run's figures, and the targets that they are held against."""

from collections.abc import Iterator, Sequence
from dataclasses import asdict

from weightsync.bench.engine.methods import Method
from weightsync.bench.engine.pool import Case
from weightsync.bench.engine.sender import Effort, Result
from weightsync.bench.report import Report, Table, Target

_PERCENTILES = (50, 95, 99)
_LARGE = Case(32 << 20)
_SPEEDUPS = {
    "shm_vs_memcpy": ("shm: 32 MiB writes, over memcpy", Method("memcpy", "shm"), _LARGE, 0.9),
    "tcp_vs_socket": ("tcp: 1 MiB writes, over a plain socket", Method("socket", "tcp"), Case(1 << 20), 0.85),
}


def report(effort: Effort, results: Sequence[Result], skipped: dict[str, str]) -> Report:
    speeds = {(result.method, result.case): result.bytes_per_second for result in results}
    speedups: dict[str, float | None] = dict.fromkeys(_SPEEDUPS)
    targets = []
    for key, (name, limit, case, bound) in _SPEEDUPS.items():
        if (ours := speeds.get((Method("weightsync", limit.transport), case))) and (limit, case) in speeds:
            speedups[key] = speedup = ours / speeds[limit, case]
            targets.append(Target(name, speedup, "at least", bound))
    for method, case in speeds:
        if method.kind == "weightsync" and case.pages > 1:
            speed, large = speeds[method, case], speeds.get((method, _LARGE))
            if case.page_bytes == 64 << 10 and large:
                name = f"{method.transport}: 64 KiB pages, over 32 MiB writes"
                targets.append(Target(name, speed / large, "at least", 0.9))
            if case.page_bytes == 1 << 10 and method.transport == "shm":
                targets.append(
                    Target("shm: 1 KiB pages, millions a second", speed / case.page_bytes / 1e6, "at least", 5)
                )
    return Report(
        f"Writes through pools of {effort.pool_bytes >> 20:,} MiB, checked bit for bit. Latency is a round trip.\n"
        "Over NIXL: our bandwidth over its best, and its best p50 over ours.",
        _tables(results),
        {"effort": asdict(effort), "cases": [_as_json(each, results) for each in results], "speedup": speedups},
        [*targets, *_judge_against_nixl(results)],
        skipped,
    )


def _over_nixl(result: Result, results: Sequence[Result]) -> tuple[float, float] | None:
    """How many times better than NIXL's best a result of ours is: in bandwidth, and in latency at p50."""
    wanted = ("nixl", result.method.transport, result.case)
    nixl = [each for each in results if (each.method.kind, each.method.transport, each.case) == wanted]
    if result.method.kind != "weightsync" or not nixl:
        return None
    return (
        result.bytes_per_second / max(each.bytes_per_second for each in nixl),
        min(each.latency_seconds(50) for each in nixl) / result.latency_seconds(50),
    )


def _judge_against_nixl(results: Sequence[Result]) -> Iterator[Target]:
    for transport in dict.fromkeys(result.method.transport for result in results):
        if ratios := [each for r in results if r.method.transport == transport and (each := _over_nixl(r, results))]:
            bandwidth, latency = map(min, zip(*ratios, strict=True))
            yield Target(f"{transport}: bandwidth, over NIXL's, at the worst size", bandwidth, "at least", 1)
            yield Target(f"{transport}: NIXL's p50, over ours, at the worst size", latency, "at least", 1)


def _tables(results: Sequence[Result]) -> list[Table]:
    """One for each transport."""
    tables: dict[str, Table] = {}
    for result in results:
        transport, ratios = result.method.transport, _over_nixl(result, results)
        header = [transport, "method", "GB/s", *(f"p{p} us" for p in _PERCENTILES), "over NIXL"]
        row = [str(result.case), result.method.label, f"{result.bytes_per_second / 1e9:.2f}"]
        row += [f"{1e6 * result.latency_seconds(p):,.1f}" for p in _PERCENTILES]
        tables.setdefault(transport, [header]).append([*row, "{:.2f}, {:.2f}".format(*ratios) if ratios else ""])
    return list(tables.values())


def _as_json(result: Result, results: Sequence[Result]) -> dict[str, object]:
    ratios = _over_nixl(result, results)
    return {
        "transport": result.method.transport,
        "method": result.method.label,
        **result.case._asdict(),
        "bytes_per_second": result.bytes_per_second,
        "rounds_bytes_per_second": result.rounds_bytes_per_second,
        **{f"p{p}_seconds": result.latency_seconds(p) for p in _PERCENTILES},
        "latency_samples": len(result.latencies_seconds),
        "over_nixl": {"bandwidth": ratios[0], "latency": ratios[1]} if ratios else None,
    }

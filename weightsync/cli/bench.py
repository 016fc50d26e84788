"""`weightsync bench`: weightsync against its baselines."""

import os
import re
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from weightsync.cli.output import JsonFlag, console, print_json
from weightsync.errors import UsageError
from weightsync.units import format_bytes

if TYPE_CHECKING:
    from weightsync.bench.engine.report import Report as EngineReport
    from weightsync.bench.sync import Report
    from weightsync.bench.target import Target

bench = typer.Typer(no_args_is_help=True, rich_markup_mode=None, help="Measure weightsync against its baselines.")

_PARTS = ("methods", "tensors", "footprint")
_SIZES, _PAGES = "64K,256K,1M,4M,32M", "1K,4K,16K,64K"


def _one_transport(name: str) -> str:
    from weightsync.engine import TRANSPORTS

    if name not in ("auto", *TRANSPORTS):
        raise UsageError(f"--transport: cannot read {name!r}; give auto, {', '.join(TRANSPORTS)}")
    return name


OneTransport = Annotated[str, typer.Option(callback=_one_transport, help="auto, shm, tcp, verbs or efa.")]


@bench.command()
def sync(
    size_mib: Annotated[int, typer.Option(min=1, help="The model's size. All methods need 16 times as much.")] = 1024,
    rounds: Annotated[int, typer.Option(min=1, help="Timed rounds of each method, after two to warm up.")] = 5,
    methods: Annotated[
        str,
        typer.Option(
            help="Some of memcpy,shm,flip,verify,nixl,ray,gloo,sockets,tcp,nixl-tcp. Missing ones are skipped."
        ),
    ] = "all",
    parts: Annotated[
        str, typer.Option(help="Some of methods (side by side), tensors (many small ones), footprint (memory, idle).")
    ] = "all",
    device: Annotated[
        str | None, typer.Option(help="cuda or cpu: keep all weights there, and time only shm beside one plain copy.")
    ] = None,
    changed: Annotated[
        str | None, typer.Option(help="Time deltas beside dense, with these fractions changed, like 0.01,1.")
    ] = None,
    link_gbps: Annotated[
        float | None, typer.Option(min=0.001, max=1000, help="Put each host on a link of this speed.")
    ] = None,
    replicas: Annotated[int, typer.Option(min=1, max=64, help="Time this many beside one.")] = 1,
    plot: Annotated[Path | None, typer.Option(help="Draw those cases into this .png, .svg or .pdf file.")] = None,
    ranks: Annotated[
        int | None, typer.Option(min=1, max=64, help="Time only the fixed cost, with this many ranks on each side.")
    ] = None,
    as_json: JsonFlag = False,
) -> None:
    """Time a sync from two trainer ranks to one TP 2 replica by every method, and check each result bit for bit.

    With --changed, --link-gbps or --replicas, time weightsync over tcp against itself instead.
    """
    is_fleet = (changed, link_gbps, replicas, plot) != (None, None, 1, None)
    if sum((is_fleet, ranks is not None, (methods, parts, device) != ("all", "all", None))) > 1:
        raise UsageError(
            "these are three benchmarks, so give options of only one: --methods, --parts and --device; "
            "--changed, --link-gbps, --replicas and --plot; or --ranks"
        )
    if is_fleet:
        return _fleet(size_mib << 20, rounds, _fractions(changed), replicas, link_gbps, plot, as_json)
    if ranks:
        return _fixed_cost(ranks, as_json)

    from weightsync.bench.methods import METHODS

    names, chosen = _choose("--methods", methods, METHODS), _choose("--parts", parts, _PARTS)

    if device not in (None, "cpu", "cuda"):
        raise UsageError(f"--device: cannot read {device!r}; give cuda or cpu (CUDA_VISIBLE_DEVICES chooses a GPU)")
    if device and (methods, parts) != ("all", "all"):
        raise UsageError("--device has its own methods; leave out --methods and --parts")

    from weightsync.bench.sync import run, run_on

    nbytes, say = size_mib << 20, console(stderr=True).print
    report = run_on(device, nbytes, rounds, say) if device else run(names, chosen, nbytes, rounds, say)
    if as_json:
        print_json(report.as_json())
    else:
        _print_sync(report)
    return None


def _fleet(
    nbytes: int, rounds: int, changed: list[float], replicas: int, gbps: float | None, plot: Path | None, as_json: bool
) -> None:
    os.environ.setdefault("TORCH_CPP_LOG_LEVEL", "ERROR")  # Torch would warn of each address that has no name.
    if plot:
        from weightsync.bench.fleet.plot import draw
        from weightsync.dryrun.plot import check_path

        check_path(plot)
    from weightsync.bench.fleet.run import compare

    report = compare(nbytes, changed, replicas, gbps, rounds, console(stderr=True).print)
    if as_json:
        print_json(report.as_json())
    else:
        rows = [
            [str(case), f"{1e3 * each.seconds:,.1f}", format_bytes(each.nbytes), f"{1e3 * each.pause_seconds:,.1f}"]
            for case, each in report.results.items()
        ]
        table = [["Case", "median ms", "trainers sent", "pause ms"], *rows]
        _print(f"{report.title}, checked bit for bit", [table], report.targets, {})
    if plot:
        draw(report).savefig(plot, dpi=150, metadata={"Date": None} if plot.suffix == ".svg" else None)


def _fixed_cost(ranks: int, as_json: bool) -> None:
    from weightsync.bench.fleet.run import fixed_cost
    from weightsync.bench.target import Target

    median_s, p99_s = fixed_cost(ranks)
    targets = [Target("a sync's fixed cost, ms", 1e3 * median_s, "at most", 2)] if ranks == 2 else []
    if as_json:
        print_json({"ranks": ranks, "median_seconds": median_s, "p99_seconds": p99_s})
    else:
        table = [
            ["Ranks", "median ms", "p99 ms"],
            [f"{ranks} to {ranks}", f"{1e3 * median_s:.2f}", f"{1e3 * p99_s:.2f}"],
        ]
        _print("sync() on small tensors, back to back, with a TCPStore", [table], targets, {})


def _fractions(text: str | None) -> list[float]:
    with suppress(ValueError):
        fractions = sorted(set(map(float, text.split(",")))) if text is not None else []
        if all(0 < fraction <= 1 for fraction in fractions):
            return fractions
    raise UsageError(f"--changed: cannot read {text!r}; give fractions above 0 and up to 1, like 0.01,1")


@bench.command()
def engine(
    transport: Annotated[str, typer.Option(help="Some of shm,verbs,efa,tcp. `all` is those that work.")] = "all",
    methods: Annotated[str, typer.Option(help="Some of weightsync,nixl,memcpy,socket.")] = "all",
    sizes: Annotated[str | None, typer.Option(help=f"Single writes. Default: {_SIZES}, or none with --pages.")] = None,
    pages: Annotated[str | None, typer.Option(help=f"Page sizes. Default: {_PAGES}, or none with --sizes.")] = None,
    pages_per_write: Annotated[int, typer.Option(min=2)] = 256,
    rounds: Annotated[int, typer.Option(min=1, help="Turns of each method, for bandwidth and for latency.")] = 5,
    seconds: Annotated[float, typer.Option(min=0, max=60, help="How long a turn should last.")] = 0.1,
    depth: Annotated[int, typer.Option(min=1, max=1024, help="Writes in flight, for bandwidth.")] = 16,
    pool_mib: Annotated[int, typer.Option(min=1, help="What the writes cycle through, well above the cache.")] = 512,
    listen: Annotated[str | None, typer.Option(metavar="ADDRESS[:PORT]", help="Receive for one --peer.")] = None,
    peer: Annotated[str | None, typer.Option(metavar="ADDRESS:PORT", help="Write to the host that listens.")] = None,
    rails: Annotated[str | None, typer.Option(help="Compare numbers of rate-limited veth rails, like 1,2,4.")] = None,
    rail_mbit: Annotated[int, typer.Option(min=1, help="The limit on each of --rails, in Mbit/s.")] = 1000,
    markdown: Annotated[bool, typer.Option("--markdown", help="Print the tables as Markdown.")] = False,
    as_json: JsonFlag = False,
) -> None:
    """Time single and paged writes on each transport, beside NIXL, memcpy and a plain socket, and check every byte."""
    from weightsync.bench.engine import rails as veth
    from weightsync.bench.engine import run
    from weightsync.bench.engine.methods import KINDS
    from weightsync.bench.engine.pool import Case
    from weightsync.bench.engine.sender import Effort
    from weightsync.engine import TRANSPORTS
    from weightsync.engine.topology import MAX_RAILS

    if sum(mode is not None for mode in (listen, peer, rails)) > 1:
        raise UsageError("give only one of --listen, --peer and --rails")
    say = partial(console(stderr=True).print, soft_wrap=True)
    if listen is not None:
        run.listen(listen, say)
        return
    if sizes is None and pages is None:
        sizes, pages = (_SIZES, _PAGES) if rails is None else ("32M", None)
    cases = [Case(size) for size in _sizes("--sizes", sizes)]
    cases += [Case(size, pages_per_write) for size in _sizes("--pages", pages)]
    if rails is None:
        if (largest := max(cases, key=lambda case: case.nbytes)).nbytes > pool_mib << 20:
            raise UsageError(f"--pool-mib: a write of {largest} does not fit in {pool_mib} MiB; raise it")
        transports = [] if transport == "all" else _choose("--transport", transport, TRANSPORTS)
        kinds, effort = _choose("--methods", methods, KINDS), Effort(pool_mib << 20, rounds, seconds, depth)
        with _libraries_on_stderr():
            report = run.run(peer, transports, kinds, cases, effort, say)
        if not report.results and not report.skipped:
            raise UsageError(
                "--methods: none has such writes; memcpy is for shm, socket for tcp, and neither has pages"
            )
    else:
        if len(cases) > 1:
            raise UsageError("--rails times one shape of write; give one size in --sizes or --pages")
        counts = [int(count) for count in _choose("--rails", rails, [str(n + 1) for n in range(MAX_RAILS)])]
        say(f"Timing {cases[0]} over rails of {rail_mbit:,} Mbit/s")
        # One write at a time, so that only striping can use several rails. The cache does not matter at these rates.
        report = veth.run(counts, rail_mbit, cases[0], Effort(-(-cases[0].nbytes >> 20) << 20, rounds, seconds, 1))
    if as_json:
        print_json(report.as_json())
    else:
        _print_engine(report, markdown)


@bench.command()
def fp8(
    rows: Annotated[int, typer.Option(min=128, help="Of the weight, which should be well above the cache.")] = 18432,
    columns: Annotated[int, typer.Option(min=128)] = 7168,
    rounds: Annotated[int, typer.Option(min=1, help="Timed rounds of each method, after one to warm up.")] = 5,
    as_json: JsonFlag = False,
) -> None:
    """Time quantising one weight to block FP8 on one core, beside the same in torch ops, and check every bit."""
    if rows % 128 or columns % 128:
        raise UsageError(f"--rows and --columns: {rows} by {columns} is not whole blocks; give multiples of 128")

    from weightsync.bench.fp8 import run

    report = run(rows, columns, rounds)
    if as_json:
        print_json(report.as_json())
        return
    tables = [[[f"From {dtype}", "best ms", "median ms", "over torch"]] for dtype in report.timings]
    for table, (dtype, timings) in zip(tables, report.timings.items(), strict=True):
        for method, timing in timings.items():
            times = (f"{1e3 * seconds:,.1f}" for seconds in (timing.best_seconds, timing.median_seconds))
            table.append([method, *times, f"{report.over_torch(dtype, method):.2f}"])
    _print(
        f"A weight of {rows:,} by {columns:,} to block FP8 on one core, checked bit for bit", tables, report.targets, {}
    )


def _choose(flag: str, text: str, known: Collection[str]) -> list[str]:
    given = {name.strip() for name in text.lower().split(",")}
    if unknown := sorted(given - {"all", *known}):
        raise UsageError(f"{flag}: cannot read {unknown[0]!r}; give `all`, or some of {','.join(known)}")
    return [name for name in known if given & {"all", name}]


def _sizes(flag: str, text: str | None) -> list[int]:
    sizes = []
    for word in () if text is None else text.split(","):
        if not (match := re.fullmatch(r"([1-9][0-9]{0,8}) ?([km])(ib)?", word.strip().lower())):
            raise UsageError(f"{flag}: cannot read {word!r}; give sizes in KiB or MiB, like 64K,1M")
        sizes.append(int(match[1]) << (10 if match[2] == "k" else 20))
    return sorted(set(sizes))


@contextmanager
def _libraries_on_stderr() -> Iterator[None]:
    """UCX logs to stdout, which is for the report."""
    saved = os.dup(1)
    os.dup2(2, 1)
    try:
        yield
    finally:
        os.dup2(saved, 1)
        os.close(saved)


def _print_sync(report: "Report") -> None:
    times = [["Method", "tensors", "best ms", "median ms"]]
    for trial, timing in report.timings.items():
        seconds = (timing.best_seconds, timing.median_seconds)
        times.append([trial.method.label, f"{len(trial.workload.weights):,}", *(f"{1e3 * s:,.2f}" for s in seconds)])
    title = f"{format_bytes(report.nbytes)} of bf16, from 2 trainer ranks to one TP 2 replica, checked bit for bit"
    _print(title, [times], report.targets, report.skipped)


def _print_engine(report: "EngineReport", markdown: bool) -> None:
    from weightsync.bench.engine.report import PERCENTILES

    if report.rail_mbit:
        rails = [["Rails", "MB/s", "of their limit"]]
        for result in report.results:
            count, speed = result.method.rails, result.bytes_per_second / 1e6
            rails.append([str(count), f"{speed:,.1f}", f"{8 * speed / (count * report.rail_mbit):.0%}"])
        title = f"Writes of {report.results[0].case} over veth rails of {report.rail_mbit:,} Mbit/s each"
        _print(f"{title}, checked byte for byte", [rails], report.targets, report.skipped, markdown)
        return
    tables: dict[str, list[list[str]]] = {}
    for result in report.results:
        transport, ratios = result.method.transport, report.over_nixl(result)
        header = [transport, "method", "GB/s", *(f"p{p} us" for p in PERCENTILES), "over NIXL"]
        row = [str(result.case), result.method.label, f"{result.bytes_per_second / 1e9:.2f}"]
        row += [f"{1e6 * result.latency_seconds(p):,.1f}" for p in PERCENTILES]
        tables.setdefault(transport, [header]).append([*row, "{:.2f}, {:.2f}".format(*ratios) if ratios else ""])
    title = (
        f"Writes through pools of {report.effort.pool_bytes >> 20:,} MiB, checked byte for byte. Latency is a round "
        "trip.\nOver NIXL: our bandwidth over its best, and its best p50 over ours."
    )
    _print(title, list(tables.values()), report.targets, report.skipped, markdown)


def _print(
    title: str, tables: list[list[list[str]]], targets: list["Target"], skipped: dict[str, str], markdown: bool = False
) -> None:
    """A table's first row is its header."""
    from rich.table import Column, Table

    verdicts = [["Target", "measured", "bound", ""]] + [
        [
            target.name,
            f"{target.measured:.3g}",
            f"{target.relation} {target.bound:g}",
            "met" if target.met else "MISSED",
        ]
        for target in targets
    ]
    out = console()
    out.print(title, soft_wrap=True)
    for header, *rows in (table for table in [*tables, verdicts] if len(table) > 1):
        if markdown:
            lines = [f"| {' | '.join(row)} |" for row in (header, *rows)]
            out.print("", lines[0], "|---|" + "--:|" * (len(header) - 1), *lines[1:], sep="\n", soft_wrap=True)
            continue
        table = Table(header[0], *(Column(name, justify="right") for name in header[1:]), box=None, pad_edge=False)
        for row in rows:
            table.add_row(*row)
        out.print("", table)
    for name, reason in skipped.items():
        out.print(f"Skipped {name}: {reason}", soft_wrap=True)

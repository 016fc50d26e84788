"""`weightsync bench`: weightsync against its baselines, on this machine."""

from collections.abc import Collection
from typing import TYPE_CHECKING, Annotated

import typer

from weightsync.cli.output import JsonFlag, console, format_bytes, print_json
from weightsync.errors import UsageError

if TYPE_CHECKING:
    from weightsync.bench.sync import Report

bench = typer.Typer(no_args_is_help=True, rich_markup_mode=None, help="Measure weightsync against its baselines.")

_PARTS = ("methods", "tensors", "footprint")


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
    as_json: JsonFlag = False,
) -> None:
    """Time a sync from two trainer ranks to one TP 2 replica by every method, and check each result bit for bit."""
    from weightsync.bench.methods import METHODS

    names, chosen = _choose("--methods", methods, METHODS), _choose("--parts", parts, _PARTS)

    from weightsync.bench.sync import run

    report = run(names, chosen, size_mib << 20, rounds, say=console(stderr=True).print)
    if as_json:
        print_json(report.as_json())
    else:
        _print(report)


def _choose(flag: str, text: str, known: Collection[str]) -> list[str]:
    given = {name.strip() for name in text.lower().split(",")}
    if unknown := sorted(given - {"all", *known}):
        raise UsageError(f"{flag}: cannot read {unknown[0]!r}; give `all`, or some of {','.join(known)}")
    return [name for name in known if given & {"all", name}]


def _print(report: "Report") -> None:
    from rich.table import Column, Table

    def table(first: str, *numbers: str) -> Table:
        return Table(first, *(Column(name, justify="right") for name in numbers), box=None, pad_edge=False)

    times = table("Method", "tensors", "best ms", "median ms")
    for trial, timing in report.timings.items():
        seconds = (timing.best_seconds, timing.median_seconds)
        times.add_row(trial.method.label, f"{len(trial.workload.weights):,}", *(f"{1e3 * s:,.2f}" for s in seconds))
    targets = table("Target", "measured", "bound", "")
    for target in report.targets:
        verdict = "met" if target.met else "MISSED"
        targets.add_row(target.name, f"{target.measured:.3g}", f"{target.relation} {target.bound:g}", verdict)

    out = console()
    out.print(f"{format_bytes(report.nbytes)} of bf16, from 2 trainer ranks to one TP 2 replica, checked bit for bit")
    for section in (times, targets):
        if section.row_count:
            out.print("", section)
    for name, reason in report.skipped.items():
        out.print(f"Skipped {name}: {reason}", soft_wrap=True)

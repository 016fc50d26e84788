"""`weightsync bench archive`."""

import os
from typing import Annotated

import typer

from weightsync.cli.bench import _choose, _print
from weightsync.cli.output import JsonFlag, console, print_json
from weightsync.units import format_bytes


def archive(
    size_mib: Annotated[
        int, typer.Option(min=1, help="The model's size. It needs 8 times as much memory, and as much in TMPDIR.")
    ] = 1024,
    rounds: Annotated[int, typer.Option(min=1, help="Timed rounds of each case, after some to warm up.")] = 5,
    parts: Annotated[str, typer.Option(help="Some of disk,peers,s3,sync. What cannot run here is skipped.")] = "all",
    as_json: JsonFlag = False,
) -> None:
    """Time loads from the disk, from peers and from S3, and a sync while archiving. Check each load bit for bit."""
    chosen = _choose("--parts", parts, ("disk", "peers", "s3", "sync"))
    os.environ.setdefault("TORCH_CPP_LOG_LEVEL", "ERROR")  # Torch would warn of each address that has no name.

    from weightsync.bench.archive.report import LABELS, LAYOUTS
    from weightsync.bench.archive.run import run

    report = run(chosen, size_mib << 20, rounds, console(stderr=True).print)
    if as_json:
        print_json(report.as_json())
        return
    times = [["Case", "best ms", "median ms"]]
    for case, median_s in report.medians.items():
        times.append([LABELS[case], *(f"{1e3 * s:,.1f}" for s in (min(report.rounds_seconds[case]), median_s))])
    fetched = [[LAYOUTS[layout], f"{ratio:.3f}"] for layout, ratio in report.fetched.items()]
    overlapped = [[LABELS[case], f"{count} of {rounds}"] for case, count in report.overlapped.items()]
    tables = [times, [["From S3", "bytes, over its own"], *fetched], [["Case", "met an upload"], *overlapped]]
    _print(f"{format_bytes(report.nbytes)} of bf16, checked bit for bit", tables, report.targets, report.skipped)

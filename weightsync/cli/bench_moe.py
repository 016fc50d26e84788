"""`weightsync bench moe`."""

import re
from typing import Annotated

import typer

from weightsync.cli.bench import OneTransport, _print
from weightsync.cli.output import JsonFlag, console, print_json
from weightsync.errors import UsageError


def moe(
    tokens: Annotated[str, typer.Option(help="On each rank. Each number is timed by itself.")] = "128,4096",
    ranks: Annotated[int, typer.Option(min=2, max=256, help="Processes, a power of two. Give each a core.")] = 2,
    rounds: Annotated[
        int | None, typer.Option(min=1, help="Timed rounds of each method. By default 40 to 500, by the size.")
    ] = None,
    transport: OneTransport = "auto",
    as_json: JsonFlag = False,
) -> None:
    """Time dispatch and combine for 256 experts, top 8 and hidden size 7168, beside gloo. Check each round."""
    if not re.fullmatch(r"[1-9][0-9]{0,6}(,[1-9][0-9]{0,6})*", tokens):
        raise UsageError(f"--tokens: cannot read {tokens!r}; give positive numbers, like 128,4096")
    if ranks & (ranks - 1):
        raise UsageError(f"--ranks: 256 experts cannot be shared evenly among {ranks}; give a power of two")

    from weightsync.bench.moe.run import run

    report = run(ranks, [int(each) for each in tokens.split(",")], rounds, transport, console(stderr=True).print)
    if as_json:
        print_json(report.as_json())
        return
    steps = ("dispatch", "combine", "both")
    table = [["Tokens", "", *(f"{step}\n{share}" for step in steps for share in ("p50", "p99"))]]
    for case in report.cases:
        for method, times in case.times.items():
            table.append([f"{case.tokens:,}", method, *(ms for step in steps for ms in times[step].as_milliseconds())])
    title = f"Milliseconds for {ranks} ranks on {report.cases[0].transport}, in bf16. Every round's sums were exact."
    _print(title, [table], report.targets, {})

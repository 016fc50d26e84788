"""`weightsync bench kv`."""

from typing import Annotated

import typer

from weightsync.cli.bench import OneTransport, _print
from weightsync.cli.output import JsonFlag, console, print_json


def kv(
    pages: Annotated[int, typer.Option(min=1, help="Of the request, in each layer's K and V. 16 tokens each.")] = 128,
    layers: Annotated[int, typer.Option(min=1, max=1024, help="Of the model.")] = 32,
    rounds: Annotated[int, typer.Option(min=1, help="Timed rounds of each method, after two to warm up.")] = 100,
    transport: OneTransport = "auto",
    as_json: JsonFlag = False,
) -> None:
    """Time one request's KV cache, in scattered pages of 32 KiB, beside gloo and memcpy. Check each round."""
    from weightsync.bench.kv.ends import Workload
    from weightsync.bench.kv.run import run

    report = run(Workload(layers, pages), rounds, transport, console(stderr=True).print)
    if as_json:
        print_json(report.as_json())
        return
    nbytes, table = report.workload.nbytes, [["Method", "p50 ms", "p99 ms", "GB/s"]]
    for method, latency in report.times.items():
        table.append([method, *latency.as_milliseconds(), f"{nbytes / latency.p50_seconds / 1e9:.2f}"])
    title = f"One request of {nbytes / 2**20:,g} MiB in scattered pages, on {report.transport}. Every byte was checked."
    _print(title, [table], report.targets, {})

"""`weightsync bench vllm`."""

from typing import Annotated

import typer

from weightsync.cli.bench import _print
from weightsync.cli.output import JsonFlag, print_json
from weightsync.units import format_bytes


def vllm(
    model: Annotated[str, typer.Option(help="A hub id or a folder.")] = "HuggingFaceTB/SmolLM2-135M-Instruct",
    rounds: Annotated[int, typer.Option(min=1, help="Timed updates by each method, after one to warm up.")] = 5,
    link_mbit: Annotated[int, typer.Option(min=0, help="The link's limit, in Mbit/s. 0 leaves the link out.")] = 1000,
    as_json: JsonFlag = False,
) -> None:
    """Time how long an update pauses vLLM, beside its own reload, on one host and over a slow link. Check each."""
    from weightsync.rollout.vllm import local

    local.require("this benchmark")

    from weightsync.bench.vllm.report import FAR, FAR_INPLACE, NEAR, RELOAD
    from weightsync.bench.vllm.run import run

    report = run(model, rounds, link_mbit)
    if as_json:
        print_json({"model": model} | report.as_json())
        return
    labels = {
        RELOAD: "vLLM's reload",
        NEAR: "one host",
        FAR: f"{link_mbit:,} Mbit/s",
        FAR_INPLACE: f"{link_mbit:,} Mbit/s, inplace",
    }
    table = [["Update", "through", "bytes", "pause ms", "total ms"]]
    for method, label in labels.items():
        if updates := report.updates.get(method):
            times = (
                f"{1e3 * seconds:,.1f}" for seconds in (report.pause_seconds(method), report.total_seconds(method))
            )
            table.append([label, updates[0].transport, format_bytes(updates[0].nbytes), *times])
    title = (
        f"{model} in bf16, into an idle vLLM {report.vllm} on {report.device}: medians. "
        "After each update, its log-probabilities equalled those of a cold start."
    )
    _print(title, [table], report.targets, {})

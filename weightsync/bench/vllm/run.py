"""Fetches the model while the network can still be reached, and runs the engine's process."""

import os
import subprocess
import sys
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

from pydantic import TypeAdapter

from weightsync.bench import hosts
from weightsync.bench.errors import BenchError
from weightsync.bench.report import Report
from weightsync.bench.vllm.report import Settings
from weightsync.errors import UsageError, WeightSyncError
from weightsync.models import download, locate


def run(model: str, rounds: int, link_gbps: float) -> Report:
    settings = Settings(model, str(_fetch(model)), rounds, link_gbps)
    if not link_gbps:
        return _finish(_start(settings))
    with ExitStack() as stack:
        try:
            _, (near, far) = stack.enter_context(hosts.star(2, 1000 * link_gbps))
        except BenchError as error:
            raise BenchError(f"{error}; or leave the link out, with --link-gbps 0") from None
        return _finish(near.call(_start, replace(settings, address=hosts.address(near), far_host=far.namespace)))


def _start(settings: Settings) -> "subprocess.Popen[str]":
    environment = {name: value for name, value in os.environ.items() if name != "WEIGHTSYNC_NICS"}
    environment.pop("WEIGHTSYNC_HOST", None)  # Each process finds its address on its way to the store.
    environment |= {"GLOO_SOCKET_IFNAME": "lo", "HF_HUB_OFFLINE": "1"}
    command = [sys.executable, "-m", __name__, TypeAdapter(Settings).dump_json(settings).decode()]
    return subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, text=True)


def _finish(engine: "subprocess.Popen[str]") -> Report:
    with engine:
        answer, _ = engine.communicate()
    if engine.returncode:
        raise BenchError(answer.strip() or f"the engine's process ended with status {engine.returncode}")
    return TypeAdapter(Report).validate_json(answer)


def _fetch(model: str) -> Path:
    folder = Path(locate(model))
    if not folder.is_absolute():
        folder = download(model, ["*.json", "*.safetensors"])
    if not ((folder / "config.json").exists() and any(folder.glob("*.safetensors"))):
        raise UsageError(f"--model: {folder} is no folder with a config.json and safetensors; give one, or a hub id")
    return folder


if __name__ == "__main__":  # The trainers' processes import this module again, and so it leaves vLLM until here.
    with os.fdopen(os.dup(1), "w") as answer:
        os.dup2(2, 1)  # Libraries log to stdout, which is for the report.
        try:
            from weightsync.bench.vllm.engine import measure

            report = measure(TypeAdapter(Settings).validate_json(sys.argv[1]))
        except (WeightSyncError, KeyboardInterrupt) as error:
            print(error, file=answer)
            sys.exit(1)
        print(TypeAdapter(Report).dump_json(report).decode(), file=answer)

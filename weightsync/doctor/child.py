"""Calls functions in child processes, which may crash or block without harm. Arguments and results travel as JSON."""

import dataclasses
import json
import math
import os
import signal
import subprocess
import sys
import time
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from importlib import import_module
from typing import IO, Any, NamedTuple

from weightsync._native.mapping import memfd
from weightsync.errors import WeightSyncError

_AT_ONCE = 4
_DYING_S = 1.0  # A process that is stuck in a driver outlives SIGKILL, and is left behind.


class Call(NamedTuple):
    function: str  # "module:name"
    args: Sequence[object]


class Outcome(NamedTuple):
    value: Any = None
    error: str = ""


def run_all(calls: Sequence[Call], timeout_s: float) -> list[Outcome]:
    outcomes = []
    for start in range(0, len(calls), _AT_ONCE):
        batch = calls[start : start + _AT_ONCE]
        try:
            with ExitStack() as stack:
                children = [_Child(stack, call, timeout_s) for call in batch]
                outcomes += [child.outcome() for child in children]
        except OSError as error:
            message = f"cannot start a process: {error.strerror}; raise `ulimit -n` and `ulimit -u`, or free memory"
            outcomes += [Outcome(error=message)] * len(batch)
    return outcomes


class _Child:
    def __init__(self, stack: ExitStack, call: Call, timeout_s: float) -> None:
        self._timeout_s, self._deadline = timeout_s, time.monotonic() + timeout_s
        # Unlike a pipe, a file in memory never fills up. Unlike a temporary file, it needs no writable folder.
        self._answer, self._noise = (stack.enter_context(os.fdopen(memfd("doctor"), "rb")) for _ in range(2))
        # -P keeps the working directory off the path, where a folder could shadow the package.
        command = [sys.executable, "-P", "-c", f"from {__name__} import serve; serve()", json.dumps([*call, timeout_s])]
        self._process = subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=self._answer, stderr=self._noise)
        stack.callback(self._end)

    def outcome(self) -> Outcome:
        try:
            status = self._process.wait(max(self._deadline - time.monotonic(), 0))
        except subprocess.TimeoutExpired:
            return Outcome(error=f"the check was still running after {self._timeout_s:g} s")
        with suppress(ValueError):
            return Outcome(*json.loads(_text(self._answer)))
        how = f"crashed ({signal.strsignal(-status)})" if status < 0 else f"exited with status {status}"
        return Outcome(error=": ".join([f"the check {how}", *_text(self._noise).strip().splitlines()[-1:]]))

    def _end(self) -> None:
        self._process.kill()
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(_DYING_S)


def _text(file: IO[bytes]) -> str:
    file.seek(0)
    return file.read().decode(errors="replace")


def serve() -> None:
    """The child's side."""
    function, args, timeout_s = json.loads(sys.argv[1])
    signal.alarm(math.ceil(timeout_s) + 10)  # In case the parent is killed.
    os.environ["OPENBLAS_NUM_THREADS"] = "1"  # Or numpy starts a thread for each core, in every child.
    with os.fdopen(os.dup(1), "w") as answer:
        os.dup2(2, 1)  # Libraries print.
        module, name = function.split(":")
        try:
            outcome = Outcome(getattr(import_module(module), name)(*args))
        except WeightSyncError as error:
            outcome = Outcome(error=str(error))
        except Exception as error:
            outcome = Outcome(error=f"{type(error).__name__}: {error}")
        json.dump(outcome, answer, default=dataclasses.asdict)

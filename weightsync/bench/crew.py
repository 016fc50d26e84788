"""Trainer and rollout processes, which all do what they are told at once."""

import multiprocessing
import os
import signal
import tempfile
import threading
import time
import traceback
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import partial
from multiprocessing.connection import Connection, wait
from pathlib import Path
from typing import Any, Concatenate, Generic, NamedTuple, ParamSpec, Protocol, Self, TypeVar

import torch

from weightsync.bench.errors import BenchError
from weightsync.bench.workload import Side
from weightsync.errors import SyncTimeout, WeightSyncError

P = ParamSpec("P")
T = TypeVar("T")

TIMEOUT_S = 300.0
_ENVIRONMENT = {"GLOO_SOCKET_IFNAME": "lo", "UCX_NET_DEVICES": "lo", "WEIGHTSYNC_HOST": "127.0.0.1"}


class Closable(Protocol):
    def close(self) -> None: ...


Rank = TypeVar("Rank", bound=Closable)


class Member(NamedTuple):
    side: Side
    rank: int
    replica: int = 0

    def __str__(self) -> str:
        return f"{self.side} {self.rank}" + (f" of replica {self.replica}" if self.replica else "")


class Crew(Generic[Rank]):
    def __init__(self, makers: Mapping[Member, Callable[[], Rank]]) -> None:
        context = multiprocessing.get_context("forkserver")
        context.set_forkserver_preload([__name__])  # So torch is imported once, and not by every process.
        environment = {**os.environ, **_ENVIRONMENT}
        self._pipes: dict[Connection, Member] = {}
        self._processes = []
        for member, make in makers.items():
            ours, theirs = context.Pipe()
            process = context.Process(target=_serve, args=(theirs, make, environment), daemon=True)
            process.start()
            theirs.close()
            self._pipes[ours] = member
            self._processes.append(process)

    def call(self, method: Callable[Concatenate[Rank, P], T], *args: P.args, **kwargs: P.kwargs) -> dict[Member, T]:
        """Each rank's result."""
        self.tell(method, *args, **kwargs)
        return self.answers()

    def tell(self, method: Callable[Concatenate[Rank, P], object], *args: P.args, **kwargs: P.kwargs) -> None:
        for pipe in self._pipes:
            with suppress(ConnectionError):  # Reported in place of the answer.
                pipe.send((method, args, kwargs))

    def answers(self) -> dict[Member, Any]:
        """The first failure raises at once, since the others may be waiting for that rank."""
        deadline = time.monotonic() + TIMEOUT_S
        waiting, results = dict(self._pipes), {}
        while waiting:
            ready = wait(list(waiting), deadline - time.monotonic())
            if not ready:
                raise SyncTimeout(f"no answer from {', '.join(map(str, waiting.values()))} in {TIMEOUT_S:g} s")
            pipe = next(pipe for pipe in waiting if pipe in ready)
            member = waiting.pop(pipe)
            try:
                results[member], failure = pipe.recv()
            except (EOFError, ConnectionError):
                raise BenchError(f"{member} died; if memory ran out, choose a smaller size") from None
            if failure:
                raise BenchError(f"{member} failed: {failure}")
        return results

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error: type[BaseException] | None, *_: object) -> None:
        try:
            if error is None:
                self.call(_close)
        finally:
            for process in self._processes:
                process.kill()
            for process, pipe in zip(self._processes, self._pipes, strict=True):
                process.join()
                pipe.close()


@contextmanager
def scratch() -> Iterator[Path]:
    with tempfile.TemporaryDirectory(prefix="weightsync-bench-") as folder:
        yield Path(folder)


@contextmanager
def with_file_store(makers: Mapping[Member, Callable[[str], Rank]]) -> Iterator[Crew[Rank]]:
    """A crew whose makers are given the path of one `FileStore`."""
    with scratch() as folder, Crew({who: partial(make, f"{folder}/store") for who, make in makers.items()}) as crew:
        yield crew


def _close(rank: Closable) -> None:
    rank.close()


def _serve(pipe: Connection, make: Callable[[], Closable], environment: dict[str, str]) -> None:
    os.environ.update(environment)
    os.dup2(2, 1)  # Libraries log to stdout, which is for the report.
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # The parent answers Ctrl-C.
    threading.Thread(target=_exit_with_parent, daemon=True).start()
    torch.set_num_threads(1)  # The ranks are parallel enough, and OpenMP's idle threads spin.
    try:
        rank = make()
    except Exception as error:
        pipe.send((None, _describe(error)))  # The answer to the first order.
        return
    with suppress(EOFError):
        while True:
            method, args, kwargs = pipe.recv()
            try:
                pipe.send((method(rank, *args, **kwargs), None))
            except Exception as error:
                pipe.send((None, _describe(error)))


def _describe(error: Exception) -> str:
    return str(error) if isinstance(error, WeightSyncError) else traceback.format_exc()


def _exit_with_parent() -> None:
    parent = multiprocessing.parent_process()
    assert parent is not None
    parent.join()
    os._exit(1)

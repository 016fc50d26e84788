"""A trainer's process. It holds a checkpoint's tensors in its own memory, and sends all of them when told."""

import multiprocessing
import signal
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

from weightsync.bench import hosts
from weightsync.bench.errors import BenchError

TIMEOUT_S = 600.0


class Trainer:
    """Each order is a method of `_Process`, and has one answer."""

    def __init__(self, pipe: Connection) -> None:
        self._pipe = pipe

    def tell(self, method: str, *arguments: object) -> None:
        with suppress(ConnectionError):  # Reported in place of the answer.
            self._pipe.send((method, arguments))

    def answer(self) -> Any:
        try:
            if not self._pipe.poll(TIMEOUT_S):
                raise BenchError(f"no answer from the trainer in {TIMEOUT_S:g} s")
            return self._pipe.recv()
        except (EOFError, ConnectionError):
            raise BenchError("the trainer died; if it left no error above, memory may have run out") from None

    def ask(self, method: str, *arguments: object) -> Any:
        self.tell(method, *arguments)
        return self.answer()


@contextmanager
def started() -> Iterator[Trainer]:
    ours, theirs = multiprocessing.Pipe()
    with theirs:
        command = [sys.executable, "-m", __name__, str(theirs.fileno())]
        process = subprocess.Popen(command, pass_fds=[theirs.fileno()], stdin=subprocess.DEVNULL)
    with ours, process:
        try:
            yield Trainer(ours)
        finally:
            process.kill()


class _Process:
    def __init__(self) -> None:
        self._sender: Any = None

    def move(self, namespace: str) -> None:
        hosts.enter(namespace)

    def join(self, folder: Path, device: str, store: str, channel: str) -> None:
        from safetensors.torch import load_file

        from weightsync.trainers.sender import Sender

        if self._sender:
            self._sender.close()
        weights: dict[str, Any] = {}
        for path in sorted(folder.glob("*.safetensors")):
            weights |= {name: tensor.to(device, copy=True) for name, tensor in load_file(path).items()}
        self._sender = Sender(weights, channel, store=store, delta=False, timeout=TIMEOUT_S)

    def sync(self) -> tuple[float, int, str]:
        """When it began, by the clock that all processes share; the bytes sent; and what carried them."""
        start = time.monotonic()
        report = self._sender.sync()
        return start, report.nbytes, ", ".join(report.transports.values())


if __name__ == "__main__":
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # The parent answers Ctrl-C.
    parent, me = Connection(int(sys.argv[1])), _Process()
    with suppress(EOFError, BrokenPipeError):
        while True:
            order, given = parent.recv()
            parent.send(getattr(me, order)(*given))

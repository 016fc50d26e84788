"""The second process. It counts the writes, acknowledges them, and checks what landed."""

import os
import signal
import socket
import subprocess
import sys
from collections.abc import Iterator
from contextlib import closing, contextmanager

from weightsync.bench.engine import pool
from weightsync.bench.engine.control import Answer, Bare, Control, Message, Open, Turn
from weightsync.bench.engine.methods import BaseReader, Method, Site, open_reader
from weightsync.bench.errors import BenchError
from weightsync.engine import Engine

_LINGER_S = 0.001


def serve(control: Control, site: Site) -> None:
    """Follows one sender's orders until it hangs up. A failure is the answer to the order that met it."""
    readers: dict[Method, BaseReader] = {}
    try:
        while order := control.receive():
            try:
                answer = Answer(text=_follow(order, control, site, readers))
            except Exception as error:  # NIXL's have no common base.
                answer = Answer(error=str(error) or repr(error))
            control.send(answer)
    finally:
        _close(readers)


@contextmanager
def started(site: Site) -> Iterator[Control]:
    """A receiver on this host."""
    ours, theirs = socket.socketpair()
    with theirs:
        command = [sys.executable, "-m", __name__, str(theirs.fileno()), site.host, *site.nics]
        process = subprocess.Popen(command, pass_fds=[theirs.fileno()], stdin=subprocess.DEVNULL, stdout=2)
    try:
        with closing(Control(ours)) as control:
            yield control
    finally:
        process.kill()
        process.wait()


def _follow(order: Message, control: Control, site: Site, readers: dict[Method, BaseReader]) -> str:
    match order:
        case Bare(order="hello"):
            with Engine(host=site.host) as engine:
                return " ".join([engine.mailbox.scope, *engine.transports])
        case Open():
            readers[order.method] = open_reader(order.method, site, order.pool_bytes, order.card)
            return readers[order.method].card
        case Turn():
            _take_turn(order, control, readers[order.method])
        case Bare(order="close"):
            for reader in readers.values():
                pool.check_clear(reader.target)
            _close(readers)
        case _:
            raise BenchError(f"did not expect {order!r}; run the same `weightsync bench engine` at both ends")
    return ""


def _take_turn(turn: Turn, control: Control, reader: BaseReader) -> None:
    route = turn.route(len(reader.target))
    reader.prepare(route)
    control.send(Answer())
    for first in range(0, turn.writes, turn.group):
        reader.await_writes(min(turn.group, turn.writes - first))
        reader.acknowledge()
    # Checking now would take a core from the sender, whose clock still runs.
    while not control.has_news(_LINGER_S):
        reader.linger()
    control.receive()
    pool.check_and_clear(reader.target, route)


def _close(readers: dict[Method, BaseReader]) -> None:
    while readers:
        readers.popitem()[1].close()


if __name__ == "__main__":
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # The parent answers Ctrl-C.
    try:
        serve(Control(socket.socket(fileno=int(sys.argv[1]))), Site(sys.argv[2], tuple(sys.argv[3:])))
    except BenchError:  # The parent is gone.
        os._exit(1)

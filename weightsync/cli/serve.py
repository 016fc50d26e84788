"""`weightsync serve`: a store for jobs without Ray."""

import os
import signal
import socket
import sys
from typing import Annotated

import typer

from weightsync.cli.output import print_json
from weightsync.errors import UsageError

_LOOPBACK = "127.0.0.1"


def serve(
    host: Annotated[
        str, typer.Option(help="The address to listen on. Ranks on other hosts must reach it.")
    ] = _LOOPBACK,
    port: Annotated[int, typer.Option(min=0, max=65535, help="The port to listen on. 0 takes any free one.")] = 29600,
    as_json: Annotated[bool, typer.Option("--json", help="Print the address as JSON.")] = False,
) -> None:
    """Host a store, where trainers and rollouts meet without Ray.

    It runs until it is interrupted.
    """
    os.environ.setdefault("TORCH_CPP_LOG_LEVEL", "ERROR")  # Or torch warns of each rank that dies.
    from weightsync.channel import store

    try:
        hosted = store.serve(host, port)
    except (OSError, UnicodeError) as error:
        raise UsageError(f"cannot listen on {host}:{port}: {_cause(error)}; choose another --host or --port") from None
    for stop in (signal.SIGINT, signal.SIGTERM):  # Being told to stop is how a server succeeds.
        signal.signal(stop, lambda *_: sys.exit(0))
    # A rank that was given the wildcard would look for the store on its own machine.
    address = f"{socket.gethostname() if host in ('0.0.0.0', '::') else host}:{hosted.port}"
    if as_json:
        print_json({"store": address})
    else:
        reach = " Only this machine can reach it; for others, give --host." if host == _LOOPBACK else ""
        print(f'Pass store="{address}" to Sender and Receiver.{reach}\nCtrl-C stops it.', flush=True)
    while True:
        signal.pause()


def _cause(error: OSError | UnicodeError) -> str:
    if isinstance(error, UnicodeError | socket.gaierror):
        return "no host has that name"
    return os.strerror(error.errno) if error.errno else str(error)

"""`weightsync serve`."""

from typing import Annotated

import typer

from weightsync.errors import UsageError


def serve(
    host: Annotated[
        str, typer.Option(help="The address to listen on. Ranks on other hosts must reach it.")
    ] = "127.0.0.1",
    port: Annotated[int, typer.Option(min=0, max=65535, help="0 takes any free one.")] = 29600,
    as_json: Annotated[bool, typer.Option("--json", help="Print the address as JSON.")] = False,
) -> None:
    """Host a store, where trainers and rollouts find each other without Ray. It runs until it is interrupted."""
    import json
    import os
    import signal
    import sys

    # Torch would warn of each address that has no name, and of each rank that dies.
    os.environ.setdefault("TORCH_CPP_LOG_LEVEL", "ERROR")
    from weightsync.channel import store

    try:
        hosted = store.serve(host, port)
    except (OSError, UnicodeError) as error:
        cause = getattr(error, "strerror", "that is no host name")
        raise UsageError(f"cannot listen on {host}:{port}: {cause}; choose another --host or --port") from None
    for stop in (signal.SIGINT, signal.SIGTERM):  # Being told to stop is how a server succeeds.
        signal.signal(stop, lambda *_: sys.exit(0))
    address = f"{host}:{hosted.port}"
    typer.echo(json.dumps({"store": address}) if as_json else f'Pass store="{address}" to Sender and Receiver.')
    while True:
        signal.pause()

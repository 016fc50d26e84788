"""How commands find a live channel."""

import logging
import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Annotated

import typer

from weightsync.errors import UsageError, WeightSyncError

StoreOption = Annotated[str | None, typer.Option(help="The channel's store, as host:port.")]
NamespaceOption = Annotated[str | None, typer.Option(help="The channel's namespace in the running Ray cluster.")]


@contextmanager
def live_store(store: str | None, namespace: str | None) -> Iterator[str | None]:
    """The `store=` that these flags stand for: an address, or None while this process is in the Ray namespace."""
    if (store is None) == (namespace is None):
        raise UsageError("say where the channel is, with either --store host:port or the job's Ray --namespace")
    if store is None:
        with _ray_cluster(namespace):
            yield None
        return
    from weightsync.channel.store import parse_address

    try:
        parse_address(store)
    except ValueError as error:
        raise UsageError(f"--store: {error}") from None
    yield store


@contextmanager
def _ray_cluster(namespace: str | None) -> Iterator[None]:
    import ray

    if os.environ.get("RAY_ADDRESS") == "local":
        raise UsageError("RAY_ADDRESS=local would start a new Ray, which has no channels; unset it, or give --store")
    try:
        ray.init(address="auto", namespace=namespace, logging_level=logging.ERROR, log_to_driver=False)
    except ConnectionError:
        raise WeightSyncError(
            "found no running Ray cluster; set RAY_ADDRESS to the job's, or give --store host:port"
        ) from None
    try:
        yield
    finally:
        ray.shutdown()

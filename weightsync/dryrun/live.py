"""The dry run of a live channel, from the manifests that its ranks have published."""

import logging
import os
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext

import numpy as np

from weightsync.channel.directory import live_manifests
from weightsync.dryrun.forecast import Forecast
from weightsync.errors import UsageError, WeightSyncError
from weightsync.plan import Sources


def forecast_channel(channel: str, store: str | None, namespace: str | None, link_gbps: float) -> Forecast:
    """Looks in the store at "host:port", or else in a namespace of the running Ray cluster."""
    with _ray_cluster(namespace) if store is None else nullcontext():
        trainers, replicas = live_manifests(store, channel)
    sources = Sources(trainers)
    # A manifest does not tell parameters from buffers, so both count. Tied tensors count once.
    parameters = int(sources.elements_held[np.unique(sources.families)].sum())
    return Forecast.of(sources, replicas, parameters, link_gbps)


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

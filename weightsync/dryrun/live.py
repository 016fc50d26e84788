"""The dry run of a live channel, from the manifests that its ranks have published."""

import numpy as np

from weightsync.channel.directory import live_manifests
from weightsync.dryrun.forecast import Forecast
from weightsync.plan import Planner


def forecast_channel(channel: str, store: str | None, link_gbps: float, changed: float | None = None) -> Forecast:
    """Looks in the store at "host:port", or else in the current Ray namespace."""
    trainers, replicas = live_manifests(store, channel)
    planner = Planner(trainers)
    sources = planner.sources
    # A manifest does not tell parameters from buffers, so both count. Tied tensors count once.
    parameters = int(sources.elements_held[np.unique(sources.families)].sum())
    return Forecast.of(planner, replicas, parameters, link_gbps, changed)

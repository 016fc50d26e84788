"""A forecast as a picture: the bytes from each sender to each receiver, and the sum on each rank's link."""

import numpy as np
from matplotlib import colormaps
from matplotlib.colors import LogNorm
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter, LogLocator, MaxNLocator, NullFormatter

from weightsync.dryrun.forecast import Forecast
from weightsync.units import format_bytes, format_seconds

# More replicas than this are too narrow to name.
MAX_NAMED_REPLICAS = 16


def draw(forecast: Forecast, title: str) -> Figure:
    nbytes = np.hstack([traffic.nbytes for traffic in forecast.traffic.values()])
    figure = Figure(figsize=(10, 7.5), layout="constrained")
    times = f"bound {format_seconds(forecast.bound_seconds)}, predicted {format_seconds(forecast.predicted_seconds)}"
    totals = (
        f"{format_bytes(forecast.bytes_total)} a sync, {forecast.delivery}; at {forecast.link_gbps:g} Gbit/s: {times}"
    )
    figure.suptitle(f"{title}\n{totals}", parse_math=False, wrap=True)
    axes = figure.subplot_mosaic("r.;ps", width_ratios=(6, 1), height_ratios=(1, 6))
    pairs, received, sent = axes["p"], axes["r"], axes["s"]

    # On a log scale, since experts outweigh the rest by orders of magnitude. Pairs with no traffic stay white.
    most = max(nbytes.max(), 1)
    least = min(nbytes.min(where=nbytes > 0, initial=most), most / 10)
    norm = LogNorm(least, most)
    image = pairs.imshow(np.ma.masked_equal(nbytes, 0), colormaps["viridis"], norm, aspect="auto", interpolation="none")
    pairs.set(xlabel="rollout rank", ylabel="trainer rank")
    for axis in (pairs.xaxis, pairs.yaxis):
        axis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1, steps=[1, 2, 4, 8, 10]))
    bar = figure.colorbar(image, ax=pairs, location="bottom", aspect=50, label="from one rank to another")
    bar.locator = LogLocator(subs=(1, 3) if least > most / 1e4 else (1,))
    bar.ax.xaxis.set(major_formatter=EngFormatter("B"), minor_formatter=NullFormatter())

    if 1 < len(forecast.traffic) <= MAX_NAMED_REPLICAS:
        edges = np.cumsum([0, *(traffic.nbytes.shape[1] for traffic in forecast.traffic.values())]) - 0.5
        for edge in edges[1:-1]:
            pairs.axvline(edge, color="black", linewidth=1)
        pairs.set_xticks((edges[:-1] + edges[1:]) / 2, list(forecast.traffic), parse_math=False)
        pairs.set_xlabel("rollout ranks, by replica")

    senders, receivers = nbytes.shape
    received.stairs(nbytes.sum(axis=0), np.arange(receivers + 1) - 0.5, fill=True, color="grey")
    received.set(xlim=pairs.get_xlim(), xticks=[], ylabel="received")
    on_links = [cost.nbytes for cost in forecast.trainers]  # Less than the rows' sums, if replicas relay.
    sent.stairs(on_links, np.arange(senders + 1) - 0.5, fill=True, color="grey", orientation="horizontal")
    sent.set(ylim=pairs.get_ylim(), yticks=[], xlabel="sent")
    for axis in (received.yaxis, sent.xaxis):
        axis.set(major_formatter=EngFormatter("B"), major_locator=MaxNLocator(2))
    return figure

"""The planner: manifests in, frozen arrays out.

`Sources` cuts the trainers' tensors into *cells*, each held whole by one *team* of ranks. Where a cell meets a box that
a rollout rank wants, there is a *piece*. Each team shares its pieces out by bytes, and a writer's pieces, put in terms
of addresses, are its *route*.
"""

from weightsync.plan.proof import prove
from weightsync.plan.quantised import serving
from weightsync.plan.readings import read_held, read_landed
from weightsync.plan.routes import Traffic, count_writes, lands_contiguously, route, traffic
from weightsync.plan.sources import Sources

__all__ = [
    "Sources",
    "Traffic",
    "count_writes",
    "lands_contiguously",
    "prove",
    "read_held",
    "read_landed",
    "route",
    "serving",
    "traffic",
]

"""The planner: manifests in, frozen arrays out.

`Sources` cuts the trainers' tensors into *cells*, each held whole by one *team* of ranks. Where a cell meets a box that
a rollout rank wants, there is a *piece*. Each team shares its pieces out by bytes, and a writer's pieces, put in terms
of addresses, are its *route*. One rank does all that, and gives each rank a *brief* with its own pieces.
"""

from weightsync.plan.briefs import Brief, Plan, Planner
from weightsync.plan.readings import read_landed
from weightsync.plan.routes import Traffic, count_writes, lands_contiguously, traffic
from weightsync.plan.sources import Sources

__all__ = [
    "Brief",
    "Plan",
    "Planner",
    "Sources",
    "Traffic",
    "count_writes",
    "lands_contiguously",
    "read_landed",
    "traffic",
]

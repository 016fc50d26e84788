"""The planner: manifests in, frozen arrays out.

`Sources` cuts the trainers' tensors into *cells*, each held whole by one *team* of ranks. Where a cell meets a box that
a rollout rank wants, there is a *piece*. Each team shares its pieces out by bytes, and a writer's pieces, put in terms
of addresses, are its *route*. One rank does all that, and gives each rank a *brief* with its own pieces.

    sources, demand  ->  proof  ->  balance  ->  parts  ->  briefs  ->  on each rank: parts, moves
    holds, wants         faults     writers      by rank    as bytes    its routes

For a replica that wants block FP8, `recipes` first replaces the sources by what the trainers hold after quantising.
"""

from weightsync.plan.briefs import Brief, Plan, Planner
from weightsync.plan.readings import read_landed
from weightsync.plan.sources import Sources
from weightsync.plan.totals import Traffic, traffic

__all__ = ["Brief", "Plan", "Planner", "Sources", "Traffic", "read_landed", "traffic"]

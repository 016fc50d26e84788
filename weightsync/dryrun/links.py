"""A simulation of links that carry many routes at once.

The engine gives its links turns, and a receiver's port serves its senders alike. So the routes that are under way share
each link equally, and what one cannot use goes to the others. Time advances in steps.
"""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from weightsync.manifest import Ints
from weightsync.plan.arrays import Table

Seconds = NDArray[np.float64]

# In the time that the busiest link needs. A route that starts late, or is passed on, is seen up to one step late.
STEPS = 256
_ROUNDS = 16  # Of sharing out what is left of a step. What remains after them is lost, which can only add time.
_EPSILON = 1e-9


@dataclass(frozen=True)
class Flows(Table):
    """Routes between numbered ranks. Each rank has a link, which sends and receives at once."""

    senders: Ints
    receivers: Ints
    seconds: Seconds
    """What it would take alone."""
    starts: Seconds
    feeders: Ints
    """The flow that brings its bytes to the sender, or -1."""
    pieces: Seconds
    """How much of its feeder must have come before any more can be passed on."""


def simulate(flows: Flows, ranks: int) -> Seconds:
    """When each rank has received all that it gets."""
    ends = np.zeros(ranks)
    step = max(np.bincount(side, flows.seconds, 1).max() for side in (flows.senders, flows.receivers)) / STEPS
    if not step:
        return ends
    step = max(step, flows.starts.max() / (4 * STEPS))
    # From here on, the unit of time is the step.
    needs, starts, pieces = flows.seconds / step, flows.starts / step, flows.pieces / step
    sent, now, unfinished = np.zeros(len(needs)), 0, np.flatnonzero(needs)
    while len(unfinished):
        whole, feeders = needs[unfinished], flows.feeders[unfinished]
        limits, fed = whole.copy(), np.flatnonzero(feeders >= 0)
        come, piece = sent[feeders[fed]], pieces[unfinished[fed]]
        limits[fed] = np.where(come >= needs[feeders[fed]], whole[fed], np.minimum(come // piece * piece, whole[fed]))
        waits = np.maximum(starts[unfinished] - now, 0)
        wishes = np.minimum(limits - sent[unfinished], 1 - waits)

        moving = wishes > 0
        rows = unfinished[moving]
        senders, receivers = flows.senders[rows], flows.receivers[rows]
        shares = _share(senders, receivers, wishes[moving], ranks)
        # The shares stay the same until a flow starts, ends or runs dry.
        is_steady = len(rows) == len(unfinished) and not len(fed) and not waits.any()
        repeats = max(int(((whole - sent[rows]) / shares).min()), 1) if is_steady else 1
        sent[rows] += shares * repeats
        now += repeats

        done = sent[rows] >= needs[rows] * (1 - _EPSILON)
        sent[rows[done]] = needs[rows[done]]
        # A flow's last step ends early if both its links had time to spare.
        busy = np.maximum(np.bincount(senders, shares)[senders[done]], np.bincount(receivers, shares)[receivers[done]])
        busy = np.maximum(busy, waits[moving][done] + shares[done])
        np.maximum.at(ends, receivers[done], (now - 1 + busy) * step)
        unfinished = unfinished[sent[unfinished] < whole]
    return ends


def _share(senders: Ints, receivers: Ints, wishes: Seconds, ranks: int) -> Seconds:
    """Each flow's part of one step: an equal share of its busier link, and again of what others have left."""
    shares, rows = np.zeros(len(wishes)), np.arange(len(wishes))
    outward, inward = np.ones(ranks), np.ones(ranks)
    for _ in range(_ROUNDS):
        if not len(rows):
            break
        more = np.minimum(_equal_shares(outward, senders), _equal_shares(inward, receivers))
        np.minimum(more, wishes, out=more)
        shares[rows] += more
        outward -= np.bincount(senders, more, ranks)
        inward -= np.bincount(receivers, more, ranks)
        goes_on = np.flatnonzero((more < wishes) & (outward > _EPSILON)[senders] & (inward > _EPSILON)[receivers])
        rows, senders, receivers, wishes = rows[goes_on], senders[goes_on], receivers[goes_on], (wishes - more)[goes_on]
    return shares


def _equal_shares(room: Seconds, links: Ints) -> Seconds:
    return (room / np.maximum(np.bincount(links, minlength=len(room)), 1))[links]

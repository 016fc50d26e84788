"""The order in which each trainer rank starts its routes to one replica."""

import numpy as np

from weightsync.manifest import Ints, Mask


def write_order(has_route: Mask) -> list[Ints]:
    """For each trainer rank, the rollout ranks that it writes to. `has_route` is indexed by those two.

    A rank starts where the fewest others do, and goes round from there. Ranks that have the same receivers thus stay
    apart at every turn, also if the engine walks the circle backwards, as it does when it serves one link at a time.
    """
    starters, orders = np.zeros(has_route.shape[1], np.int64), []
    for row in has_route:
        order = np.flatnonzero(row)
        if len(order):
            order = np.roll(order, -int(starters[order].argmin()))
            starters[order[0]] += 1
        orders.append(order)
    return orders

"""Keeps the rollouts ahead of the trainer, but never too far."""

from collections import deque
from collections.abc import Callable, Iterator
from typing import TypeVar

T = TypeVar("T")


def order_ahead(order: Callable[[], T], *, steps: int, max_staleness: int) -> Iterator[T]:
    """Yields one order for each step, placed at most `max_staleness` steps earlier.

    An order is filled from the version that was newest when it was placed, or from a later one. That bounds
    every token's staleness, and no batch is ever generated only to be thrown away.
    """
    placed: deque[T] = deque()
    for remaining in range(steps, 0, -1):
        while len(placed) < min(max_staleness + 1, remaining):
            placed.append(order())
        yield placed.popleft()

"""Keeps the rollouts ahead of the trainer, but never too far."""

from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Generic, TypeVar

from weightsync.job.tasks import Problem

T = TypeVar("T")


@dataclass(frozen=True, slots=True)
class Order(Generic[T]):
    """One step's batch. Both fields go by replica."""

    problems: dict[str, list[Problem]]
    calls: dict[str, T] = field(default_factory=dict)


class Orders(Generic[T]):
    """The batches for the next steps, each placed at most `max_staleness` steps before its own.

    An order is filled from the version that was newest when it was placed, or from a later one. That bounds every
    token's staleness, and no batch is ever thrown away for its age.
    """

    def __init__(
        self,
        draw: Callable[[], dict[str, list[Problem]]],
        place: Callable[[str, list[Problem]], T],
        *,
        max_staleness: int,
    ) -> None:
        self._draw, self._place, self._max_staleness = draw, place, max_staleness
        self._queue: deque[Order[T]] = deque()

    def first(self, steps_left: int) -> Order[T]:
        """Places all that is due, and gives the next step's order. It stays first until `pop`."""
        while len(self._queue) < min(self._max_staleness + 1, steps_left):
            self._queue.append(Order(self._draw()))
        for order in self._queue:
            for replica, problems in order.problems.items():
                if replica not in order.calls:
                    order.calls[replica] = self._place(replica, problems)
        return self._queue[0]

    def pop(self) -> None:
        self._queue.popleft()

    def forget(self, replica: str) -> None:
        """Its share of every batch will be placed again."""
        for order in self._queue:
            order.calls.pop(replica, None)

    def clear(self) -> None:
        self._queue.clear()

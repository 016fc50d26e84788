import itertools

import pytest

from weightsync.job.orders import Orders


class Desk:
    """Numbers the batches, and answers each call with its batch and the version that it was placed at."""

    def __init__(self, max_staleness):
        self.version, self.placed = 1, 0
        batches = itertools.count()
        self.orders = Orders(lambda: dict.fromkeys("ab", next(batches)), self.place, max_staleness=max_staleness)

    def place(self, replica, batch):
        self.placed += 1
        return batch, self.version

    def step(self, steps_left):
        calls = self.orders.first(steps_left).calls
        self.orders.pop()
        self.version += 1
        return calls


@pytest.mark.parametrize(
    ("max_staleness", "expected"),
    [(0, [0, 0, 0, 0, 0]), (1, [0, 1, 1, 1, 1]), (3, [0, 1, 2, 3, 3]), (99, [0, 1, 2, 3, 4])],
)
def test_the_rollouts_run_as_far_ahead_as_allowed_and_no_further(max_staleness, expected):
    desk = Desk(max_staleness)

    assert [desk.version - desk.step(left)["a"][1] for left in range(5, 0, -1)] == expected
    assert desk.placed == 2 * 5


def test_only_a_lost_replicas_share_is_placed_again():
    desk = Desk(max_staleness=2)
    desk.step(9)

    desk.orders.forget("b")

    assert [desk.step(8), desk.step(7)] == [{"a": (1, 1), "b": (1, 2)}, {"a": (2, 1), "b": (2, 2)}]


def test_cleared_batches_never_come_back():
    desk = Desk(max_staleness=2)
    desk.step(9)

    desk.orders.clear()

    assert desk.step(9) == {"a": (3, 2), "b": (3, 2)}

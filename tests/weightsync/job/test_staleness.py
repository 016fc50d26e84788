import pytest

from weightsync.job.staleness import order_ahead


@pytest.mark.parametrize(
    ("max_staleness", "expected"),
    [(0, [0, 0, 0, 0, 0]), (1, [0, 1, 1, 1, 1]), (3, [0, 1, 2, 3, 3]), (99, [0, 1, 2, 3, 4])],
)
def test_the_rollouts_run_as_far_ahead_as_allowed_and_no_further(max_staleness, expected):
    version, placed, staleness = 1, [], []

    def order():
        placed.append(version)
        return version

    for min_version in order_ahead(order, steps=5, max_staleness=max_staleness):
        staleness.append(version - min_version)
        version += 1

    assert staleness == expected
    assert len(placed) == 5

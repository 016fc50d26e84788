import pytest

from tests.chaos.soak import soak


@pytest.mark.slow
def test_syncs_and_visiting_replicas_leave_nothing_behind(transport):
    footprints = soak(transport, num_syncs=100, syncs_between_visitors=25, replaces_the_dead=True)
    assert not any(after.excess_over(before) for before, after in footprints.values())

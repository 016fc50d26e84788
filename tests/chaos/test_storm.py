from tests.chaos.storm import storm


def test_a_short_storm_tears_no_version_and_hangs_nobody(transport):
    summary = storm(transport, num_faults=4, seed=1)
    assert summary["syncs"] and summary["swaps"]

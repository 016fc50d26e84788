import os

import pytest

from tests.faults.stage import Stage
from tests.faults.tripwire import why_missing


@pytest.fixture
def stage(transport):
    with Stage(transport=transport) as stage:
        stage.start_store()
        yield stage


@pytest.fixture
def tripwire():
    """For a test that calls `sync_halfway`."""
    if reason := why_missing():
        (pytest.fail if os.environ.get("WEIGHTSYNC_TEST_STRICT") else pytest.skip)(reason)

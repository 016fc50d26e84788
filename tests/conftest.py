import pytest

from tests.workers import Workers

pytest_plugins = ["tests.ray_cluster", "tests.transports"]


@pytest.fixture(scope="session")
def workers():
    """Four worker processes, each started by its first call. See `tests/workers.py`."""
    pool = Workers()
    yield pool
    pool.close()


@pytest.fixture(autouse=True)
def _settle_workers(workers):
    yield
    workers.settle()

import pytest

from tests.kv import Site


@pytest.fixture
def site(transport):
    with Site(transport) as site:
        yield site


@pytest.fixture
def local():
    """For what does not depend on the transport."""
    with Site("shm") as site:
        yield site

import pytest

from tests.vllm import engines  # noqa: F401  It sets the environment, before anything imports vLLM.
from weightsync.channel.store import serve


@pytest.fixture
def store():
    hosted = serve("127.0.0.1", 0)
    yield f"127.0.0.1:{hosted.port}"

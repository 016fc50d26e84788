import socket

import pytest

from weightsync.errors import UsageError
from weightsync.job import cluster


def test_a_cluster_that_is_gone_is_reported_before_ray_starts(monkeypatch):
    with socket.socket() as not_listening:
        not_listening.bind(("127.0.0.1", 0))
        monkeypatch.setenv("RAY_ADDRESS", f"127.0.0.1:{not_listening.getsockname()[1]}")
        with pytest.raises(UsageError, match="no Ray cluster answers at RAY_ADDRESS="), cluster.connect():
            pass


def test_missing_gpus_are_counted(ray_namespace):
    with pytest.raises(UsageError, match=r"needs 1000 GPUs.*`device: cpu`"):
        cluster.require_gpus(1000)

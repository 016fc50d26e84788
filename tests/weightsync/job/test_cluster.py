import signal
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


@pytest.mark.parametrize(("presses", "expected"), [(1, ["started", "stopped"]), (2, ["stopped"])])
def test_one_ctrl_c_lets_ray_finish_starting(monkeypatch, request, presses, expected):
    events = []

    def init(*_, **__):
        for _ in range(presses):
            signal.raise_signal(signal.SIGINT)
        events.append("started")

    usual = signal.signal(signal.SIGINT, signal.default_int_handler)  # A shell's background job ignores it.
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, usual))
    monkeypatch.setenv("RAY_ADDRESS", "auto")
    monkeypatch.setattr("ray.init", init)
    monkeypatch.setattr("ray.shutdown", lambda: events.append("stopped"))
    with pytest.raises(KeyboardInterrupt), cluster.connect():
        events.append("ran")
    assert events == expected


def test_missing_gpus_are_counted(ray_namespace):
    with pytest.raises(UsageError, match=r"needs 1000 GPUs.*`device: cpu`"):
        cluster.require_gpus(1000)

import json

import pytest

from weightsync._native import kernels
from weightsync.bench import fp8
from weightsync.bench.errors import BenchError


@pytest.fixture(autouse=True)
def _small(monkeypatch):
    monkeypatch.setattr(fp8, "SHAPE", (640, 256))


def test_every_instruction_set_is_timed_beside_torch(bench):
    report = json.loads(bench("fp8 --rounds=2 --json"))
    for dtype in fp8.SOURCES:
        assert list(report["times"][dtype]) == [*fp8.STRIPS, *kernels.instruction_sets()]
        assert {len(timing["rounds_seconds"]) for timing in report["times"][dtype].values()} == {2}
    assert "over torch's fastest" in bench("fp8 --rounds=1")


def test_a_kernel_that_stores_nothing_is_caught(monkeypatch):
    monkeypatch.setattr(kernels, "quantise", lambda *_: None)
    with pytest.raises(BenchError, match="differs from torch's"):
        fp8.run(1)

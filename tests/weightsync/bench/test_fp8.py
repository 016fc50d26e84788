import json

import pytest
from typer.testing import CliRunner

from weightsync._native import kernels
from weightsync.bench import fp8
from weightsync.bench.errors import BenchError
from weightsync.cli.bench import bench
from weightsync.errors import UsageError

SMALL = ["fp8", "--rows", "640", "--columns", "256", "--rounds", "2"]


def test_every_instruction_set_is_timed_beside_torch():
    report = json.loads(CliRunner().invoke(bench, [*SMALL, "--json"]).stdout)
    for dtype in fp8.SOURCES:
        assert list(report["timings"][dtype]) == [*fp8.STRIPS, *kernels.instruction_sets()]
        assert {len(timing["rounds_seconds"]) for timing in report["timings"][dtype].values()} == {2}
    assert "over torch's fastest" in CliRunner().invoke(bench, SMALL).stdout


def test_a_kernel_that_stores_nothing_is_caught(monkeypatch):
    monkeypatch.setattr(kernels, "quantise", lambda *_: None)
    with pytest.raises(BenchError, match="differs from torch's"):
        fp8.run(128, 128, 1)


def test_partial_blocks_are_refused():
    assert isinstance(CliRunner().invoke(bench, ["fp8", "--rows", "200"]).exception, UsageError)

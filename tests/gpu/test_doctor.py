"""The doctor's write from a GPU to itself."""

import sys
from importlib import import_module

import pytest
import torch

from tests import hosts
from tests.transports import on_each
from weightsync import WeightSyncError, doctor
from weightsync.doctor import gpu as check
from weightsync.doctor.child import Outcome
from weightsync.engine.logs import warn_once

transport = on_each("shm", "tcp", "efa-shuffled")


@pytest.fixture
def examine(emulated, monkeypatch, tmp_path):
    """The findings about GPU memory on a host with one GPU. Checks run in this process, which has the emulation."""

    def run(call):
        module, name = call.function.split(":")
        if name == "libraries":
            return Outcome([])
        try:
            value = getattr(import_module(module), name)(*(emulated.device if a == "cuda:0" else a for a in call.args))
        except WeightSyncError as error:
            return Outcome(error=str(error))
        if name == "survey":
            return Outcome(value | {"findings": []})
        return Outcome([] if name == "versions" else value)

    def examine(*transports):
        found = doctor.examine(transports, root=str(host.root))
        return {each.subject: each for each in found if each.section == "gpus"}

    host = hosts.Host(tmp_path)
    host.gpu(hosts.below_root(0))
    host.write("proc", meminfo="MemAvailable: 2097152 kB\nSwapFree: 0 kB")
    monkeypatch.setattr(doctor, "run_all", lambda calls, _: [run(call) for call in calls])
    monkeypatch.setattr(check, "NBYTES", (64 << 10) + 13)  # The interpreter is slow.
    monkeypatch.setattr(torch.version, "cuda", "13.0")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    warn_once.cache_clear()
    return examine


def test_a_gpu_is_written_by_the_kernel_on_each_transport(examine, emulated, transport):
    [finding] = examine(transport).values()
    assert (finding.subject, finding.status) == (f"cuda:0 {transport}", "ok")
    assert emulated.device.calls["launch"] == 1


def test_a_way_through_the_host_is_warned_of(examine, emulated):
    emulated.device.can_map = False
    finding = examine("shm")["cuda:0 shm"]
    assert finding.status == "warning"
    assert "arrived intact, but going through host memory" in finding.detail
    assert "CUDA_VISIBLE_DEVICES" in finding.remedy


def test_a_kernel_that_moves_nothing_fails(examine, emulated, monkeypatch):
    monkeypatch.setattr(emulated.device, "launch", lambda *_: None)
    finding = examine("shm")["cuda:0 shm"]
    assert finding.status == "failed"
    assert "bytes are wrong" in finding.detail


@pytest.mark.parametrize("missing", ["weightsync[cuda]", "CUDA build", "nvidia-smi"])
def test_what_is_missing_is_said_once_with_its_remedy(examine, monkeypatch, missing):
    if missing == "CUDA build":
        monkeypatch.setattr(torch.version, "cuda", None)
    elif missing == "nvidia-smi":
        monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    else:
        monkeypatch.delitem(sys.modules, "weightsync.engine.device.cuda", raising=False)
        monkeypatch.setitem(sys.modules, "cuda.bindings", None)
    [finding] = examine("shm").values()
    assert (finding.subject, finding.status) == ("GPU memory", "warning")
    assert missing in finding.remedy


@pytest.mark.gpu
def test_a_real_gpu_passes():
    found = {each.subject: each for each in doctor.examine(["shm"], timeout_s=120)}
    assert found["cuda:0 shm"].status == "ok", found

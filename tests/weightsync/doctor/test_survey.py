import resource

import pytest

from tests import hosts
from tests.hosts import DGX_H100_COMPUTE, DOWN, Host, below_root
from weightsync.doctor.survey import survey
from weightsync.doctor.versions import versions

UNLIMITED = resource.RLIM_INFINITY


@pytest.fixture(autouse=True)
def ulimits(monkeypatch):
    """Those of the imagined host."""
    for name in "WEIGHTSYNC_NICS", "WEIGHTSYNC_HOST", "WEIGHTSYNC_TEST_EFA_SEED":
        monkeypatch.delenv(name, raising=False)
    limits = {resource.RLIMIT_NOFILE: 65536}
    monkeypatch.setattr(resource, "getrlimit", lambda kind: (limits.get(kind, UNLIMITED), UNLIMITED))
    return limits


def look(host, *asked):
    host.write("proc", meminfo="MemAvailable: 2097152 kB\nSwapFree: 0 kB")
    found = survey(str(host.root), asked)
    return {finding.subject: finding for finding in found["findings"]}, found["trials"]


def with_status(findings, status):
    return [subject for subject, finding in findings.items() if finding.status == status]


def test_a_dgx_shows_its_pairs_and_tries_each_compute_nic(tmp_path):
    host = hosts.dgx_h100(tmp_path)
    host.write("proc/driver/nvidia/gpus/0000:1b:00.0", information="Model: \t\t NVIDIA H100 80GB HBM3\nIRQ: \t\t 16")
    host.write("sys/module/mlx5_core", version="24.10-1.1.4")
    findings, trials = look(host)
    assert trials == [("shm", []), ("verbs", []), *(("verbs", [name]) for name in DGX_H100_COMPUTE), ("tcp", [])]
    assert [findings[gpu].data["nics"] for gpu in host.gpus] == [[name] for name in DGX_H100_COMPUTE]
    assert findings["0000:1b:00.0"].detail == "NVIDIA H100 80GB HBM3, node 0, mlx5_0 (same switch)"
    assert findings["mlx5_2"].detail == (
        "RoCE 100 Gbit/s, GID 3 (192.0.2.1), 0000:29:00.1, node 0, mlx5_core 24.10-1.1.4, firmware 28.39.1002, "
        "not chosen"
    )
    assert with_status(findings, "absent") == ["efa"]
    assert not with_status(findings, "failed") + with_status(findings, "warning")


def test_a_p5_tries_all_its_efas_unless_asked_for_another_transport(tmp_path):
    host = hosts.p5(tmp_path)
    assert len(look(host, "efa")[1]) == 1 + 32
    findings, trials = look(host, "tcp")
    assert trials == [("tcp", [])]
    assert findings[host.gpus[0]].detail == "node 0, rdmap79s0 rdmap80s0 rdmap81s0 rdmap82s0 (same switch)"


def test_absent_hardware_fails_only_when_asked_for(tmp_path):
    host = Host(tmp_path)
    host.connectx("cxgb4_0", below_root(0))
    host.write("sys/class/infiniband/cxgb4_0", node_type="4: RNIC")
    assert with_status(look(host)[0], "absent") == ["verbs", "efa", "NVIDIA"]
    findings, trials = look(host, "efa")
    assert (with_status(findings, "failed"), trials) == (["efa"], [])
    assert "EFA driver" in findings["efa"].remedy


def test_hardware_that_a_container_cannot_open_fails(tmp_path):
    host = Host(tmp_path)
    host.connectx("mlx5_0", below_root(0))
    host.withhold("mlx5_0")
    findings, _ = look(host)
    assert with_status(findings, "failed") == ["verbs"]
    assert "--device /dev/infiniband" in findings["verbs"].remedy
    assert not with_status(look(host, "shm", "tcp")[0], "failed")


def test_a_port_that_is_down_and_the_gpu_that_it_leaves_far_from_a_nic_are_warned_of(tmp_path):
    host = Host(tmp_path)
    host.gpu(below_root(0))
    host.connectx("mlx5_0", below_root(0x10), 0, state=DOWN)
    host.connectx("mlx5_1", below_root(0x90), 1)
    findings, _ = look(host)
    assert with_status(findings, "warning") == ["mlx5_0", host.gpus[0]]
    assert findings[host.gpus[0]].detail == "node 0, mlx5_1 (another NUMA node)"


def test_each_named_nic_is_tried_even_if_it_is_down(tmp_path, monkeypatch):
    host = hosts.dgx_h100(tmp_path)
    host.set_state("mlx5_7", DOWN)
    monkeypatch.setenv("WEIGHTSYNC_NICS", "mlx5_1,mlx5_7")
    assert look(host, "verbs")[1] == [("verbs", []), ("verbs", ["mlx5_1"]), ("verbs", ["mlx5_7"])]
    monkeypatch.setenv("WEIGHTSYNC_NICS", "mlx5_12")
    findings, trials = look(host)
    assert (with_status(findings, "failed"), trials) == (["WEIGHTSYNC_NICS"], [])


@pytest.mark.parametrize(
    ("nbytes", "asked", "capabilities", "ids", "status"),
    [
        (8 << 20, "verbs", "a80425fb", 2**32 - 1, "failed"),
        (64 << 30, "verbs", "a80425fb", 2**32 - 1, "warning"),
        (8 << 20, "tcp", "a80425fb", 2**32 - 1, "ok"),
        (8 << 20, "verbs", "a80465fb", 2**32 - 1, "ok"),
        (8 << 20, "verbs", "a80465fb", 1, "failed"),
    ],
)
def test_locked_memory_matters_to_rdma_alone(tmp_path, ulimits, nbytes, asked, capabilities, ids, status):
    host = Host(tmp_path)
    host.soft_roce("rxe0", "192.0.2.5")
    host.write("proc/self", status=f"Name:\tpython\nCapEff:\t00000000{capabilities}", uid_map=f"  0  0 {ids}")
    ulimits[resource.RLIMIT_MEMLOCK] = nbytes
    assert look(host, asked)[0]["locked memory"].status == status


def test_tight_limits_are_warned_of(tmp_path, ulimits):
    host = Host(tmp_path)
    assert look(host)[0]["shared memory"].detail == "2.0 GiB, set by the host's free memory"
    ulimits.update({resource.RLIMIT_NOFILE: 256, resource.RLIMIT_FSIZE: 64 << 20})
    findings, _ = look(host)
    assert with_status(findings, "warning") == ["shared memory", "descriptors"]
    assert findings["shared memory"].detail == "64.0 MiB, set by `ulimit -f`"


def test_the_versions_of_kernel_modules(tmp_path):
    Host(tmp_path).write("sys/module/nvidia", version="570.86.15")
    found = {finding.subject: finding.detail for finding in versions(str(tmp_path))}
    assert (found["NVIDIA driver"], found["nvidia_peermem"]) == ("570.86.15", "not loaded")

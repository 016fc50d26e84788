import json
import os
import random
import shutil
import socket
import subprocess
import sys
from collections import Counter

import pytest

from tests import hosts
from tests.hosts import DGX_H100_COMPUTE, DOWN, INIT, Host, below_root, below_switch
from weightsync.engine.topology import MAX_RAILS, Nic, check, choose
from weightsync.errors import TransportError

NODE_0, NODE_1 = frozenset(range(48)), frozenset(range(48, 96))


@pytest.fixture(autouse=True)
def allow(monkeypatch):
    """Sets the CPUs that the process may use on the imagined host: at first, all."""
    monkeypatch.delenv("WEIGHTSYNC_TEST_EFA_SEED", raising=False)

    def allow(cpus):
        monkeypatch.setattr(os, "sched_getaffinity", lambda pid: set(cpus))

    allow(range(256))
    return allow


@pytest.fixture
def host(tmp_path):
    return Host(tmp_path)


def rails(host, transport="verbs", address="127.0.0.1", **options):
    return choose(transport, host=address, root=host.root, **options)


def names(host, transport="verbs", **options):
    return [rail.name for rail in rails(host, transport, **options)]


def shares(host, transport="verbs"):
    return [names(host, transport, gpu=gpu) for gpu in host.gpus]


def test_each_gpu_of_a_p5_gets_the_four_efas_on_its_switch(tmp_path):
    host = hosts.p5(tmp_path)
    assert shares(host, "efa") == [[f"rdmap{79 + 17 * gpu + nic}s0" for nic in range(4)] for gpu in range(8)]
    assert rails(host, "efa", gpu="0000:53:00.0")[0] == Nic("efa", "rdmap79s0", "rdmap79s0", "", NODE_0, 100)
    assert {rail.cpus for rail in rails(host, "efa", gpu="0000:ca:00.0")} == {NODE_1}
    with pytest.raises(TransportError, match="no InfiniBand or RoCE device"):
        rails(host, "verbs")


def test_two_gpus_of_a_p4d_share_the_efa_on_their_bus(tmp_path):
    assert shares(hosts.p4d(tmp_path), "efa") == [[f"rdmap{bus}s27"] for bus in (16, 16, 32, 32, 144, 144, 160, 160)]


def test_each_gpu_of_a_dgx_gets_its_own_connectx_and_none_for_storage(tmp_path):
    host = hosts.dgx_h100(tmp_path)
    assert shares(host) == [[name] for name in DGX_H100_COMPUTE]
    cpus = frozenset([*range(56, 112), *range(168, 224)])
    assert rails(host, gpu="0000:df:00.0") == [Nic("verbs", "mlx5_11", "mlx5_11:1:0", "", cpus, 400)]
    with pytest.raises(TransportError, match="no EFA device"):
        rails(host, "efa")


def test_a_gpu_leaves_a_nic_to_the_neighbour_that_is_nearer_to_it(tmp_path):
    assert shares(hosts.dgx_a100(tmp_path)) == [[f"mlx5_{number}"] for number in (1, 0, 3, 2, 5, 4, 7, 6)]


@pytest.mark.parametrize("numa", [True, False])
def test_a_flat_tree_is_paired_in_pci_order(tmp_path, numa):
    host = hosts.azure_nd(tmp_path, numa)
    assert shares(host) == [[f"mlx5_ib{index}"] for index in range(8)]
    assert rails(host, gpu=host.gpus[7])[0].cpus == (NODE_1 if numa else frozenset())


@pytest.mark.parametrize(
    ("gpus", "nics", "expected"),
    [
        (2, 2, [[0], [1]]),
        (2, 4, [[0, 1], [2, 3]]),
        (2, 3, [[0], [1, 2]]),
        (4, 2, [[0], [0], [1], [1]]),
        (3, 1, [[0], [0], [0]]),
        (1, 6, [[0, 1, 2, 3]]),
    ],
)
def test_gpus_behind_one_switch_divide_its_nics(host, gpus, nics, expected):
    for index in range(gpus):
        host.gpu(below_switch(0, index, 0x10 + index))
    for index in range(nics):
        host.connectx(f"mlx5_{index}", below_switch(0, 8 + index, 0x20 + index))
    assert shares(host) == [[f"mlx5_{index}" for index in share] for share in expected]


@pytest.mark.parametrize("other", [{"gbit": 100}, {"gbit": 200, "roce": ["192.0.2.1"]}, {"roce": ["192.0.2.1"]}])
def test_a_nearer_nic_of_a_slower_or_rarer_kind_is_not_used(host, other):
    host.gpu(below_switch(0, 0, 3))
    host.connectx("mlx5_0", below_switch(0, 1, 4), **other)
    host.connectx("mlx5_1", below_root(0x20))
    assert shares(host) == [["mlx5_1"]]


def test_a_gpu_keeps_its_nic_at_half_speed(tmp_path):
    host = hosts.dgx_h100(tmp_path)
    host.port("mlx5_3", gbit=200)
    assert shares(host) == [[name] for name in DGX_H100_COMPUTE]


def test_a_gpu_whose_nic_is_down_borrows_a_neighbours_and_the_others_keep_theirs(tmp_path):
    host = hosts.dgx_h100(tmp_path)
    host.set_state("mlx5_6", DOWN)
    assert shares(host) == [["mlx5_9" if name == "mlx5_6" else name] for name in DGX_H100_COMPUTE]


def test_a_gpu_goes_on_with_the_rest_of_its_nics(tmp_path):
    host = hosts.p5(tmp_path)
    host.set_state("rdmap80s0", DOWN)
    assert names(host, "efa", gpu=host.gpus[0]) == ["rdmap79s0", "rdmap81s0", "rdmap82s0"]


def test_a_container_uses_the_nics_that_it_was_given(tmp_path):
    host = hosts.dgx_h100(tmp_path)
    for number in set(range(12)) - {4}:
        host.withhold(f"mlx5_{number}")
    assert shares(host) == [["mlx5_4"]] * 8
    host.withhold("mlx5_4")
    with pytest.raises(TransportError, match=r"mlx5_0, mlx5_1, .*/dev/infiniband is missing.*--device") as raised:
        rails(host)
    assert str(raised.value).count("is missing") == 1


@pytest.mark.parametrize("seed", range(25))
def test_equal_gpus_load_equal_nics_evenly(host, seed):
    rng = random.Random(seed)
    gpus, nics = rng.randint(1, 9), rng.randint(1, 12)
    slots = rng.sample(range(32), gpus + nics)
    for slot in slots[:gpus]:
        host.gpu(f"pci0000:00/0000:00:{slot:02x}.0", -1)
    for slot in slots[gpus:]:
        host.efa(f"efa_{slot}", f"pci0000:00/0000:00:{slot:02x}.0", -1)
    found = shares(host, "efa")
    widths, loads = [len(share) for share in found], Counter(name for share in found for name in share).values()
    assert 1 <= min(widths) <= max(widths) <= min(MAX_RAILS, min(widths) + 1)
    assert max(loads) - min(loads) <= 1
    assert len(loads) == min(nics, gpus * MAX_RAILS)


def test_without_a_gpu_the_nics_are_those_of_gpus_on_the_processs_node(tmp_path, allow):
    host = hosts.dgx_h100(tmp_path)
    assert names(host) == DGX_H100_COMPUTE[:4]
    allow([60, 61])
    assert names(host) == DGX_H100_COMPUTE[4:]
    assert {rail.cpus for rail in rails(host)} == {frozenset([60, 61])}


def test_on_a_host_without_gpus_speed_comes_before_nearness(host, allow):
    host.connectx("mlx5_0", below_root(0x10), 0, gbit=200)
    host.connectx("mlx5_1", below_root(0x90), 1, gbit=400)
    allow(NODE_0)
    assert rails(host) == [Nic("verbs", "mlx5_1", "mlx5_1:1:0", "", frozenset(), 400)]


@pytest.mark.parametrize("gpu", ["0000:CA:00.0", "00000000:CA:00.0", "ca:00.0"])
def test_a_gpus_address_may_be_spelled_as_cuda_does(host, gpu):
    host.gpu(below_root(0xC9), 1)
    assert rails(host, "shm", gpu=gpu) == [Nic("shm", "shm", "", "", NODE_1)]
    assert rails(host, "tcp", gpu=gpu) == [Nic("tcp", "127.0.0.1", "127.0.0.1", "127.0.0.1", NODE_1)]


def test_a_gpu_that_sysfs_hides_counts_as_none(host):
    host.connectx("mlx5_0", below_root(0x90), 1)
    assert rails(host, gpu="0000:53:00.0") == [Nic("verbs", "mlx5_0", "mlx5_0:1:0", "", NODE_1, 400)]
    with pytest.raises(ValueError, match="'cuda:0' is not a GPU's PCI address"):
        rails(host, gpu="cuda:0")


@pytest.mark.parametrize("nodes", [["0-7"], ["0-7", ""]])
def test_threads_run_anywhere_when_one_node_has_all_the_cpus(tmp_path, nodes):
    host = Host(tmp_path, nodes)
    host.gpu(below_root(0))
    assert rails(host, "shm", gpu=host.gpus[0])[0].cpus == frozenset()


def test_a_tcp_rail_runs_on_its_interfaces_node_unless_sysfs_is_another_namespaces(host):
    device = host.pci(below_root(0x90), 1, hosts.MELLANOX, "0x020000", "mlx5_core")
    host.link("sys/class/net/lo", host.write(device / "virtio0/net/lo", ifindex=socket.if_nametoindex("lo")))
    assert rails(host, "tcp")[0].cpus == NODE_1
    host.write("sys/class/net/lo", ifindex=99)
    assert rails(host, "tcp")[0].cpus == frozenset()


@pytest.mark.parametrize(
    ("addresses", "address", "index", "network"),
    [
        (["2001:db8::5", "192.0.2.5", "198.51.100.5"], "198.51.100.5", 7, "198.51.100.5"),
        (["2001:db8::5", "192.0.2.5"], "2001:db8:0::5", 3, "2001:db8::5"),
        (["2001:db8::5", "192.0.2.5", "198.51.100.5"], "127.0.0.1", 5, "192.0.2.5"),
        (["192.0.2.5", "127.0.0.1"], "localhost", 5, "127.0.0.1"),
        ([*(f"2001:db8::{n}" for n in range(1, 4)), "192.0.2.5", "192.0.2.6"], "127.0.0.1", 9, "192.0.2.5"),
        (["2001:db8::5"], "127.0.0.1", 3, "2001:db8::5"),
        ([], "127.0.0.1", 1, ""),
    ],
)
def test_roce_takes_the_best_version_2_gid(host, addresses, address, index, network):
    host.connectx("mlx5_0", below_root(0), roce=addresses)
    assert rails(host, address=address) == [Nic("verbs", "mlx5_0", f"mlx5_0:1:{index}", network, NODE_0, 400)]


def test_a_roce_port_without_an_address_is_passed_over(host):
    host.connectx("mlx5_0", below_root(0), roce=[])
    host.connectx("mlx5_1", below_root(0, 1), roce=["192.0.2.5"])
    assert names(host) == ["mlx5_1"]


def test_soft_roce_is_used_when_there_is_nothing_else(host):
    host.soft_roce("rxe0", "192.0.2.5")
    host.gpu(below_root(0), -1)
    assert (
        rails(host)
        == rails(host, gpu=host.gpus[0])
        == [Nic("verbs", "rxe0", "rxe0:1:3", "192.0.2.5", frozenset(), 2.5)]
    )
    host.connectx("mlx5_0", below_root(0x10), gbit=1, roce=["192.0.2.6"])
    assert names(host) == ["mlx5_0"]


@pytest.mark.parametrize(
    ("spoil", "reason"),
    [
        (lambda host: host.set_state("mlx5_0", DOWN), "is down; check its cable"),
        (lambda host: host.port("mlx5_0", 1, state=INIT, roce=["192.0.2.5"]), "is down"),
        (lambda host: host.write("sys/class/infiniband/mlx5_0", node_type="4: RNIC"), "iWARP.*use tcp"),
        (lambda host: shutil.rmtree(host.root / "sys/class/infiniband_verbs"), "modprobe ib_uverbs"),
        (lambda host: shutil.rmtree(host.root / "sys/class/infiniband/mlx5_0/ports/1/gid_attrs"), "no RoCE v2 GID"),
        (
            lambda host: host.write("sys/class/infiniband/mlx5_0/ports/1", state=INIT, link_layer="InfiniBand"),
            "opensm",
        ),
    ],
)
@pytest.mark.parametrize("nics", [[], ["mlx5_0"]])
def test_an_unusable_port_is_explained(host, spoil, reason, nics):
    host.connectx("mlx5_0", below_root(0), roce=["192.0.2.5"])
    spoil(host)
    with pytest.raises(TransportError, match=f"mlx5_0: .*{reason}"):
        rails(host, nics=nics)


def test_named_nics_replace_only_their_own_transports_choice(tmp_path):
    host = hosts.dgx_h100(tmp_path)
    nics = ["mlx5_7", " mlx5_2:1:1", "mlx5_8:1", ""]
    found = [(rail.device, rail.network) for rail in rails(host, nics=nics, gpu=host.gpus[0])]
    assert found == [("mlx5_7:1:0", ""), ("mlx5_2:1:1", ""), ("mlx5_8:1:3", "192.0.2.2")]
    assert names(host, "tcp", nics=nics) == ["127.0.0.1"]
    assert names(host, nics=["lo"], gpu=host.gpus[0]) == ["mlx5_0"]
    with pytest.raises(TransportError, match="GID 4 is empty"):
        rails(host, nics=["mlx5_2:1:4"])


def test_a_device_with_two_ports(host):
    host.connectx("mlx4_0", below_root(0))
    host.port("mlx4_0", 2)
    assert names(host) == ["mlx4_0:1", "mlx4_0:2"]
    host.set_state("mlx4_0", DOWN)
    assert [rail.device for rail in rails(host, nics=["mlx4_0"])] == ["mlx4_0:2:0"]


def test_a_named_nic_that_is_down_is_left_out_with_a_warning(host, caplog):
    host.connectx("mlx5_0", below_root(0), state=DOWN)
    host.connectx("mlx5_1", below_root(0, 1))
    assert names(host, nics=["mlx5_0", "mlx5_1"]) == ["mlx5_1"]
    assert "mlx5_0: the port is down" in caplog.text


def test_tcp_rails_are_named_by_address_or_interface(host):
    found = [(rail.name, rail.device, rail.network) for rail in rails(host, "tcp", nics=["127.0.0.2", "lo"])]
    assert found == [("127.0.0.2",) * 3, ("lo", "127.0.0.1", "127.0.0.1")]
    assert rails(host, "tcp", address="localhost") == [Nic("tcp", "localhost", "localhost", "127.0.0.1", frozenset())]


def test_emulated_efa_has_the_tcp_rails(host, monkeypatch):
    monkeypatch.setenv("WEIGHTSYNC_TEST_EFA_SEED", "0")
    assert rails(host, "efa", nics=["127.0.0.1", "127.0.0.2"]) == [
        Nic("efa", address, f"shuffled:0:{address}", address, frozenset()) for address in ("127.0.0.1", "127.0.0.2")
    ]
    assert not rails(host, "efa")[0].locks_memory and Nic("efa", "rdmap0s0", "rdmap0s0", "", frozenset()).locks_memory


@pytest.mark.parametrize(
    ("nics", "message"),
    [
        (["mlx5_9"], r"'mlx5_9', which is no .* it has mlx5_0, lo \(127.0.0.1\)"),
        (["203.0.113.77"], "no RDMA device, interface or address"),
        (["0.0.0.0"], "no RDMA device, interface or address"),
        (["mlx5_0:one"], "no RDMA device, interface or address"),
        (["mlx5_0:2"], "no such port; it has mlx5_0:1"),
        ([f"127.0.0.{n}" for n in range(1, 6)], "5 NICs for tcp .* at most 4"),
    ],
)
def test_bad_names_are_refused(host, nics, message):
    host.connectx("mlx5_0", below_root(0))
    check(["mlx5_0", "lo", "127.0.0.2", "127.0.0.3", "127.0.0.4"], host.root)
    with pytest.raises(ValueError, match=message):
        check(nics, host.root)


def test_a_machine_without_sysfs_has_shm_and_tcp(tmp_path):
    assert [len(choose(transport, host="127.0.0.1", root=tmp_path)) for transport in ("shm", "tcp")] == [1, 1]


def test_interfaces_are_those_of_the_callers_namespace():
    unshare = ["unshare", "--net", "--map-root-user"]
    if not shutil.which("ip") or subprocess.run([*unshare, "true"], check=False).returncode:
        (pytest.fail if os.environ.get("WEIGHTSYNC_TEST_STRICT") else pytest.skip)("needs ip and `unshare --net`")
    setup = "ip link add four type veth peer name bare; ip address add 192.0.2.9/24 dev four"
    program = """
import json
from weightsync.engine.topology import choose
print(json.dumps([rail.device for rail in choose("tcp", host="", nics=["four", "bare"])]))
"""
    command = [*unshare, "sh", "-ec", f'{setup}; exec "$@"', "-", sys.executable, "-c", program]
    result = subprocess.run(command, capture_output=True, text=True, timeout=60, check=True)
    assert json.loads(result.stdout) == ["192.0.2.9"]
    assert "bare: it has no IP address" in result.stderr

"""Two hosts as network namespaces, joined by one link that nftables can cut. Neither has a route to anywhere else."""

import subprocess
from contextlib import contextmanager
from pathlib import Path

import psutil

from tests.faults.players import PATIENCE_S, eventually

NEAR, FAR = "10.77.0.1", "10.77.0.2"

_CUT = """
table inet cut {
    chain input { type filter hook input priority 0; iifname "near" drop; }
    chain output { type filter hook output priority 0; oifname "near" drop; }
}
"""


@contextmanager
def far_host():
    """Makes this namespace, which must be new, the near host. Gives the prefix that runs a command on the far one."""
    assert _is_unused(), "run this under `unshare --net`: it changes the interfaces and firewall of its namespace"
    with subprocess.Popen(["unshare", "--net", "cat"], stdin=subprocess.PIPE) as holder:
        namespace = Path(f"/proc/{holder.pid}/ns/net")
        eventually(lambda: not namespace.samefile("/proc/self/ns/net"), "the far host's namespace")
        far = ["nsenter", f"--net={namespace}"]
        _run("ip", "link", "add", "near", "type", "veth", "peer", "name", "far", "netns", str(holder.pid))
        for prefix, link, address in ([], "near", NEAR), (far, "far", FAR):
            _run(*prefix, "ip", "address", "add", f"{address}/30", "dev", link)
            _run(*prefix, "ip", "link", "set", link, "up")
            _run(*prefix, "ip", "link", "set", "lo", "up")
        yield far


@contextmanager
def cut():
    """Drops every packet between the hosts, without a word to either."""
    _run("nft", "--file", "-", input=_CUT.encode())
    try:
        yield
    finally:
        _run("nft", "delete", "table", "inet", "cut")


def _is_unused():
    return not any(link.isup for link in psutil.net_if_stats().values())


def _run(*command, **options):
    subprocess.run(command, check=True, timeout=PATIENCE_S, **options)

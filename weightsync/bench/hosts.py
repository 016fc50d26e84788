"""Hosts as network namespaces around one switch, each on a link of its own that is limited in both directions.

A network namespace belongs to a thread. So each host is a thread of this process, and what it starts is on that host.
None has a route to anywhere else, and each vanishes with its last thread.
"""

import ctypes
import os
import shutil
import subprocess
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path
from typing import ParamSpec, TypeVar

from weightsync.bench.errors import BenchError

P = ParamSpec("P")
T = TypeVar("T")

MAX_HOSTS = 253
_CLONE_NEWNET = 0x40000000
_TIMEOUT_S = 60.0
_libc = ctypes.CDLL(None, use_errno=True)


class Host:
    def __init__(self, number: int) -> None:
        self.number = number
        self._thread = ThreadPoolExecutor(1, f"host-{number}")
        if self.call(lambda: _libc.unshare(_CLONE_NEWNET)):
            self.close()
            raise BenchError("cannot make a network namespace; run it as root, or under `unshare --map-root-user`")
        self.thread_id = self.call(threading.get_native_id)
        self.namespace = f"/proc/{os.getpid()}/task/{self.thread_id}/ns/net"

    def call(self, function: Callable[P, T], *args: P.args, **kwargs: P.kwargs) -> T:
        return self._thread.submit(function, *args, **kwargs).result(_TIMEOUT_S)

    def run(self, program: str, script: str) -> None:
        """Feeds lines to `ip`, `tc` or `nft`."""
        if not (path := shutil.which(program, path=os.pathsep.join([*os.get_exec_path(), "/usr/sbin", "/sbin"]))):
            raise BenchError(f"`{program}` is missing; install {'nftables' if program == 'nft' else 'iproute2'}")
        command = [path, "--file" if program == "nft" else "-batch", "-"]
        result = self.call(lambda: subprocess.run(command, input=script, text=True, capture_output=True))
        if result.returncode:
            raise BenchError(f"`{program}` failed: {result.stderr.strip()}; it needs veth, bridge and sch_tbf")

    def close(self) -> None:
        self._thread.shutdown(wait=False)


def enter(namespace: str) -> None:
    """Moves the calling thread, and those that it starts later, to a host."""
    with Path(namespace).open() as file:
        if _libc.setns(file.fileno(), _CLONE_NEWNET):
            raise BenchError(f"cannot enter a network namespace: {os.strerror(ctypes.get_errno())}")


def address(host: Host) -> str:
    """In a star."""
    return f"10.79.0.{host.number or MAX_HOSTS + 1}"


@contextmanager
def star(count: int, mbps: float) -> Iterator[tuple[Host, list[Host]]]:
    """Gives the switch, which has an address too, and the hosts."""
    # The bucket holds 4 ms, which a busy machine's late timer would otherwise lose, and at least one large segment.
    limit = f"root tbf rate {mbps:f}mbit burst {max(round(mbps * 1e6 / 8 * 0.004), 70_000)} latency 20ms\n"
    with ExitStack() as stack:
        switch, *hosts = (stack.enter_context(closing(Host(number))) for number in range(count + 1))
        switch.run("ip", f"link add name hub type bridge\naddress add {address(switch)}/24 dev hub\n")
        switch.run("ip", "link set hub up\nlink set lo up\n")
        for host in hosts:
            port = f"port{host.number}"
            switch.run("ip", f"link add name {port} type veth peer name wire netns {host.thread_id}\n")
            switch.run("ip", f"link set {port} master hub up\n")
            host.run("ip", f"address add {address(host)}/24 dev wire\nlink set wire up\nlink set lo up\n")
            switch.run("tc", f"qdisc add dev {port} {limit}")
            host.run("tc", f"qdisc add dev wire {limit}")
        yield switch, hosts

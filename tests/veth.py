"""Two hosts as network namespaces, joined by veth pairs: one for the store, and four rails on subnets of their own."""

import os
import shutil
from contextlib import contextmanager
from pathlib import Path

import pytest

from weightsync.bench import hosts
from weightsync.bench.errors import BenchError

RAILS = ("rail0", "rail1", "rail2", "rail3")


class Host(hosts.Host):
    def __init__(self, number):
        self.rails = RAILS
        try:
            super().__init__(number)
        except BenchError:
            _unavailable("making a network namespace takes root, or `scripts/isolate`")

    def address(self, interface):
        return f"10.78.{('store', *RAILS).index(interface)}.{self.number}"

    def received(self):
        """The bytes that each rail has taken in, also those that the firewall then dropped."""
        lines = self.call(Path("/proc/thread-self/net/dev").read_text).splitlines()[2:]
        counters = {name.strip(): int(rest.split()[0]) for name, rest in (line.split(":") for line in lines)}
        return [counters[rail] for rail in RAILS]

    @contextmanager
    def metered(self):
        """Gives a list, which afterwards has the bytes that came in on each rail."""
        nbytes, before = [], self.received()
        yield nbytes
        nbytes += [now - then for now, then in zip(self.received(), before, strict=True)]

    def keep_only(self, rails):
        """Takes the other rails' addresses away, and with them their routes."""
        self.rails = rails
        self.run("ip", "".join(f"address flush dev {rail}\n" for rail in RAILS if rail not in rails))

    def unplug(self, rail):
        self.run("ip", f"link set {rail} down")

    def drop(self, rail, after_bytes=0):
        """Drops what comes in, without a word to either end. The first `after_bytes` pass."""
        quota = f"quota over {after_bytes} bytes" if after_bytes else ""
        self.run("nft", f'add rule inet faults input iifname "{rail}" {quota} drop')

    def repair(self):
        self.run("nft", "flush chain inet faults input")
        self.run("ip", "".join(f"link set {rail} up\n" for rail in RAILS))


@contextmanager
def two_hosts():
    if missing := [name for name in ("ip", "nft") if not shutil.which(name)]:
        _unavailable(f"needs {' and '.join(missing)}")
    near, far = Host(1), Host(2)
    try:
        interfaces = ("store", *RAILS)
        near.run(
            "ip", "".join(f"link add name {n} type veth peer name {n} netns {far.thread_id}\n" for n in interfaces)
        )
        for host in near, far:
            lines = [f"address add {host.address(name)}/24 dev {name}\nlink set {name} up\n" for name in interfaces]
            host.run("ip", "".join([*lines, "link set lo up\n"]))
            host.run("nft", "table inet faults { chain input { type filter hook input priority 0; }; }")
        yield near, far
    finally:
        near.close()
        far.close()


def _unavailable(reason):
    (pytest.fail if os.environ.get("WEIGHTSYNC_TEST_STRICT") else pytest.skip)(reason)

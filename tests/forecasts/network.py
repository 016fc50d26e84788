"""Hosts as network namespaces around one switch. Each has a link of its own, limited to one rate in both directions."""

from contextlib import ExitStack, closing, contextmanager
from subprocess import run

from tests.veth import Host

SWITCH_ADDRESS = "10.79.0.254"


@contextmanager
def star(count, mbps):
    """Gives the switch, which has an address too, and the hosts. None has a route to anywhere else."""

    def limit(host, interface):
        # The bucket holds what a busy machine's late timer would otherwise lose. The queue holds 20 ms.
        bucket = ["rate", f"{mbps}mbit", "burst", str(max(round(mbps * 1e6 / 8 * 0.004), 70_000)), "latency", "20ms"]
        host.call(run, ["tc", "qdisc", "add", "dev", interface, "root", "tbf", *bucket], check=True)

    with ExitStack() as stack:
        switch, *hosts = (stack.enter_context(closing(Host(number))) for number in range(count + 1))
        switch.run("ip", f"link add name hub type bridge\naddress add {SWITCH_ADDRESS}/24 dev hub\n")
        switch.run("ip", "link set hub up\nlink set lo up\n")
        for number, host in enumerate(hosts, 1):
            port = f"port{number}"
            switch.run("ip", f"link add name {port} type veth peer name wire netns {host.thread_id}\n")
            switch.run("ip", f"link set {port} master hub up\n")
            host.run("ip", f"address add 10.79.0.{number}/24 dev wire\nlink set wire up\nlink set lo up\n")
            limit(switch, port)
            limit(host, "wire")
        yield switch, hosts

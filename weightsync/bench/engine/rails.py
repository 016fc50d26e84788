"""`weightsync bench rails`: a large write between two hosts, striped over rate-limited veth pairs."""

import os
from collections.abc import Sequence
from contextlib import closing
from functools import partial

from weightsync.bench import hosts
from weightsync.bench.crew import Crew, Member
from weightsync.bench.engine import receiver
from weightsync.bench.engine.methods import Method, Site
from weightsync.bench.engine.pool import Case
from weightsync.bench.engine.sender import Effort, Sender
from weightsync.bench.report import Report, Target, say

CASE = Case(32 << 20)
_BOUNDS = {2: 1.9, 4: 3.6}
"""By the number of rails: the speed, over one's."""
_COUNTS = (1, *_BOUNDS)
_BURST_BYTES = 128 << 10  # Two of TCP's largest segments. A write's first bytes pass at once, so it must be small.


def run(link_gbps: float, rounds: int) -> Report:
    say(f"Timing {CASE} over rails of {link_gbps:g} Gbit/s")
    with closing(hosts.Host(1)) as near, closing(hosts.Host(2)) as far:
        ours, theirs = _join(near, far, link_gbps)
        with Crew({Member("trainer", 0): partial(_Near, near.namespace, far.namespace)}) as crew:
            [speeds] = crew.call(_Near.measure, ours, theirs, CASE, rounds).values()
    rows = [
        [str(count), f"{speed / 1e6:,.1f}", f"{8 * speed / (count * link_gbps * 1e9):.0%}"]
        for count, speed in speeds.items()
    ]
    return Report(
        f"Writes of {CASE} over veth rails of {link_gbps:g} Gbit/s each, checked bit for bit",
        [[["Rails", "MB/s", "of their limit"], *rows]],
        {"link_gbps": link_gbps, "cases": [{"rails": n, "bytes_per_second": speed} for n, speed in speeds.items()]},
        [Target(f"{n} rails, over one", speeds[n] / speeds[1], "at least", low) for n, low in _BOUNDS.items()],
    )


def _join(near: hosts.Host, far: hosts.Host, link_gbps: float) -> Sequence[Site]:
    """Only the direction of the writes is limited."""
    limit = f"root tbf rate {1000 * link_gbps:f}mbit burst {_BURST_BYTES} latency 100ms"
    addresses = {host: [f"10.0.{rail}.{host.number}" for rail in range(max(_COUNTS))] for host in (near, far)}
    for rail in range(max(_COUNTS)):
        near.run("ip", f"link add name rail{rail} type veth peer name rail{rail} netns {far.thread_id}\n")
        for host, own in addresses.items():
            host.run("ip", f"address add {own[rail]}/24 dev rail{rail}\nlink set rail{rail} up\nlink set lo up\n")
        near.run("tc", f"qdisc add dev rail{rail} {limit}\n")
    return [Site(own[0], tuple(own)) for own in addresses.values()]


class _Near:
    """The sender's process, which starts the receiver's on the far host."""

    def __init__(self, near: str, far: str) -> None:
        self._near, self._far = near, far
        for name in ("WEIGHTSYNC_HOST", "WEIGHTSYNC_NICS"):
            os.environ.pop(name, None)

    def measure(self, ours: Site, theirs: Site, case: Case, rounds: int) -> dict[int, float]:
        """Bytes a second, by the number of rails."""
        # One write at a time, so that only striping can use several rails. The cache does not matter at these rates.
        effort = Effort(case.nbytes, rounds, depth=1)
        hosts.enter(self._far)
        with receiver.started(theirs) as control:
            hosts.enter(self._near)
            with Sender(control, ours, effort) as sender:
                for count in _COUNTS:
                    sender.open(Method("weightsync", "tcp", count))
                sender.warm_up()
                results = sender.compare(case, with_latency=False)
        return {result.method.rails: result.bytes_per_second for result in results}

    def close(self) -> None:
        pass

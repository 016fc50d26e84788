"""A whole run: finds the other process, and compares the methods on each transport."""

import socket
from collections.abc import Collection, Iterator, Sequence
from contextlib import closing, contextmanager

from weightsync.bench import nixl_agent
from weightsync.bench.engine import receiver
from weightsync.bench.engine.control import Bare, Control
from weightsync.bench.engine.methods import TIMEOUT_S, Method, Site, methods_on
from weightsync.bench.engine.pool import Case
from weightsync.bench.engine.report import report
from weightsync.bench.engine.sender import Effort, Sender
from weightsync.bench.errors import BenchError
from weightsync.bench.report import Report, say
from weightsync.engine import Engine
from weightsync.errors import UsageError

PAGES_PER_WRITE = 256


def run(
    peer: str | None, transports: Sequence[str], kinds: Collection[str], cases: Sequence[Case], effort: Effort
) -> Report:
    """With no `transports`, on all that reach the peer. With no `peer`, to a process that it starts."""
    if (largest := max(cases, key=lambda case: case.nbytes)).nbytes > effort.pool_bytes:
        raise UsageError(f"--pool-mib: a write of {largest} does not fit in {effort.pool_bytes >> 20} MiB; raise it")
    results, skipped = [], {}
    with _reach(peer) as (control, site):
        for transport in _usable(control, site, transports):
            with Sender(control, site, effort) as sender:
                for method in (method for method in methods_on(transport) if method.kind in kinds):
                    if reason := _open(sender, method):
                        skipped[str(method)] = reason
                sender.warm_up()
                for case in cases:
                    say(f"Timing {transport}, {case}")
                    results += sender.compare(case)
    if not results and not skipped:
        raise UsageError("--methods: none has such writes; memcpy is for shm, socket for tcp, and neither has pages")
    return report(effort, results, skipped)


def listen(address: str) -> None:
    """Serves the first sender that connects."""
    host, port = _split("--listen", address)
    try:
        listener = socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except OSError as error:
        raise UsageError(f"--listen: cannot listen on {address}: {error}; give an address of this host") from None
    with listener:
        shown = f"[{host}]" if ":" in host else host
        say(f"On the other host, run: weightsync bench engine --peer {shown}:{listener.getsockname()[1]}")
        stream = listener.accept()[0]
    with closing(Control(stream)) as control:
        receiver.serve(control, Site(stream.getsockname()[0]))


@contextmanager
def _reach(peer: str | None) -> Iterator[tuple[Control, Site]]:
    if peer is None:
        with receiver.started(site := Site("127.0.0.1")) as control:
            yield control, site
        return
    host, port = _split("--peer", peer)
    if not port:
        raise UsageError(f"--peer: {peer} has no port; give the ADDRESS:PORT that --listen printed")
    try:
        stream = socket.create_connection((host, port), TIMEOUT_S)
    except OSError as error:
        raise BenchError(f"cannot reach {peer}: {error}; start `weightsync bench engine --listen` there") from None
    with closing(Control(stream)) as control:
        yield control, Site(stream.getsockname()[0])


def _split(flag: str, address: str) -> tuple[str, int]:
    host, port = (address, "0") if address.endswith("]") or ":" not in address else address.rsplit(":", 1)
    if not (host and port.isdecimal() and int(port) < 1 << 16 and (":" not in host or host.endswith("]"))):
        raise UsageError(f"{flag}: cannot read {address!r}; write it like 10.0.0.1:7000 or [fd00::1]:7000")
    return host.strip("[]"), int(port)


def _usable(control: Control, site: Site, wanted: Sequence[str]) -> Sequence[str]:
    scope, *theirs = control.ask(Bare(order="hello")).split()
    with Engine(host=site.host) as engine:
        obstacles = {name: "the peer does not have it" for name in engine.transports if name not in theirs}
        if scope != engine.mailbox.scope:
            obstacles["shm"] = "the peer has another host, network namespace or user"
        obstacles |= engine.missing
        for name in wanted:
            if name in obstacles:
                raise BenchError(f"--transport {name}: {obstacles[name]}")
        if usable := wanted or [name for name in engine.transports if name not in obstacles]:
            return usable
    raise BenchError("no transport reaches the peer: " + "; ".join(f"{name}: {why}" for name, why in obstacles.items()))


def _open(sender: Sender, method: Method) -> str | None:
    """Why NIXL is left out, if it is. The other methods must work."""
    if method.kind == "nixl" and (reason := nixl_agent.why_missing()):
        return reason
    try:
        sender.open(method)
    except BenchError as error:
        if method.kind != "nixl":
            raise
        return str(error).removeprefix(f"{method}: ")
    return None

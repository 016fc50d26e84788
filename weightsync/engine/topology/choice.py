"""A transport's rails: the NICs that the user named, or else the best ones."""

import logging
import os
import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from weightsync.engine.topology import interfaces, rdma, sysfs
from weightsync.engine.topology.pairing import MAX_RAILS, share_out, without_gpu
from weightsync.engine.topology.rdma import Port
from weightsync.engine.topology.sysfs import Place
from weightsync.errors import TransportError

logger = logging.getLogger(__name__)

_RDMA_NAME = re.compile(r"([^:]+)(?::([0-9]+)(?::([0-9]+))?)?")
_NO_DEVICE = {
    "verbs": "this host has no InfiniBand or RoCE device; if `lspci` shows one, load its driver (`modprobe mlx5_ib`)",
    "efa": "this host has no EFA device; on AWS, launch the instance with EFA interfaces and install the EFA driver",
}


@dataclass(frozen=True)
class Nic:
    """One end of a rail."""

    transport: str
    name: str  # As users write it.
    device: str  # What the transport opens. tcp: an address. verbs: device:port:GID index. efa: the device's name.
    network: str  # The IP address by which rails are paired with a peer's, or "".
    cpus: frozenset[int]  # Where its progress thread should run. Empty means anywhere.
    gbit_per_s: float = 0.0  # 0 if unknown.

    @property
    def locks_memory(self) -> bool:
        return self.transport in ("verbs", "efa") and not self.device.startswith("shuffled:")


def choose(
    transport: str, *, host: str, nics: Sequence[str] = (), gpu: str | None = None, root: Path = Path("/")
) -> list[Nic]:
    """From 1 to MAX_RAILS rails, or TransportError. `gpu` is a PCI address. `nics` must pass `check`."""
    if transport == "efa" and (seed := os.environ.get("WEIGHTSYNC_TEST_EFA_SEED")):
        rails = choose("tcp", host=host, nics=nics, gpu=gpu, root=root)
        return [replace(rail, transport="efa", device=f"shuffled:{seed}:{rail.device}") for rail in rails]
    named = by_transport(nics, root).get(transport, [])
    place = sysfs.find_gpu(root, gpu) if gpu else None
    match transport:
        case "shm":
            return [Nic("shm", "shm", "", "", _cpus(sysfs.numa_nodes(root), place))]
        case "tcp":
            return _tcp_rails(root, host, named, place)
        case "verbs" | "efa":
            ports = _named_ports(root, transport, host, named) if named else _best_ports(root, transport, host, place)
            nodes = sysfs.numa_nodes(root)
            return [
                Nic(transport, port.name, _device(port), port.network, _cpus(nodes, place, port.place), port.gbit_per_s)
                for port in ports
            ]
    raise ValueError(f"there is no transport {transport!r}; use shm, tcp, verbs or efa")


def check(nics: Sequence[str], root: Path = Path("/")) -> None:
    """Raises ValueError for a name that is no NIC here, or for too many of one transport."""
    by_transport(nics, root)


def by_transport(nics: Sequence[str], root: Path = Path("/")) -> dict[str, list[str]]:
    """Checks the names, and sorts them by the transport that each belongs to."""
    named = defaultdict(list)
    for name in filter(None, map(str.strip, nics)):
        named[_transport_of(name, root)].append(name)
    for transport, names in named.items():
        if len(names) > MAX_RAILS:
            raise ValueError(
                f"WEIGHTSYNC_NICS names {len(names)} NICs for {transport} ({', '.join(names)}), "
                f"but a rank has at most {MAX_RAILS} rails; name fewer"
            )
    return dict(named)


def _transport_of(name: str, root: Path) -> str:
    devices = rdma.devices(root)
    if (match := _RDMA_NAME.fullmatch(name)) and match[1] in devices:
        numbers = rdma.port_numbers(root, match[1])
        if match[2] and int(match[2]) not in numbers:
            have = ", ".join(f"{match[1]}:{number}" for number in numbers)
            raise ValueError(f"WEIGHTSYNC_NICS names {name!r}, but {match[1]} has no such port; it has {have}")
        return devices[match[1]]
    address = interfaces.parse(name)
    if interfaces.is_local(address) if address else name in interfaces.names():
        return "tcp"
    here = [f"{each} ({interfaces.address_of(each) or 'no address'})" for each in interfaces.names()]
    raise ValueError(
        f"WEIGHTSYNC_NICS names {name!r}, which is no RDMA device, interface or address of this host; "
        f"it has {', '.join([*devices, *here])}"
    )


def _tcp_rails(root: Path, host: str, named: Sequence[str], gpu: Place | None) -> list[Nic]:
    addresses = [(name, name if interfaces.parse(name) else interfaces.address_of(name)) for name in named]
    problems = {name: "it has no IP address; give it one with `ip address add`" for name, at in addresses if not at}
    addresses = [(name, address) for name, address in addresses if address]
    _report("tcp", problems, any_left=bool(addresses) or not named)
    nodes, rails = sysfs.numa_nodes(root), []
    for name, address in addresses or [(host, host)]:
        network = interfaces.resolve(address)
        place = interfaces.place_at(root, network) if len(nodes) > 1 else None
        rails.append(Nic("tcp", name, address, network, _cpus(nodes, gpu, place), interfaces.speed_at(root, network)))
    return rails


def _named_ports(root: Path, transport: str, host: str, named: Sequence[str]) -> list[Port]:
    """A device that is named without a port gives its first usable one."""
    chosen, problems = [], {}
    for name in named:
        device, number, gid = (*name.split(":"), "", "")[:3]
        ports = rdma.ports(root, transport, host, only=device, gid=int(gid) if gid else None)
        ports = [port for port in ports if not number or port.number == int(number)]
        if usable := [port for port in ports if not port.problem]:
            chosen.append(replace(usable[0], name=name))
        else:
            problems[name] = ports[0].problem if ports else "it has no port; reload its driver"
    _report(transport, problems, any_left=bool(chosen))
    return chosen


def _best_ports(root: Path, transport: str, host: str, gpu: Place | None) -> list[Port]:
    ports = rdma.ports(root, transport, host)
    if not ports:
        raise TransportError(_NO_DEVICE[transport])
    if all(port.problem for port in ports):
        _report(transport, {port.name: port.problem for port in ports}, any_left=False)
    gpus = sysfs.gpus(root)
    if gpu:
        return share_out(gpus if gpu in gpus else [*gpus, gpu], ports)[gpu]
    allowed = os.sched_getaffinity(0)
    return without_gpu(gpus, ports, [node for node, cpus in sysfs.numa_nodes(root).items() if cpus & allowed])


def _report(transport: str, problems: dict[str, str], *, any_left: bool) -> None:
    """A rank can start with some of its rails, as it can go on when one fails later."""
    names = defaultdict(list)
    for name, problem in problems.items():
        names[problem].append(name)
    text = ". ".join(f"{', '.join(alike)}: {problem}" for problem, alike in names.items())
    if not any_left:
        raise TransportError(f"no NIC can be used for {transport}. {text}")
    if problems:
        logger.warning("%s goes without a NIC that WEIGHTSYNC_NICS names. %s", transport, text)


def _device(port: Port) -> str:
    return port.device if port.transport == "efa" else f"{port.device}:{port.number}:{port.gid_index}"


def _cpus(nodes: dict[int, frozenset[int]], *places: Place | None) -> frozenset[int]:
    """The allowed CPUs of the first place whose node is known."""
    known = [nodes[place.node] for place in places if place and place.node in nodes]
    return known[0] & os.sched_getaffinity(0) if known and len(nodes) > 1 else frozenset()

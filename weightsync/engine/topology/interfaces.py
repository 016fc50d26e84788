"""Network interfaces and their addresses. The kernel is asked, since /sys may show another network namespace."""

import errno
import fcntl
import socket
import struct
import sys
from ipaddress import IPv4Address, IPv6Address, ip_address
from pathlib import Path

from weightsync.engine.topology.sysfs import Place, place_of, read

_SIOCGIFADDR = 0x8915
_IFREQ = struct.Struct("16s4x4s16x")  # The name, then the address within a sockaddr_in.

Address = IPv4Address | IPv6Address


def names() -> list[str]:
    try:
        return [name for _, name in socket.if_nameindex()]
    except OSError:  # A sandbox may forbid netlink.
        return [line.partition(":")[0].strip() for line in read(Path("/proc/thread-self/net/dev")).splitlines()[2:]]


def address_of(interface: str) -> str:
    """Its first IPv4 address, else its first routable IPv6 address, else ""."""
    try:
        with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as probe:
            reply = fcntl.ioctl(probe, _SIOCGIFADDR, _IFREQ.pack(interface.encode(), b""))
        return str(IPv4Address(_IFREQ.unpack(reply)[1]))
    except OSError:
        rows = map(str.split, read(Path("/proc/thread-self/net/if_inet6")).splitlines())
        addresses = (IPv6Address(int(row[0], 16)) for row in rows if row[-1] == interface)
        return next((str(address) for address in addresses if not address.is_link_local), "")


def parse(text: str) -> Address | None:
    try:
        return ip_address(text)
    except ValueError:
        return None


def resolve(host: str) -> str:
    """The IP address that a host name stands for, or "". An address is not looked up."""
    if address := parse(host):
        return str(address)
    try:
        found = socket.getaddrinfo(host, None, type=socket.SOCK_STREAM)
    except (OSError, UnicodeError):
        return ""
    return str(min(found, key=lambda each: each[0] != socket.AF_INET)[4][0])


def is_local(address: Address) -> bool:
    """Whether peers could reach this network namespace at the address."""
    if address.is_unspecified or address.is_multicast:
        return False
    try:
        with socket.socket(socket.AF_INET if address.version == 4 else socket.AF_INET6, socket.SOCK_DGRAM) as probe:
            probe.bind((str(address), 0))
    except OSError as error:
        return error.errno not in (errno.EADDRNOTAVAIL, errno.EAFNOSUPPORT, errno.EINVAL)
    return True


def place_at(root: Path, address: str) -> Place:
    """The place of the interface that has an address."""
    return place_of(folder) if (folder := _folder_at(root, address)) else Place()


def speed_at(root: Path, address: str) -> float:
    """In Gbit/s, or 0 if it is unknown."""
    speed = read(folder / "speed") if (folder := _folder_at(root, address)) else ""
    return int(speed) / 1000 if speed.isdigit() else 0.0


def is_on_link(address: str) -> bool:
    """Whether an IPv4 address is reached without a router."""
    rows = (line.split() for line in read(Path("/proc/thread-self/net/route")).splitlines()[1:])
    parsed = parse(address)
    if not isinstance(parsed, IPv4Address):
        return False
    wanted = int.from_bytes(parsed.packed, sys.byteorder)
    routes = [[int(row[column], 16) for column in (1, 2, 7)] for row in rows]
    return any(mask and not gateway and wanted & mask == network for network, gateway, mask in routes)


def _folder_at(root: Path, address: str) -> Path | None:
    """Only if /sys shows that very interface."""
    for name in names():
        folder = root / "sys/class/net" / name
        if address and address_of(name) == address and read(folder / "ifindex") == str(socket.if_nametoindex(name)):
            return folder
    return None

"""Which replicas the trainers write to, and which get a version from another replica.

Replicas with the same layout can form a *chain*: each rank forwards what it gets, piece by piece, to the same rank of
the next. A chain costs the trainers one copy, and its last replica is only a few pieces behind its first.
"""

from collections.abc import Mapping
from contextlib import suppress
from ipaddress import ip_address
from typing import NamedTuple, TypeVar

T = TypeVar("T")

# A route has 64 pieces, so the last of this many replicas would be a quarter of a transfer late.
MAX_CHAIN = 16


class Site(NamedTuple):
    """A replica that could be in a chain. A speed of 0 is unknown."""

    layout: str
    """Equal for replicas whose ranks have the same manifests."""
    host: str
    gbps: float
    """Of all its NICs."""
    trainers_gbps: float
    """Of all theirs."""
    is_far: bool = False
    """Whether the way here may have a slower link, as it may through a router."""


def chains(sites: Mapping[T, Site]) -> list[list[T]]:
    """Replicas of one layout, in as many chains as the trainers can feed at full speed. A chain of one is direct.

    The far and the slow come last, where they hold up nobody. Neighbours in address follow each other, so a chain
    enters a remote network once, and does not come back.
    """
    order = sorted(sites, key=lambda key: (sites[key].is_far, -sites[key].gbps, _address(sites[key].host)))
    fastest = max((site.gbps for site in sites.values()), default=0)
    supply = min((0 if site.is_far else site.trainers_gbps for site in sites.values()), default=0)
    count = min(max(int(supply / fastest) if fastest else 0, -(-len(order) // MAX_CHAIN)), len(order))
    return [order[len(order) * chain // count : len(order) * (chain + 1) // count] for chain in range(count)]


def _address(host: str) -> bytes:
    with suppress(ValueError):
        return ip_address(host).packed
    return ".".join(reversed(host.split("."))).encode()

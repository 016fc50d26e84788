"""A link's rails: which NICs face each other, which of those paths work, and what travels on each."""

import errno
import ipaddress
import threading
from collections import Counter
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from functools import partial
from typing import TYPE_CHECKING, NamedTuple

from weightsync._native import engine as native
from weightsync.engine.counter import Share, signal_of, split
from weightsync.engine.descriptor import Descriptor, doors_of
from weightsync.errors import TransportError

if TYPE_CHECKING:
    from weightsync.engine.core import Core

# A shorter stripe costs more in latency than it gains.
MIN_STRIPE_BYTES = 128 << 10
# How long the first writes wait for the other rails, once one has answered.
GATHER_S = 0.1

NOTHING = native.Payload.of_buffer(b"", 0, 0)


def pair(ours: Sequence[str], theirs: Sequence[str]) -> list[tuple[int, int]]:
    """Gives every NIC on both sides a partner, by their IP addresses: the nearest, and among those the least used."""
    pairs: list[tuple[int, int]] = []
    mine, its = Counter[int](), Counter[int]()
    candidates = [(i, j) for i in range(len(ours)) for j in range(len(theirs))]

    def distance(at: tuple[int, int]) -> tuple[int, int, int]:
        # Within a usual subnet hosts are numbered by chance, so there an even load comes first.
        bits, subnet_bits = _differing_bits(ours[at[0]], theirs[at[1]])
        return max(bits, subnet_bits), mine[at[0]] + its[at[1]], bits

    while open_ones := [(i, j) for i, j in candidates if not (mine[i] and its[j])]:
        pairs.append(best := min(open_ones, key=distance))
        mine[best[0]] += 1
        its[best[1]] += 1
    return sorted(pairs)


def _differing_bits(one: str, other: str) -> tuple[int, int]:
    """How many bits follow the part that two addresses have in common, and how many a usual subnet leaves to hosts."""
    try:
        first, second = ipaddress.ip_address(one), ipaddress.ip_address(other)
    except ValueError:
        return 128, 0
    return (int(first) ^ int(second)).bit_length(), 8 if first.version == 4 else 64


class _Waiting(NamedTuple):
    ticket: int
    start: Callable[[], None]
    is_write: bool
    imm: int | None


class Rails:
    """The native links to one region. Its methods are called with the engine's lock held.

    Where there are several, a rail carries nothing until an empty write has crossed it. So a new link avoids the rails
    that are down. It takes up one that answers late, but not one that has failed.
    """

    def __init__(self, core: "Core", target: Descriptor, transport: str) -> None:
        self._lock, self._dispatcher = core.lock, core.dispatcher
        self.name = f"the {transport} link to {target.host} is down"
        self.broken = Future[None]()
        self.broken.set_running_or_notify_cancel()
        self.ready: list[native.Link] = []
        self.only: native.Link | None = None
        """Where there is nothing to choose, until the link is closed."""
        self._for_messages = not target.nbytes
        self._all: list[native.Link] = []
        self._waiting: list[_Waiting] | None = []
        self._timer: threading.Timer | None = None
        self._turn = self._steps_of_the_lost = 0
        self._has_lost_one = self._is_closed = False

        ports = core.transports.ports
        nics, doors = [nic for nic in ports if nic.transport == transport], doors_of(target, transport)
        pairs = pair([nic.network for nic in nics], [door.network for door in doors])
        self.direct = all(door.direct for door in doors)
        ends = []
        for ours, theirs in pairs:
            ticket, end = self._dispatcher.issue(self.name)
            address, port = bytes.fromhex(doors[theirs].address), ports[nics[ours]]
            self._all.append(native.Link(port, address, target.key, target.nbytes, doors[theirs].direct, ticket))
            ends.append(end)
        if len(pairs) == 1:
            self.ready, self.only, self._waiting = list(self._all), self._all[0], None
        for rail, end in zip(list(self._all), ends, strict=True):
            end.add_done_callback(partial(self._on_end, rail))
            if self._waiting is not None and rail in self._all:
                ticket, probe = self._dispatcher.issue(self.name)
                probe.add_done_callback(partial(self._on_probe, rail))
                rail.write(ticket, NOTHING, None)

    @property
    def steps(self) -> int:
        return self._steps_of_the_lost + sum(rail.steps for rail in list(self._all))

    def send(self, message: bytes) -> Future[None]:
        if len(message) > native.MAX_MESSAGE_BYTES:
            raise ValueError(f"a message has at most {native.MAX_MESSAGE_BYTES} bytes, not {len(message)}")
        ticket, future = self._issue(None)
        if self._waiting is None:
            self._send(ticket, message)
        else:
            self._waiting.append(_Waiting(ticket, partial(self._send, ticket, message), False, None))
        return future

    def write(self, payload: native.Payload, imm: int | Share | None, owner: object) -> Future[None]:
        ticket, future = self._issue((payload, owner))
        if self._waiting is None:
            self._write(ticket, payload, imm)
        else:
            value = imm.imm if isinstance(imm, Share) else imm
            self._waiting.append(_Waiting(ticket, partial(self._write, ticket, payload, imm), True, value))
        return future

    def cancel(self, imm: int | None) -> Future[None]:
        ticket, future = self._issue(None)
        if self._waiting is not None:  # Nothing has left yet.
            for each in [each for each in self._waiting if each.is_write and imm in (None, each.imm)]:
                self._waiting.remove(each)
                self._dispatcher.hub.finish(each.ticket, native.CANCELLED)
        asked = self.ready if self._waiting is None else []
        self._dispatcher.divide(ticket, len(asked) + 1)
        for rail in asked:
            rail.cancel(ticket, imm)
        # What a broken rail had sent may still be on its way.
        self._dispatcher.hub.finish(ticket, errno.ECONNRESET if self._has_lost_one else 0)
        return future

    def close(self) -> None:
        self._is_closed, self.only = True, None
        self._fail_waiting(errno.ECANCELED)
        for rail in list(self._all):
            rail.close()

    def _issue(self, lent: object) -> tuple[int, Future[None]]:
        if self._is_closed:
            raise TransportError(f"{self.name}: it was closed here")
        return self._dispatcher.issue(self.name, lent)

    def _send(self, ticket: int, message: bytes) -> None:
        """On one rail, so that messages keep their order."""
        self.ready[0].send(ticket, message)

    def _write(self, ticket: int, payload: native.Payload, imm: int | Share | None) -> None:
        rails = self.ready
        if len(rails) == 1:
            rails[0].write(ticket, payload, signal_of(imm))
            return
        stripes = max(min(len(rails), payload.nbytes // MIN_STRIPE_BYTES), 1)
        shares = [imm] * stripes if imm is None or stripes == 1 else split(imm, stripes)
        self._dispatcher.divide(ticket, stripes)
        for stripe, share in enumerate(shares):
            self._turn += 1
            rails[self._turn % len(rails)].write(ticket, payload, signal_of(share), stripe, stripes)

    # ---- On the dispatcher's thread, or the timer's ----

    def _on_probe(self, rail: native.Link, probe: Future[None]) -> None:
        with self._lock:
            if probe.exception() or self._is_closed or rail not in self._all:
                return
            self.ready.append(rail)
            if self._for_messages:  # They need only one, and a large group has thousands of such links.
                for other in [other for other in self._all if other is not rail]:
                    self._drop(other)
            if len(self.ready) == len(self._all):
                self._release()
            elif self._waiting is not None and not self._timer:
                self._timer = threading.Timer(GATHER_S, self._release)
                self._timer.daemon = True
                self._timer.start()

    def _release(self) -> None:
        with self._lock:
            if self.ready and self._waiting is not None:
                for each in self._stop_waiting():
                    each.start()
            self._timer = None

    def _on_end(self, rail: native.Link, end: Future[None]) -> None:
        with self._lock:
            if rail not in self._all:
                return
            if len(self._all) > 1:
                self._drop(rail)
                if not self.ready and self._waiting is None:
                    self._waiting = []  # For a rail that has yet to answer.
                elif len(self.ready) == len(self._all):
                    self._release()
                return
            # The last one stays, since it fails each later operation with the cause.
            self.ready = [rail]
            self._release()
        self.broken.set_exception(end.exception())

    def _drop(self, rail: native.Link) -> None:
        self._all.remove(rail)
        self._steps_of_the_lost += rail.steps
        if rail in self.ready:
            self.ready.remove(rail)
            self._has_lost_one = True
        rail.close()

    def _stop_waiting(self) -> list[_Waiting]:
        if self._timer:
            self._timer.cancel()
        waiting, self._waiting = self._waiting or [], None
        return waiting

    def _fail_waiting(self, error: int) -> None:
        for each in self._stop_waiting():
            self._dispatcher.hub.finish(each.ticket, error)

"""The engine, as its user sees it."""

import os
from collections.abc import Callable, Sequence
from typing import Self

from weightsync.engine import gpus, topology
from weightsync.engine.core import Core
from weightsync.engine.counter import ImmCounter
from weightsync.engine.descriptor import Descriptor
from weightsync.engine.limits import DESCRIPTORS_TO_START, require_descriptors
from weightsync.engine.link import Link
from weightsync.engine.memory import NO_MEMORY, Segments, SharedMemory, Source, as_segments
from weightsync.engine.region import Pin, Region
from weightsync.engine.transports import allowed


class Engine:
    """One process's end of the transfers, with a progress thread for each NIC of each transport.

    `transport` is "shm", "verbs", "efa", "tcp", several of them, or "auto" for all that work here. The engine listens
    on `WEIGHTSYNC_HOST` if that is set, and otherwise on `host`. It uses the NICs in `WEIGHTSYNC_NICS`, or else in
    `nics`, or else those nearest to `device`, such as "cuda:0". `ring_bytes` bounds the staging through which
    strided, cast or unpinned sources reach a network.

    `on_message` gets each message that a peer sends. It runs on one thread with the callbacks of all futures, and
    none of them may wait for another future of this engine.
    """

    counter: ImmCounter
    """Counts the immediates that arrive at all its regions."""
    mailbox: Descriptor
    """That of a region with no memory, for peers that send only messages and immediates."""

    def __init__(
        self,
        transport: str | Sequence[str] = "auto",
        *,
        host: str = "127.0.0.1",
        nics: Sequence[str] = (),
        device: "gpus.DeviceLike | None" = None,
        on_message: Callable[[bytes], None] | None = None,
        ring_bytes: int = 256 << 20,
    ) -> None:
        names = allowed(transport)
        nics = os.environ.get("WEIGHTSYNC_NICS", "").replace(",", " ").split() or (
            [nics] if isinstance(nics, str) else nics
        )
        topology.check(nics)
        require_descriptors(DESCRIPTORS_TO_START)
        gpu = gpus.named_or_host(device)
        self._core = Core(os.environ.get("WEIGHTSYNC_HOST") or host, on_message, ring_bytes)
        self.counter = ImmCounter(self._core.dispatcher)
        try:
            self._core.transports.open(names, nics, gpu.pci_address if gpu else None)
            self.mailbox = self.register(NO_MEMORY).descriptor
        except BaseException:
            self.close()
            raise

    @property
    def transports(self) -> tuple[str, ...]:
        """Those that it has opened, fastest first."""
        return self._core.transports.names

    @property
    def missing(self) -> dict[str, str]:
        """The allowed transports that do not work here, each with the reason."""
        return dict(self._core.transports.missing)

    def register(self, memory: "SharedMemory | Segments | Source") -> Region:
        """Lets peers write `memory`: `SharedMemory`, `DeviceMemory`, `Segments`, or a contiguous buffer or tensor.

        On one host only the first two are written directly, and the rest through a ring. For a GPU's memory, it first
        waits for the work that is on the current stream.
        """
        segments = as_segments(memory)
        if gpu := gpus.named_or_host(segments.device):
            gpus.Mark(gpu).wait()
        with self._core.lock:
            self._core.check_open()
            self._core.open.add(region := Region(self._core, memory, segments))
        return region

    def pin(self, source: Source) -> Pin:
        """Lets RDMA NICs read `source` where it lies. Without this, writes from it are copied through the ring."""
        return Pin(self._core.pin(source))

    def connect(self, target: Descriptor) -> Link:
        """Opens a link to a region, over the fastest transport that both ends have. It does not wait for the peer."""
        if not isinstance(target, Descriptor):
            raise TypeError(f"connect takes a Descriptor, not {type(target).__name__}; see Descriptor.from_json")
        with self._core.lock:
            self._core.check_open()
            self._core.open.add(link := Link(self._core, target, self.transport_to(target)))
        return link

    def transport_to(self, target: Descriptor) -> str:
        """The transport that a link to `target` would use. If there is none, `TransportError` gives the reasons."""
        return self._core.transports.fastest_to(target)

    def close(self) -> None:
        """Closes its links, regions and pins, and stops its threads."""
        self._core.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def nics_of(engine: Engine) -> tuple[topology.Nic, ...]:
    """The NICs in use, on all transports."""
    return tuple(engine._core.transports.ports)


def descriptors_per_link(engine: Engine) -> int:
    """The most file descriptors that one link takes, at either end."""
    transports = [nic.transport for nic in nics_of(engine)]
    return 4 * max(map(transports.count, transports), default=0)

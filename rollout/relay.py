"""Passing a version on to the same rank of the next replica in a chain."""

import logging
from collections.abc import Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field
from weakref import WeakKeyDictionary

from weightsync.channel.file_limit import LINKS_PER_ROUTE
from weightsync.deltas import notes
from weightsync.engine import Batch, Descriptor, DeviceMemory, Engine, Link, SharedMemory
from weightsync.errors import TransportError
from weightsync.rollout.modes import Memory

logger = logging.getLogger(__name__)

# Nothing tells a relay that the next replica has left. One in flip mode needs each of its links every other version.
MAX_IDLE_VERSIONS = 4


@dataclass(eq=False)
class _Hop:
    link: Link
    batches: WeakKeyDictionary[Memory, dict[int, tuple[bytes, Batch]]] = field(default_factory=WeakKeyDictionary)
    """For as long as the memory that they read lives. By the piece's immediate, with the piece."""
    idle_versions: int = 0


class Relay:
    """Nothing that happens to the next replica is a failure of this one. The trainers' lead sees that it is late."""

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._hops: dict[int, _Hop] = {}
        """By region key, the oldest first."""
        self._hop: _Hop | None = None
        self._memory: SharedMemory | DeviceMemory | None = None
        self._has_started = False
        self._sent: list[Future[None]] = []

    @property
    def is_active(self) -> bool:
        return self._hop is not None

    def start(self, own: Descriptor, memory: Memory, chain: Sequence[Descriptor]) -> None:
        """With each stream's first note. All of one version name the same chain."""
        keys = [each.key for each in chain[:-1]]
        if self._has_started or own.key not in keys or not isinstance(memory, SharedMemory | DeviceMemory):
            return
        self._has_started, target = True, chain[keys.index(own.key) + 1]
        if target.nbytes != own.nbytes:
            raise TransportError("the next replica in the chain has another layout")
        hop = self._hops.pop(target.key, None)
        if hop and hop.link.broken.done():
            hop.link.close()
            hop = None
        try:
            self._hops[target.key] = self._hop = hop or _Hop(self._engine.connect(target))
        except TransportError as error:
            logger.warning("cannot pass the version on: %s", error)
        self._memory = memory
        if len(self._hops) > LINKS_PER_ROUTE:
            self._hops.pop(next(iter(self._hops))).link.close()

    def pass_on(self, note: bytes) -> None:
        try:
            if hop := self._hop:
                self._sent.append(hop.link.send(note))
        except TransportError:
            self._hop = None

    def forward(self, piece: bytes, imm: int) -> None:
        """Writes a piece that has landed here."""
        if not (hop := self._hop) or not (memory := self._memory):
            return
        is_shared = isinstance(memory, SharedMemory)
        pointer = memory.mapping.pointer if isinstance(memory, SharedMemory) else memory.pointer
        device = None if is_shared else memory.device  # type: ignore[union-attr]
        try:
            batches = hop.batches.setdefault(memory, {})
            known, batch = batches.get(imm, (None, None))
            if not batch or known != piece:
                batch = hop.link.prepare(notes.decode_piece(piece, pointer), device=device, ordered=False)
                batches[imm] = piece, batch
            self._sent.append(batch.submit(imm=imm))
        except (TransportError, ValueError) as error:
            logger.debug("cannot pass a piece on: %s", error)
            self._hop = None

    def stop(self) -> None:
        """Before the memory is written again, or freed. A link that is still busy may be stuck for good."""
        is_busy = not all(each.done() for each in self._sent)
        for key, hop in list(self._hops.items()):
            hop.idle_versions = 0 if hop is self._hop else hop.idle_versions + 1
            if is_busy or hop.idle_versions >= MAX_IDLE_VERSIONS:
                self._hops.pop(key).link.close()
        self._hop, self._memory, self._has_started, self._sent = None, None, False, []

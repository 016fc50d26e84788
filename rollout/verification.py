"""The rollout's side of `verify=True`: what landed must be what every trainer rank claims to hold."""

import logging
from collections import defaultdict
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field
from weakref import WeakKeyDictionary

import numpy as np

from weightsync import plan
from weightsync._native.copies import Copies
from weightsync._native.kernels import Digester
from weightsync.channel.station import Station
from weightsync.channel.worker import Worker
from weightsync.errors import TransportError, WeightSyncError
from weightsync.manifest import Ints, Manifest
from weightsync.plan.arrays import row_products
from weightsync.protocol.messages import Failure, Offer
from weightsync.protocol.node import name_ranks
from weightsync.rollout.modes import Memory, locate
from weightsync.verify import claims
from weightsync.verify.digests import Reader, Readings

logger = logging.getLogger(__name__)

MAX_FAULTS_NAMED = 4


@dataclass(eq=False)
class _Pending:
    """A version that has yet to be verified."""

    offer: Offer
    key: int
    memory: Memory
    landed: Callable[[Failure | None], None]
    parts: dict[int, dict[int, Ints]] = field(default_factory=lambda: defaultdict(dict))
    """By trainer rank and number."""
    heard: set[int] = field(default_factory=set)
    """The trainer ranks whose parts have all come."""
    is_counted: bool = False
    checked_since: float | None = None
    digester: Reader = field(default_factory=lambda: Reader(Digester()))

    @property
    def is_complete(self) -> bool:
        return self.is_counted and len(self.heard) == self.offer.witnesses


class Verifier:
    """Stands between a full count and the protocol. `open` and `close` are called inside `with station:`."""

    def __init__(self, station: Station, manifest: Manifest, worker: Worker) -> None:
        self._station, self._manifest, self._worker = station, manifest, worker
        self._pending: _Pending | None = None
        self._checklist: Checklist | None = None

    def open(
        self, offer: Offer, key: int, memory: Memory, landed: Callable[[Failure | None], None]
    ) -> Callable[[Failure | None], None]:
        """Returns what to call when the count is full. `landed` is called once the claims are checked too."""
        pending = self._pending = _Pending(offer, key, memory, landed)

        def counted(failure: Failure | None) -> None:
            if failure:
                landed(failure)
            elif self._pending is pending:
                pending.is_counted = True
                self._advance(pending)

        return counted

    @property
    def checking_ms(self) -> int:
        """For how long a check has been under way. That is no stall, until it has taken a whole timeout."""
        node, since = self._station.node, self._pending.checked_since if self._pending else None
        return 0 if since is None else int(1000 * min(node.now - since, node.timeout_s))

    def close(self) -> None:
        """Gives the version up. Its memory is read no more."""
        if self._pending:
            self._pending.digester.stop()
        self._pending = None

    def receive(self, data: bytes) -> None:
        try:
            part = claims.Part.decode(data, self._manifest)
        except WeightSyncError as error:
            logger.warning("ignored: %s", error)
            return
        with self._station:
            pending = self._pending
            if not pending or (part.key, part.version) != (pending.key, pending.offer.version):
                return
            if part.rank < pending.offer.witnesses and part.rank not in pending.heard:
                pending.parts[part.rank][part.number] = part.claims
                if len(pending.parts[part.rank]) >= part.total:
                    pending.heard.add(part.rank)
                    self._advance(pending)

    def _advance(self, pending: _Pending) -> None:
        def checked(future: Future[None]) -> None:
            if self._pending is pending:
                self._pending = None
                pending.landed(Failure.of(error) if (error := future.exception()) else None)

        if pending.is_complete:
            pending.checked_since = self._station.node.now
            self._station.when_done(self._worker.submit(lambda: self._check(pending)), checked)

    def _check(self, pending: _Pending) -> None:
        """On the worker's thread."""
        parts = [(rank, each[number]) for rank, each in sorted(pending.parts.items()) for number in sorted(each)]
        table = np.concatenate([part for _, part in parts])
        places, claimed = table[:, :-1], table[:, -1]
        if not self._checklist or not np.array_equal(self._checklist.places, places):
            self._checklist = Checklist(self._manifest, places)
        found = self._checklist.digests(pending.memory, pending.digester)
        if not np.array_equal(found, claimed):
            ranks = np.repeat([rank for rank, _ in parts], [len(part) for _, part in parts])
            faults = self._checklist.faults(ranks, claimed, found)
            raise TransportError(f"version {pending.offer.version} failed verification: {faults}")


class Checklist:
    """The boxes that are claimed, which are the same at every sync. One that several ranks claim is read once."""

    def __init__(self, manifest: Manifest, places: Ints) -> None:
        self.places = places
        distinct, box_of_claim = np.unique(places, axis=0, return_inverse=True)
        self._manifest, self._boxes, self._box_of_claim = manifest, claims.boxes(distinct), box_of_claim.ravel()
        claimed, held = self._boxes.elements.sum(), row_products(manifest.sizes[manifest.distinct]).sum()
        if claimed != held:
            raise TransportError(f"cannot verify: the trainers' claims cover {claimed} of its {held} elements")
        self._reading = plan.read_landed(manifest, self._boxes)
        self._resolved: WeakKeyDictionary[Memory, Readings] = WeakKeyDictionary()

    def digests(self, memory: Memory, digester: Reader) -> Ints:
        """For each claim, the digest of what is there."""
        if memory not in self._resolved:
            self._resolved[memory] = _resolve(self._reading, memory)
        return digester.run(self._resolved[memory]).view(np.int64)[self._box_of_claim]

    def faults(self, ranks: Ints, claimed: Ints, found: Ints) -> str:
        wrong = np.unique(self._box_of_claim[claimed != found])
        named = []
        for box in wrong[:MAX_FAULTS_NAMED]:
            camps: dict[int, list[int]] = defaultdict(list)
            for claim in np.flatnonzero(self._box_of_claim == box):
                camps[claimed[claim]].append(ranks[claim])
            named.append(_fault(self._name(box), list(camps.values())))
        more = len(wrong) - len(named)
        return "; ".join(named) + (f"; and {more} more" if more else "")

    def _name(self, box: int) -> str:
        row, offsets, sizes = self._boxes.shards[box], self._boxes.offsets[box], self._boxes.sizes[box]
        edges = (f"{offsets[dim]}:{offsets[dim] + sizes[dim]}" for dim in range(self._manifest.ndims[row]))
        return f"{self._manifest.names[row]}[{', '.join(edges)}]"


def _fault(box: str, camps: Sequence[Sequence[int]]) -> str:
    """Each camp is the trainer ranks that claim one digest."""
    if len(camps) == 1:
        return f"{box} is not as on trainer {name_ranks(camps[0])} (damaged on its way, or changed during the sync)"
    most, *others = sorted(camps, key=len, reverse=True)
    dissenters = sorted(rank for camp in others for rank in camp)
    return f"the trainers disagree on {box} (trainer {name_ranks(dissenters)} against {name_ranks(most)})"


def _resolve(reading: Copies, memory: Memory) -> Readings:
    """The reading with pointers for sources."""
    copies, device = locate(reading, memory)
    return Readings(copies, {device: np.arange(len(copies))})

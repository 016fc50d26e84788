"""Finding what has changed in a route, once for each version, however many replicas it leads to."""

import hashlib
import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import groupby
from typing import Literal, TypeAlias
from weakref import WeakKeyDictionary, WeakValueDictionary

import numpy as np

from weightsync._native import copies as records
from weightsync._native.copies import Copies
from weightsync.channel.directory import Group
from weightsync.deltas import Baseline, Scanner, Voucher
from weightsync.errors import TransportError
from weightsync.places import Place
from weightsync.plan import cutting
from weightsync.trainers.background import Lease
from weightsync.trainers.placement import Placement

logger = logging.getLogger(__name__)

Delta: TypeAlias = bool | Literal["auto", "host"]
Patches: TypeAlias = list[bytes] | None
"""What a piece comes to. None if it must go dense."""
Listener: TypeAlias = Callable[[Sequence[Patches] | BaseException], None]


@dataclass(eq=False)
class _Pass:
    """One round's."""

    lease: Lease
    base: int
    found: list[Patches] = field(default_factory=list)
    listeners: list[Listener] = field(default_factory=list)
    error: BaseException | None = None
    version: int = 0


class Scan:
    """What like replicas share of some pieces: the baseline, if there is one, and this round's patches.

    Its methods run on the reader's thread.
    """

    def __init__(self, count: int, baseline: Baseline | None) -> None:
        self.baseline, self._count = baseline, count
        self._pass: _Pass | None = None
        self._holds = 0
        """The version in the baseline, if that is whole and has a number."""

    def fits(self, base: int) -> bool:
        """Whether this round's patches are good for a replica that holds `base`. Digests alone are, for any."""
        assert self._pass
        return bool(base) and (not self.baseline or base == self._pass.base)

    def has_begun(self, lease: Lease) -> bool:
        return self._pass is not None and self._pass.lease is lease

    def follow(self, reader: Scanner | Voucher, lease: Lease, version: int, listener: Listener) -> None:
        """Tells the listener of each piece in order. The first to follow in a round starts the pass."""
        is_new = not self.has_begun(lease)
        this = self._begin(lease) if is_new or not self._pass else self._pass
        this.version = version
        this.listeners.append(listener)
        listener(this.error or this.found)
        self._settle(this)
        if is_new:
            self._step(reader, this)

    def run(self, reader: Scanner | Voucher, lease: Lease) -> None:
        """The whole pass at once, before the round has begun."""
        if not self.has_begun(lease):
            this = self._begin(lease)
            while len(this.found) < self._count:
                this.found += self._read(reader, this)

    def _begin(self, lease: Lease) -> _Pass:
        this = self._pass = _Pass(lease, self._holds)
        self._holds = 0
        lease.at_end(this.found.clear)
        lease.at_end(this.listeners.clear)
        return this

    def _step(self, reader: Scanner | Voucher, this: _Pass) -> None:
        """It queues the next, so that all routes move on in turn."""
        try:
            news: Sequence[Patches] | BaseException = self._read(reader, this)
        except Exception as error:
            news = this.error = error
        if not isinstance(news, BaseException):
            this.found += news
            self._settle(this)
        for listener in this.listeners:
            listener(news)
        if not this.error and len(this.found) < self._count:
            this.lease.submit(partial(self._step, reader, this))

    def _read(self, reader: Scanner | Voucher, this: _Pass) -> Sequence[Patches]:
        first = len(this.found)
        stop = min(first + reader.stride, self._count)
        if isinstance(reader, Voucher):
            return reader.run(first, stop)
        return reader.run(first, stop, compare=bool(this.base))

    def _settle(self, this: _Pass) -> None:
        if len(this.found) == self._count:
            self._holds = this.version


class Digests:
    """Patches that change nothing, by which a replica checks the dense pieces that another has passed on."""

    def __init__(self) -> None:
        self.voucher: Voucher | None = None
        """Made for the first chain."""
        self._found: dict[int, list[bytes]] = {}

    def of(self, indices: Sequence[int], lease: Lease) -> list[bytes]:
        """On the reader's thread. A piece is read once in a round, however many chains it goes to."""
        assert self.voucher
        if not self._found:
            lease.at_end(self._found.clear)
        missing = [index for index in indices if index not in self._found]
        for _, neighbours in groupby(enumerate(missing), lambda each: each[1] - each[0]):
            run = [index for _, index in neighbours]
            self._found.update(zip(run, self.voucher.run(run[0], run[-1] + 1), strict=True))
        return [patch for index in indices for patch in self._found[index]]


@dataclass(frozen=True, eq=False)
class Section:
    """The pieces of a route that lie in one place and are treated alike."""

    place: Place
    pieces: list[Copies]
    """Dense, from that place: the baseline's, if there is one."""
    scan: Scan | None = None
    reader: Scanner | Voucher | None = None
    digests: Digests = field(default_factory=Digests)


@dataclass(frozen=True, eq=False)
class Cut:
    """A whole route."""

    sections: list[Section]

    @property
    def is_kept(self) -> bool:
        """Whether all of it is in baselines."""
        return all(section.scan and section.scan.baseline for section in self.sections)

    @property
    def can_vouch(self) -> bool:
        return all(section.digests.voucher for section in self.sections)

    def prepare_to_vouch(self) -> None:
        """On the planner's thread, since on a GPU it compiles."""
        for section in self.sections:
            if not section.digests.voucher:
                section.digests.voucher = Voucher(section.pieces, section.place)

    def scan(self, lease: Lease) -> None:
        for section in self.sections:
            if section.scan and section.reader:
                section.scan.run(section.reader, lease)

    def is_scanned(self, lease: Lease) -> bool:
        return all(section.scan and section.scan.has_begun(lease) for section in self.sections)


class Cutter:
    """Cuts routes into sections, on the planner's thread."""

    def __init__(self, delta: Delta) -> None:
        if not isinstance(delta, bool) and delta not in ("auto", "host"):
            raise ValueError(f'delta must be "auto", "host", True or False, not {delta!r}')
        self._delta = delta
        self._scans: WeakValueDictionary[bytes, Scan] = WeakValueDictionary()
        self._cuts: WeakKeyDictionary[Placement, WeakValueDictionary[tuple[str, bool], Cut]] = WeakKeyDictionary()

    @property
    def is_on(self) -> bool:
        return bool(self._delta)

    def keeps_baseline(self, replica: Group, transport: str) -> bool:
        """Within a host, a copy is quicker than a comparison."""
        return replica.keeps_base and (self._delta if isinstance(self._delta, bool) else transport != "shm")

    def cut(self, route: Copies, wanted: str, placement: Placement, baseline: bool) -> Cut:
        """It lives, and so does its baseline, for as long as somebody holds it."""
        cuts = self._cuts.setdefault(placement, WeakValueDictionary())
        if not (cut := cuts.get((wanted, baseline))):
            cut = cuts[wanted, baseline] = Cut(self._sections(route, wanted, placement, baseline))
        return cut

    def _sections(self, route: Copies, wanted: str, placement: Placement, baseline: bool) -> list[Section]:
        copies, places = placement.resolve(route)
        limit_bytes = cutting.piece_bytes(int(records.nbytes(route).sum()))
        is_frozen = placement.is_frozen(route["src"]) & (not baseline)
        sections = []
        for place, rows in places.items():
            for frozen in (False, True):
                if not (pieces := cutting.cut(copies[rows[is_frozen[rows] == frozen]], limit_bytes)):
                    continue
                if baseline:
                    sections.append(self._with_baseline(wanted, pieces, place))
                elif frozen:
                    scan = self._shared(wanted, pieces, "frozen", lambda: None)
                    sections.append(Section(place, pieces, scan, Voucher(pieces, place)))
                else:
                    sections.append(Section(place, pieces))
        return sections

    def _with_baseline(self, wanted: str, pieces: list[Copies], place: Place) -> Section:
        home = None if self._delta == "host" else place
        try:
            scan = self._shared(wanted, pieces, "kept", lambda: Baseline(pieces, home))
        except TransportError as error:
            if self._delta is True:
                raise
            logger.warning("sending dense: %s", error)
            return Section(place, pieces)
        assert scan.baseline
        dense = [scan.baseline.dense(index) for index in range(len(pieces))]
        return Section(scan.baseline.place, dense, scan, scan.baseline.scanner(pieces, place))

    def _shared(self, wanted: str, pieces: list[Copies], kind: str, make: Callable[[], Baseline | None]) -> Scan:
        """By where the pieces land, which outlasts any move of the weights."""
        joined, key = np.concatenate(pieces), hashlib.sha256(f"{kind} {wanted}".encode())
        for column in (joined["dst"], joined["dst_dtype"], joined["shape"], joined["dst_strides"]):
            key.update(column.tobytes())
        if not (scan := self._scans.get(key.digest())):
            scan = self._scans[key.digest()] = Scan(len(pieces), make())
        return scan

"""Loads: versions that a replica gets for itself, from its disk, its peers or object storage.

A load is an offer that the replica's lead makes to itself, so it is opened, counted and swapped in like a trainer's.
This file decides when to look for one, and what not to try again yet.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Literal, Protocol

from weightsync.engine import Descriptor
from weightsync.protocol.messages import Offer, Tier, clip
from weightsync.protocol.node import Node

# Between searches that find nothing. The longest is how often an archive is asked for news.
MIN_PAUSE_S, MAX_PAUSE_S = 0.05, 1.0
# Before an origin that has failed is tried again for that version. A corrupt one must not be downloaded every second.
MIN_REST_S, MAX_REST_S = 0.1, 60.0
MAX_RESTS = 256
_MAX_REASON_BYTES = 1000

Origin = Tier | int
"""A tier of the archive, or the key of a peer's lead."""
Shunned = Mapping[tuple[int, Origin], str]
"""By version and origin: why its last load failed."""
Result = Literal["whole", "failed", "withdrawn"]


@dataclass(frozen=True, slots=True)
class Need:
    """What to look for. If any of it changes, the search starts afresh."""

    lowest: int
    is_exact: bool = False
    epoch: int = 0
    """What older trainers have made will not do, whatever its number."""
    missed: int = 0
    """A version that other replicas are known to have got."""
    trainers: Literal["live", "away", "finished"] = "away"

    def admits(self, version: int, epoch: int) -> bool:
        return epoch >= self.epoch and (version == self.lowest if self.is_exact else version >= self.lowest)


@dataclass(frozen=True, eq=False)
class Load:
    offer: Offer
    origins: tuple[Origin, ...]


class Finder(Protocol):
    """The store, the peers and the archive. Callbacks come later, as inputs of their own."""

    def find(self, need: Need, shunned: Shunned, done: Callable[[Load | str], None]) -> None:
        """Gives the newest version that will do, from the fastest tier that has it, or else what each tier lacks."""

    def fetch(self, load: Load, targets: Sequence[Descriptor], failed: Callable[[Sequence[Origin], str], None]) -> None:
        """All ranks have opened their spares, so peers may be told to write."""

    def end(self, load: Load, result: Result, reason: str, seconds: float) -> None:
        """For each load that has begun."""


@dataclass(slots=True)
class _Rest:
    reason: str
    seconds: float
    until: float
    was_last_resort: bool = False
    """Whether a search has since found nothing else. It rests until then at least, so that every wait has an end."""


class Search:
    """One replica's search for a load, and the load that is under way."""

    def __init__(self, node: Node, finder: Finder) -> None:
        self.found: Load | None = None
        """It has yet to begin."""
        self.fault: tuple[Sequence[Origin], str] | None = None
        """Why the peers will not finish the load that is under way."""
        self.lack = ""
        """What each tier lacked in the last search."""
        self._node, self._finder = node, finder
        self._need: Need | None = None
        self._load: Load | None = None
        self._is_finding = self._is_exhausted = False
        self._since = self._due_at = self._pause_s = self._began_at = 0.0
        self._rests: dict[tuple[int, Origin], _Rest] = {}

    @property
    def is_hopeful(self) -> bool:
        """Whether it is too early to say that no tier has what is needed."""
        is_searching = self._need and not (self._is_exhausted or self.found)
        return bool(self._load or (is_searching and self._node.now - self._since < self._node.timeout_s))

    @property
    def is_overdue(self) -> bool:
        return self._node.now - self._began_at >= self._node.timeout_s

    def advance(self, need: Need | None) -> None:
        now = self._node.now
        if need != self._need:
            self._need, self._is_exhausted, self.lack = need, False, ""
            self._since, self._due_at, self._pause_s = now, now, MIN_PAUSE_S
            if self.found and not (need and need.admits(self.found.offer.version, self.found.offer.epoch)):
                self.found = None
        if need and not self._is_finding and now >= self._due_at:
            self._find(need)

    def begin(self) -> Load:
        assert self.found and not self._load
        load = self._load = self.found
        self.found, self.fault, self._began_at = None, None, self._node.now
        self.advance(None)
        return load

    def fetch(self, targets: Sequence[Descriptor]) -> None:
        def failed(origins: Sequence[Origin], reason: str) -> None:
            if self._load is load:
                self.fault = origins, reason

        load = self._load
        assert load
        self._finder.fetch(load, targets, failed)

    def end(self, result: Result, reason: str = "", origins: Sequence[Origin] = ()) -> None:
        """A failure is held against `origins`, or else against all of the load's."""
        load, self._load = self._load, None
        if not load:
            return
        for origin in (origins or load.origins) if result == "failed" else ():
            last = self._rests.pop(key := (load.offer.version, origin), None)
            seconds = min(2 * last.seconds, MAX_REST_S) if last else MIN_REST_S
            self._rests[key] = _Rest(clip(reason, _MAX_REASON_BYTES), seconds, self._node.now + seconds)
        while len(self._rests) > MAX_RESTS:
            del self._rests[next(iter(self._rests))]
        self._finder.end(load, result, reason, self._node.now - self._began_at)

    def _find(self, need: Need) -> None:
        now = self._node.now
        shunned = {key: rest for key, rest in self._rests.items() if now < rest.until or not rest.was_last_resort}

        def done(result: Load | str) -> None:
            self._is_finding = False
            if need != self._need:
                return
            if isinstance(result, Load):
                offer = result.offer
                if need.admits(offer.version, offer.epoch) and not any(
                    (offer.version, origin) in self._rests and not self._rests[offer.version, origin].was_last_resort
                    for origin in result.origins
                ):
                    self.found, self.lack = result, ""
                    # Weights that are written in place may not be ready for it for long. Trainers tell of newer ones.
                    self._due_at = float("inf") if need.trainers == "live" else self._node.now + MAX_PAUSE_S
                return
            for rest in shunned.values():
                rest.was_last_resort = True
            self.found, self.lack, self._is_exhausted = None, clip(result), True
            self._due_at, self._pause_s = self._node.now + self._pause_s, min(2 * self._pause_s, MAX_PAUSE_S)

        self._is_finding = True
        self._finder.find(need, {key: rest.reason for key, rest in shunned.items()}, done)

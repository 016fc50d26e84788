"""What a trainer rank's routes read: its weights as they are, or with some of them quantised."""

from collections.abc import Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from functools import lru_cache
from weakref import WeakValueDictionary

from weightsync import plan
from weightsync.channel.rendezvous import Listing
from weightsync.channel.station import Station
from weightsync.manifest import Manifest
from weightsync.plan.quantised import Recipe, following, recipe_for
from weightsync.trainers.exchange import Exchange
from weightsync.trainers.placement import Placement
from weightsync.trainers.quantising import Quantising
from weightsync.trainers.shift import Shift


@dataclass(frozen=True, eq=False)
class Supply:
    """It serves all the replicas that want the same tensors quantised in the same way."""

    plain: Manifest
    """This rank's weights."""
    sources: plan.Sources
    _quantising: Quantising | None

    def place(self, plain: Placement) -> Placement:
        """Where this rank's part of `sources` lies. Inside `with station:`, only once `fill` has finished."""
        return self._quantising.place(plain) if self._quantising else plain

    def fill(self, version: int, plain: Placement, shift: Shift) -> Future[None] | None:
        """Inside `with station:`. If there is work to do before the routes can be read, its future."""
        return self._quantising.fill(version, plain, shift) if self._quantising else None

    @property
    def quantises(self) -> bool:
        return self._quantising is not None

    @property
    def hindrance(self) -> str | None:
        return self._quantising.hindrance if self._quantising else None


class Supplies:
    """Its methods run on the planner's thread, except `end_round`."""

    def __init__(self, station: Station, rank: int, listing: Listing) -> None:
        self._station, self._rank, self._manifests = station, rank, list(listing.manifests)
        self._exchange = Exchange(station, rank, listing.group.mailboxes)
        self._sources = lru_cache(2)(self._index)  # The plain ones, and the last recipe's.
        self._supplies: WeakValueDictionary[Recipe, Supply] = WeakValueDictionary()

    @property
    def own(self) -> Manifest:
        return self._manifests[self._rank]

    def follow(self, own: Manifest) -> None:
        """This rank may now hold the same boxes in other memory."""
        if own != self.own:
            self._manifests[self._rank] = own
            self._sources.cache_clear()
            self._supplies.clear()

    def sources_for(self, replica: Sequence[Manifest]) -> plan.Sources:
        return self._sources(recipe_for(self._sources(()), replica))

    def supply_for(self, replica: Sequence[Manifest]) -> Supply:
        recipe = recipe_for(plain := self._sources(()), replica)
        if not (supply := self._supplies.get(recipe)):
            quantising = Quantising(self._station, self._exchange, plain, self._rank, recipe) if recipe else None
            supply = self._supplies[recipe] = Supply(self.own, self._sources(recipe), quantising)
        return supply

    def end_round(self) -> None:
        with self._station.lock:
            self._exchange.clear()

    def _index(self, recipe: Recipe) -> plan.Sources:
        return following(self._sources(()), recipe) if recipe else plan.Sources(self._manifests)

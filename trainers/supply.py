"""What a trainer rank's routes read: its weights as they are, or with some of them quantised."""

from collections.abc import Mapping
from concurrent.futures import Future
from dataclasses import dataclass
from weakref import WeakValueDictionary

from weightsync.channel.station import Station
from weightsync.manifest import Manifest
from weightsync.plan.stock import Duty
from weightsync.protocol.messages import Peer
from weightsync.trainers.exchange import Exchange
from weightsync.trainers.placement import Placement
from weightsync.trainers.quantising import Quantising
from weightsync.trainers.shift import Shift


@dataclass(frozen=True, eq=False)
class Supply:
    """It serves all the replicas that want the same tensors quantised in the same way."""

    plain: Manifest
    """This rank's weights."""
    held: Manifest
    """What its routes read."""
    _quantising: Quantising | None

    def place(self, plain: Placement) -> Placement:
        """Where `held` lies. Inside `with station:`, only once `fill` has finished."""
        return self._quantising.place(plain) if self._quantising else plain

    def fill(self, version: int, shift: Shift) -> Future[None] | None:
        """Inside `with station:`. If there is work to do before the routes can be read, its future."""
        return self._quantising.fill(version, shift) if self._quantising else None

    def fill_alone(self, shift: Shift) -> None:
        """Outside `with station:`: all that work at once, before the round has begun. Not if it `trades`."""
        if self._quantising:
            self._quantising.fill_alone(shift)

    def has_filled(self, shift: Shift) -> bool:
        """Whether `fill` would start to read no weights."""
        return not self._quantising or self._quantising.has_begun(shift)

    @property
    def trades(self) -> bool:
        """Whether filling it takes other ranks, or they need this one."""
        return self._quantising is not None and self._quantising.trades

    @property
    def hindrance(self) -> str | None:
        return self._quantising.hindrance if self._quantising else None


class Supplies:
    """Its methods run on the planner's thread, except `end_round`."""

    def __init__(self, station: Station, rank: int, own: Manifest, neighbours: Mapping[int, Peer]) -> None:
        self.own = own
        self._station, self._rank = station, rank
        self._exchange = Exchange(station, rank, neighbours)
        self._supplies: WeakValueDictionary[int, Supply] = WeakValueDictionary()

    def follow(self, own: Manifest) -> None:
        """This rank may now hold the same boxes in other memory."""
        if own != self.own:
            self.own = own
            self._supplies.clear()

    def supply_for(self, duty: Duty) -> Supply:
        if not (supply := self._supplies.get(duty.recipe)):
            quantising = Quantising(self._station, self._exchange, self.own, self._rank, duty) if duty.recipe else None
            held = quantising.manifest if quantising else self.own
            supply = self._supplies[duty.recipe] = Supply(self.own, held, quantising)
        return supply

    def end_round(self) -> None:
        with self._station.lock:
            self._exchange.clear()

"""FP8 in flight: a trainer rank's quantised copy of its own shards, made once for each version."""

import threading
from collections.abc import Iterable
from concurrent.futures import Future
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import combinations
from weakref import WeakKeyDictionary

import numpy as np

from weightsync._native.blocks import BlockBoxes
from weightsync.channel.station import Station
from weightsync.errors import PlanError
from weightsync.fp8.quantiser import Job, Quantiser
from weightsync.manifest import Ints, Manifest
from weightsync.places import Place
from weightsync.plan.boxes import Boxes
from weightsync.plan.quantised import SCALE_BYTES
from weightsync.plan.stock import Duty
from weightsync.plan.trades import Trade
from weightsync.protocol.node import name_ranks
from weightsync.trainers.errand import Errand
from weightsync.trainers.exchange import Exchange, Maxima
from weightsync.trainers.placement import Placement
from weightsync.trainers.shift import Shift


@dataclass(eq=False)
class _Batch:
    """One version."""

    shift: Shift
    ready: Future[None] = field(default_factory=Future)
    awaited: set[int] = field(default_factory=set)
    """The ranks whose maxima have yet to come."""

    def settle(self, error: Exception | None) -> None:
        if error:
            self.ready.set_exception(error)
        else:
            self.ready.set_result(None)


class Quantising:
    """Follows one recipe, for all the replicas that ask for it."""

    def __init__(self, station: Station, exchange: Exchange, plain: Manifest, rank: int, duty: Duty) -> None:
        """On the planner's thread."""
        self._station, self._exchange = station, exchange
        self._digest, self._own = duty.recipe.to_bytes(8), duty.quantised(plain)
        self._manifest, self._trade = self._own.manifest, Trade.of(duty.strips, rank, self._own)
        self._quantisers: dict[tuple[Place, int], Quantiser] = {}
        self._placements: WeakKeyDictionary[Placement, Placement] = WeakKeyDictionary()
        """For each place where the weights have been read: the same, with the quantised shards."""
        self._jobs: WeakKeyDictionary[Placement, list[Job]] = WeakKeyDictionary()
        self._placing = threading.Lock()
        self._batch: _Batch | None = None

    @property
    def manifest(self) -> Manifest:
        """The rank's shards, with the quantised ones."""
        return self._manifest

    def place(self, plain: Placement) -> Placement:
        """The first call for a placement allocates and compiles, so it must be outside `with station:`."""
        if plain not in self._placements:
            with self._placing:
                if plain not in self._placements:
                    self._placements[plain] = self._place(plain)
        return self._placements[plain]

    def fill(self, version: int, shift: Shift) -> Future[None]:
        """Inside `with station:`. It finishes when the quantised shards hold the shift's version."""
        if not self._batch or not self.has_begun(shift):
            batch = self._batch = _Batch(shift)
            errand, plain = Errand(self._station, batch.settle), shift.placement
            trade = partial(self._trade_maxima, errand, version, plain, batch)
            errand.then(shift.submit(partial(self._measure, plain)), trade)
        return self._batch.ready

    def fill_alone(self, shift: Shift) -> None:
        assert not self.trades
        plain = shift.placement
        shift.submit(lambda: self._quantise(plain, self._measure(plain), ())).result()
        self._batch = _Batch(shift)
        self._batch.settle(None)

    def has_begun(self, shift: Shift) -> bool:
        return self._batch is not None and self._batch.shift is shift

    @property
    def trades(self) -> bool:
        return bool(self._trade.sends or self._trade.receives)

    @property
    def hindrance(self) -> str | None:
        """Whom this rank is waiting for."""
        late = self._batch.awaited if self._batch and not self._batch.shift.has_ended else ()
        return f"no FP8 maxima have come from trainer {name_ranks(sorted(late))}" if late else None

    def _measure(self, plain: Placement) -> Maxima:
        self.place(plain)  # A rank that has nothing to write has prepared no route, but others may need its maxima.
        maxima = np.zeros(self._own.num_blocks, np.uint32)
        for job in self._jobs[plain] if len(self._trade.edges) else ():
            np.maximum(maxima, job.measure(), out=maxima)
        return maxima

    def _trade_maxima(self, errand: Errand, version: int, plain: Placement, batch: _Batch, maxima: Maxima) -> None:
        topic, receives = (self._digest, version), self._trade.receives
        heard: list[tuple[Ints, Maxima]] = []
        all_heard: Future[None] = Future()

        def listen() -> None:
            for rank in list(batch.awaited):
                if (values := self._exchange.heard(topic, rank, len(receives[rank]))) is not None:
                    heard.append((receives[rank], values))
                    batch.awaited.remove(rank)
            if not batch.awaited and not all_heard.done():
                all_heard.set_result(None)

        batch.awaited = set(receives)
        self._exchange.tell(topic, {rank: maxima[entries] for rank, entries in self._trade.sends.items()}, listen)
        listen()
        errand.then(all_heard, lambda _: errand.then(batch.shift.submit(partial(self._quantise, plain, maxima, heard))))

    def _quantise(self, plain: Placement, maxima: Maxima, heard: Iterable[tuple[Ints, Maxima]]) -> None:
        for entries, values in heard:
            np.maximum.at(maxima, entries, values)
        for job in self._jobs[plain]:
            job.quantise(maxima)

    def _place(self, plain: Placement) -> Placement:
        """Each shard is quantised on the device where it lies."""
        own, placement = self._own, plain
        reusable, self._quantisers, self._jobs[plain] = self._quantisers, {}, []
        for place, shards in self._homes(plain).items():
            lengths, starts = own.value_bytes[shards], np.zeros(len(own.rows), np.int64)
            starts[shards] = own.table_bytes + np.cumsum(lengths) - lengths
            key = place, own.table_bytes + int(lengths.sum())
            quantiser = self._quantisers[key] = reusable.get(key) or Quantiser(place, own.num_blocks, key[1])

            _, edges = self._records(plain, self._trade.edges, shards)
            owners, boxes = self._records(plain, own.whole(), shards)
            boxes["dst"] += starts[owners]
            self._jobs[plain].append(quantiser.prepare(edges, boxes))

            tables = np.unique(own.first_blocks[shards]) * SCALE_BYTES
            addresses = np.r_[own.start + tables, self._manifest.addresses[own.rows[shards]]]
            placement = placement.extended(place, addresses, quantiser.pointer + np.r_[tables, starts[shards]])
        return replace(placement, manifest=self._manifest)

    def _homes(self, plain: Placement) -> dict[Place, Ints]:
        own, shards = self._own, self._own.whole().shards
        homes = {place: shards[rows] for place, rows in plain.sort(own.plain.addresses[own.rows[shards]]).items()}
        for one, other in combinations(homes.values(), 2):
            for shard in one[np.isin(own.first_blocks[one], own.first_blocks[other])]:
                name = own.plain.names[own.rows[shard]]
                raise PlanError(f"{name}: this rank holds it on two devices, and can quantise it only on one; move it")
        return homes

    def _records(self, plain: Placement, boxes: Boxes, shards: Ints) -> tuple[Ints, BlockBoxes]:
        owners, records = self._own.planes(boxes[np.isin(boxes.shards, shards)])
        records["src"] = plain.pointers_to(records["src"])
        return owners, records

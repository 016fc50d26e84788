"""FP8 in flight: a trainer rank's quantised copy of its own shards, made once for each version."""

import threading
from collections.abc import Iterable, Mapping
from concurrent.futures import Future
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import combinations
from weakref import WeakKeyDictionary, WeakValueDictionary

import numpy as np

from weightsync._native.blocks import BlockBoxes
from weightsync.channel.station import Station
from weightsync.errors import PlanError
from weightsync.fp8.quantiser import Job, Maxima, Quantiser
from weightsync.manifest import Ints, Manifest
from weightsync.places import Place
from weightsync.plan.boxes import Boxes
from weightsync.plan.quantised import SCALE_BYTES
from weightsync.plan.recipes import Duty
from weightsync.plan.trades import Trade
from weightsync.protocol.messages import Peer
from weightsync.protocol.node import name_ranks
from weightsync.trainers.background import Lease, Task
from weightsync.trainers.fp8.maxima import MaximaExchange
from weightsync.trainers.placement import Placement


class Fp8Copies:
    """One for all the replicas that want the same tensors quantised in the same way."""

    def __init__(self, station: Station, rank: int, neighbours: Mapping[int, Peer]) -> None:
        self._station, self._rank = station, rank
        self._exchange = MaximaExchange(station, rank, neighbours)
        self._copies: WeakValueDictionary[tuple[str, int], Fp8Copy] = WeakValueDictionary()

    def copy_for(self, plain: Manifest, duty: Duty) -> "Fp8Copy | None":
        """On the planner's thread. None if nothing is to be quantised. It lives for as long as somebody holds it."""
        if not duty.recipe:
            return None
        if not (copy := self._copies.get(key := (plain.digest, duty.recipe))):
            copy = self._copies[key] = Fp8Copy(self._station, self._exchange, plain, self._rank, duty)
        return copy

    def end_round(self) -> None:
        """Outside `with station:`."""
        with self._station.lock:
            self._exchange.clear()


@dataclass(eq=False)
class _Filling:
    """Of the copy, with one version."""

    lease: Lease
    ready: Future[None] = field(default_factory=Future)
    awaited: set[int] = field(default_factory=set)
    """The ranks whose maxima have yet to come."""

    def settle(self, error: Exception | None) -> None:
        if error:
            self.ready.set_exception(error)
        else:
            self.ready.set_result(None)


class Fp8Copy:
    """Follows one recipe, for all the replicas that ask for it."""

    def __init__(self, station: Station, exchange: MaximaExchange, plain: Manifest, rank: int, duty: Duty) -> None:
        """On the planner's thread."""
        self._station, self._exchange = station, exchange
        self._digest, self._own = duty.recipe.to_bytes(8), duty.quantised(plain)
        self.manifest = self._own.manifest
        """The rank's shards, with the quantised ones."""
        self._trade = Trade.of(duty.strips, rank, self._own)
        self._quantisers: dict[tuple[Place, int], Quantiser] = {}
        self._placements: WeakKeyDictionary[Placement, Placement] = WeakKeyDictionary()
        """For each place where the weights have been read: the same, with the quantised shards."""
        self._jobs: WeakKeyDictionary[Placement, list[Job]] = WeakKeyDictionary()
        self._placing = threading.Lock()
        self._filling: _Filling | None = None

    def place(self, plain: Placement) -> Placement:
        """The first call for a placement allocates and compiles, so it must be outside `with station:`."""
        if plain not in self._placements:
            with self._placing:
                if plain not in self._placements:
                    self._placements[plain] = self._place(plain)
        return self._placements[plain]

    def fill(self, version: int, lease: Lease) -> Future[None]:
        """Inside `with station:`. It finishes when the quantised shards hold the lease's version."""
        if not self._filling or not self.has_begun(lease):
            filling = self._filling = _Filling(lease)
            task, plain = Task(self._station, filling.settle), lease.placement
            trade = partial(self._trade_maxima, task, version, plain, filling)
            task.then(lease.submit(partial(self._measure, plain)), trade)
        return self._filling.ready

    def fill_alone(self, lease: Lease) -> None:
        """Outside `with station:`: all that work at once, before the round has begun."""
        assert not self.trades
        plain = lease.placement
        lease.submit(lambda: self._quantise(plain, self._measure(plain), ())).result()
        self._filling = _Filling(lease)
        self._filling.settle(None)

    def has_begun(self, lease: Lease) -> bool:
        """If so, `fill` starts to read no weights."""
        return self._filling is not None and self._filling.lease is lease

    @property
    def trades(self) -> bool:
        """Whether filling it takes other ranks, or they need this one."""
        return bool(self._trade.sends or self._trade.receives)

    @property
    def hindrance(self) -> str | None:
        """Whom this rank is waiting for."""
        late = self._filling.awaited if self._filling and not self._filling.lease.has_ended else ()
        return f"no FP8 maxima have come from trainer {name_ranks(sorted(late))}" if late else None

    def _measure(self, plain: Placement) -> Maxima:
        self.place(plain)  # A rank that has nothing to write has prepared no route, but others may need its maxima.
        maxima = np.zeros(self._own.num_blocks, np.uint32)
        for job in self._jobs[plain] if len(self._trade.edges) else ():
            np.maximum(maxima, job.measure(), out=maxima)
        return maxima

    def _trade_maxima(self, task: Task, version: int, plain: Placement, filling: _Filling, maxima: Maxima) -> None:
        topic, receives = (self._digest, version), self._trade.receives
        heard: list[tuple[Ints, Maxima]] = []
        all_heard: Future[None] = Future()

        def listen() -> None:
            for rank in list(filling.awaited):
                if (values := self._exchange.heard(topic, rank, len(receives[rank]))) is not None:
                    heard.append((receives[rank], values))
                    filling.awaited.remove(rank)
            if not filling.awaited and not all_heard.done():
                all_heard.set_result(None)

        filling.awaited = set(receives)
        self._exchange.tell(topic, {rank: maxima[entries] for rank, entries in self._trade.sends.items()}, listen)
        listen()
        task.then(all_heard, lambda _: task.then(filling.lease.submit(partial(self._quantise, plain, maxima, heard))))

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
            addresses = np.r_[own.start + tables, self.manifest.addresses[own.rows[shards]]]
            placement = placement.extended(place, addresses, quantiser.pointer + np.r_[tables, starts[shards]])
        return replace(placement, manifest=self.manifest)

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

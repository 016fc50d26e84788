"""Where versions land: the spare buffer, as a region of the engine."""

import threading
from collections.abc import Callable
from concurrent.futures import Future
from functools import cached_property
from weakref import WeakKeyDictionary, ref

from weightsync import metrics
from weightsync._native.copies import ITEMSIZES
from weightsync.archive.settings import Archive
from weightsync.channel.station import FAREWELL_S, Station
from weightsync.channel.worker import Worker
from weightsync.deltas import notes
from weightsync.engine import Descriptor, Region
from weightsync.engine.gpus import Mark
from weightsync.protocol.messages import Failure, Offer, immediate
from weightsync.rollout.audit import Auditor
from weightsync.rollout.loading.holdings import Holdings
from weightsync.rollout.loading.lender import Lender
from weightsync.rollout.loading.mail import Label
from weightsync.rollout.loading.stored import Filler
from weightsync.rollout.modes import Buffers, Memory
from weightsync.rollout.streams import Streams
from weightsync.verify import claims
from weightsync.weights import Watch


class Landing:
    """The protocol's `Spare`."""

    def __init__(self, station: Station, buffers: Buffers, archive: Archive | None) -> None:
        self._station, self._buffers = station, buffers
        self._filler = Filler(archive, buffers.manifest, station.directory.channel) if archive else None
        self._regions: dict[int, Region] = {id(each): station.engine.register(each) for each in buffers.memories}
        self._allocator = Worker("allocator")
        self._swapping = threading.Lock()
        self._users: list[Future[None]] = []
        self._auditor = Auditor(station, buffers.manifest, self._allocator)
        self._streams = Streams(station, self._allocator)
        self._contents: WeakKeyDictionary[Memory, Label] = WeakKeyDictionary()
        """The version that has last landed in each."""
        self._opened: object = None
        self._is_load = False
        self.holdings = Holdings(buffers.mode)
        self.lender = Lender(station, buffers.manifest, self.holdings)
        station.listen(claims.PREFIX, self._auditor.receive)
        station.listen(notes.PREFIX, self._streams.receive)

    @property
    def moved(self) -> int:
        return self._streams.moved + self._auditor.checking_ms

    @property
    def fits(self) -> bool:
        return self._is_load or self._streams.fits

    @property
    def is_in_use(self) -> bool:
        self._users = [each for each in self._users if not each.done()]
        return bool(self._users)

    def await_kernels(self, mark: Mark | None) -> None:
        """With the station's lock. A GPU that has failed fails the next version when that lands."""
        if mark:
            self._users.append(ended := self._allocator.submit(mark.outlast))
            self._station.when_done(ended, lambda _: None)

    def open(self, offer: Offer, count: int, landed: Callable[[Failure | None], None]) -> Descriptor:
        spare = self._buffers.memories[0]
        target = self._regions[id(spare)].descriptor
        label, self._is_load = Label(offer.epoch, offer.version, offer.step), bool(offer.tier)
        contents = ((self._contents.get(each), each) for each in reversed(self._buffers.memories))
        bases = {held.version: each for held, each in contents if held and held.epoch == offer.epoch}
        self._contents.pop(spare, None)
        self.holdings.lose_spare()
        self.halt()
        filled = ref(spare)  # The callbacks are in a cycle, which must not keep memory that has been given up.
        self._opened = opened = object()

        def checked(failure: Failure | None) -> None:
            if not failure and (memory := filled()):
                self.holdings.land(label, memory)
            landed(failure)

        audit = self._auditor.open(offer, target.key, spare, checked) if offer.witnesses else checked

        def counted(failure: Failure | None) -> None:
            if failure or not self.fits:
                landed(failure)
            elif (memory := filled()) and self._opened is opened:
                self._contents[memory] = label
                if offer.tier == "peers":
                    metrics.LOADED_BYTES.labels(self._station.directory.channel, "peers").inc(self._weights_bytes)
                audit(None)

        if offer.tier:
            self._streams.close()
        else:
            self._streams.open(offer, target, spare, bases, landed)
        if offer.is_archived and self._filler:
            self._users.append(filling := self._filler.fill(offer, spare))
            self._report(filling, counted)
        else:
            self._report(self._station.engine.counter.expect(immediate(offer.version), count), counted)
        return target

    def halt(self) -> None:
        self._opened = None
        if self._filler:
            self._filler.stop()

    def prefetch(self, offer: Offer, done: Callable[[], None]) -> None:
        if self._filler:
            self._report(self._filler.prefetch(offer), lambda _: done())

    def forget(self) -> None:
        """With the station's lock. The memory has been changed since it was written, so no patch will fit it."""
        self._contents.clear()
        self.holdings.lose_weights()

    def fence(self, replaced: Callable[[Failure | None], None]) -> None:
        engine = self._station.engine
        self._auditor.close()
        self._streams.close()
        self.halt()
        self.holdings.lose_spare()
        for spare in self._buffers.memories[:1]:  # There is none if the last fence found no memory.
            self._contents.pop(spare, None)
            if region := self._regions.pop(id(spare), None):
                region.close()
        engine.counter.clear()

        def replace() -> None:
            self._buffers.drop_spare()
            self._buffers.make_spare()
            self._regions[id(self._buffers.memories[0])] = engine.register(self._buffers.memories[0])

        self._report(self._allocator.submit(replace), replaced)

    def swap(self, meeting: int, watch: Watch | None) -> None:
        """With a watch, peers may read the weights for as long as it sees no change."""
        with self._swapping:
            self._station.check_open()
            self.holdings.lose_weights()
            mark = self._buffers.swap(meeting)
            self.holdings.swap(watch)
        if mark:
            with self._station.lock:
                self.await_kernels(mark)

    def close(self) -> None:
        """After the station."""
        self._auditor.close()
        self._streams.close()
        self._allocator.stop(FAREWELL_S)
        if self._filler:  # It may be writing the weights themselves.
            self._filler.close(self._station.node.timeout_s)
        with self._swapping:
            self.holdings.lose_spare()
            self.holdings.lose_weights()
            self._buffers.close()

    @cached_property
    def _weights_bytes(self) -> int:
        """Without the padding and the gaps that the spare may have."""
        own = self._buffers.manifest
        return int((own.sizes.prod(axis=1) * ITEMSIZES[own.dtypes])[own.distinct].sum())

    def _report(self, future: Future[None], done: Callable[[Failure | None], None]) -> None:
        self._station.when_done(future, lambda _: done(Failure.of(error) if (error := future.exception()) else None))

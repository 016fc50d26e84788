"""The spare buffer, where the next version lands.

`open` readies it for an offer and counts the writes. `swap` makes the whole version the weights. If the count never
fills, `fence` replaces the memory. Streams, verification and loads join in at `open`, if the offer asks for them.
"""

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
from weightsync.rollout.loading.lendable import Lendables
from weightsync.rollout.loading.lender import Lender
from weightsync.rollout.loading.messages import Label
from weightsync.rollout.loading.stored import ArchiveLoader
from weightsync.rollout.modes import Buffers, Memory
from weightsync.rollout.streams import Streams
from weightsync.rollout.verification import Verifier
from weightsync.verify import claims
from weightsync.weights import Watch


class SpareBuffer:
    """The protocol's `Spare`. All but `swap` and `close` is called with the station's lock."""

    def __init__(self, station: Station, buffers: Buffers, archive: Archive | None) -> None:
        self._station, self._buffers = station, buffers
        self._loader = ArchiveLoader(archive, buffers.manifest, station.directory.channel) if archive else None
        self._regions: dict[int, Region] = {id(each): station.engine.register(each) for each in buffers.memories}
        self._worker = Worker("spare")
        self._swapping = threading.Lock()
        self._uses: list[Future[None]] = []
        self._verifier = Verifier(station, buffers.manifest, self._worker)
        self._streams = Streams(station, self._worker)
        self._contents: WeakKeyDictionary[Memory, Label] = WeakKeyDictionary()
        """The version that has last landed in each, to which patches may apply."""
        self._opened: object = None
        """Stands for the last `open`, until that is given up."""
        self._is_load = False
        self.lendables = Lendables(buffers.mode)
        self.lender = Lender(station, buffers.manifest, self.lendables)
        station.listen(claims.PREFIX, self._verifier.receive)
        station.listen(notes.PREFIX, self._streams.receive)

    @property
    def moved(self) -> int:
        return self._streams.moved + self._verifier.checking_ms

    @property
    def fits(self) -> bool:
        return self._is_load or self._streams.fits

    @property
    def is_in_use(self) -> bool:
        self._uses = [each for each in self._uses if not each.done()]
        return bool(self._uses)

    def await_kernels(self, mark: Mark | None) -> None:
        """Opens no version until they have ended. A GPU that has failed fails the next version when that lands."""
        if mark:
            self._uses.append(ended := self._worker.submit(mark.outlast))
            self._station.when_done(ended, lambda _: None)

    def open(self, offer: Offer, count: int, landed: Callable[[Failure | None], None]) -> Descriptor:
        """Gives the writers' region. Once `count` have written, `counted` runs, then `verified`, then `landed`."""
        spare = self._buffers.memories[0]
        target = self._regions[id(spare)].descriptor
        label, self._is_load = Label(offer.epoch, offer.version, offer.step), bool(offer.tier)
        bases = self._bases(offer.epoch)
        self._contents.pop(spare, None)
        self.lendables.lose_spare()
        self.halt()
        filled = ref(spare)  # The callbacks are in a cycle, which must not keep memory that has been given up.
        self._opened = opened = object()

        def verified(failure: Failure | None) -> None:
            if not failure and (memory := filled()):
                self.lendables.land(label, memory)
            landed(failure)

        verify = self._verifier.open(offer, target.key, spare, verified) if offer.witnesses else verified

        def counted(failure: Failure | None) -> None:
            if failure or not self.fits:
                landed(failure)
            elif (memory := filled()) and self._opened is opened:
                self._contents[memory] = label
                if offer.tier == "peers":
                    metrics.LOADED_BYTES.labels(self._station.directory.channel, "peers").inc(self._weights_bytes)
                verify(None)

        if offer.tier:
            self._streams.close()
        else:
            self._streams.open(offer, target, spare, bases, landed)
        if offer.is_archived and self._loader:
            self._uses.append(filling := self._loader.fill(offer, spare))
            self._when_done(filling, counted)
        else:
            self._when_done(self._station.engine.counter.expect(immediate(offer.version), count), counted)
        return target

    def halt(self) -> None:
        self._opened = None
        if self._loader:
            self._loader.stop()

    def prefetch(self, offer: Offer, done: Callable[[], None]) -> None:
        if self._loader:
            self._when_done(self._loader.prefetch(offer), lambda _: done())

    def forget(self) -> None:
        """The memory has been changed since it was written, so no patch will fit it."""
        self._contents.clear()
        self.lendables.lose_weights()

    def fence(self, replaced: Callable[[Failure | None], None]) -> None:
        engine = self._station.engine
        self._verifier.close()
        self._streams.close()
        self.halt()
        self.lendables.lose_spare()
        for spare in self._buffers.memories[:1]:  # There is none if the last fence found no memory.
            self._contents.pop(spare, None)
            if region := self._regions.pop(id(spare), None):
                region.close()
        engine.counter.forget()

        def replace() -> None:
            self._buffers.drop_spare()
            self._buffers.make_spare()
            self._regions[id(self._buffers.memories[0])] = engine.register(self._buffers.memories[0])

        self._when_done(self._worker.submit(replace), replaced)

    def swap(self, meeting: int, watch: Watch | None) -> None:
        """With a watch, peers may read the weights for as long as it sees no change."""
        with self._swapping:
            self._station.check_open()
            self.lendables.lose_weights()
            mark = self._buffers.swap(meeting)
            self.lendables.swap(watch)
        if mark:
            with self._station.lock:
                self.await_kernels(mark)

    def close(self) -> None:
        """After the station."""
        self._verifier.close()
        self._streams.close()
        self._worker.stop(FAREWELL_S)
        if self._loader:  # It may be writing the weights themselves.
            self._loader.close(self._station.node.timeout_s)
        with self._swapping:
            self.lendables.lose_spare()
            self.lendables.lose_weights()
            self._buffers.close()

    def _bases(self, epoch: int) -> dict[int, Memory]:
        """The memories that hold whole versions of these trainers."""
        contents = ((self._contents.get(each), each) for each in reversed(self._buffers.memories))
        return {held.version: each for held, each in contents if held and held.epoch == epoch}

    @cached_property
    def _weights_bytes(self) -> int:
        """Without the padding and the gaps that the spare may have."""
        own = self._buffers.manifest
        return int((own.sizes.prod(axis=1) * ITEMSIZES[own.dtypes])[own.distinct].sum())

    def _when_done(self, future: Future[None], done: Callable[[Failure | None], None]) -> None:
        self._station.when_done(future, lambda _: done(Failure.of(error) if (error := future.exception()) else None))

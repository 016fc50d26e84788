"""Where versions land: the spare buffer, as a region of the engine."""

import threading
from collections.abc import Callable
from concurrent.futures import Future
from weakref import WeakKeyDictionary, ref

from weightsync import claims, notes
from weightsync.channel.station import FAREWELL_S, Station
from weightsync.channel.worker import Worker
from weightsync.engine import Descriptor, Region
from weightsync.engine.gpus import Mark
from weightsync.protocol.messages import Failure, Offer, immediate
from weightsync.rollout.audit import Auditor
from weightsync.rollout.modes import Buffers, Memory
from weightsync.rollout.streams import Streams


class Landing:
    """The protocol's `Spare`."""

    def __init__(self, station: Station, buffers: Buffers) -> None:
        self._station, self._buffers = station, buffers
        self._regions: dict[int, Region] = {id(each): station.engine.register(each) for each in buffers.memories}
        self._allocator = Worker("allocator")
        self._swapping = threading.Lock()
        self._kernels: list[Future[None]] = []
        self._auditor = Auditor(station, buffers.manifest, self._allocator)
        self._streams = Streams(station, self._allocator)
        self._contents: WeakKeyDictionary[Memory, int] = WeakKeyDictionary()
        """The version that has last landed in each."""
        station.listen(claims.PREFIX, self._auditor.receive)
        station.listen(notes.PREFIX, self._streams.receive)

    @property
    def moved(self) -> int:
        return self._streams.moved + self._auditor.checking_ms

    @property
    def fits(self) -> bool:
        return self._streams.fits

    @property
    def is_in_use(self) -> bool:
        self._kernels = [each for each in self._kernels if not each.done()]
        return bool(self._kernels)

    def await_kernels(self, mark: Mark | None) -> None:
        """With the station's lock. A GPU that has failed fails the next version when that lands."""
        if mark:
            self._kernels.append(ended := self._allocator.submit(mark.outlast))
            self._station.when_done(ended, lambda _: None)

    def open(self, offer: Offer, count: int, landed: Callable[[Failure | None], None]) -> Descriptor:
        spare = self._buffers.memories[0]
        target = self._regions[id(spare)].descriptor
        audit = self._auditor.open(offer, target.key, spare, landed) if offer.witnesses else landed
        bases = {self._contents[each]: each for each in reversed(self._buffers.memories) if each in self._contents}
        self._contents.pop(spare, None)
        self._streams.open(offer, target, spare, bases, landed)

        filled = ref(spare)  # The callback is in a cycle, which must not keep memory that has been given up.

        def counted(failure: Failure | None) -> None:
            if failure or not self.fits:
                landed(failure)
            elif memory := filled():
                self._contents[memory] = offer.version
                audit(None)

        self._report(self._station.engine.counter.expect(immediate(offer.version), count), counted)
        return target

    def forget(self) -> None:
        """With the station's lock. The memory has been changed since it was written, so no patch will fit it."""
        self._contents.clear()

    def fence(self, replaced: Callable[[Failure | None], None]) -> None:
        engine = self._station.engine
        self._auditor.close()
        self._streams.close()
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

    def swap(self, version: int) -> None:
        with self._swapping:
            self._station.check_open()
            mark = self._buffers.swap(version)
        if mark:
            with self._station.lock:
                self.await_kernels(mark)

    def close(self) -> None:
        """After the station."""
        self._auditor.close()
        self._streams.close()
        self._allocator.stop(FAREWELL_S)
        with self._swapping:
            self._buffers.close()

    def _report(self, future: Future[None], done: Callable[[Failure | None], None]) -> None:
        self._station.when_done(future, lambda _: done(Failure.of(error) if (error := future.exception()) else None))

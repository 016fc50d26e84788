"""The archive's two tiers: the disk, and object storage."""

import logging
import threading
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from typing import TYPE_CHECKING, NamedTuple

from weightsync import metrics
from weightsync.archive.settings import Archive
from weightsync.channel.worker import Worker
from weightsync.errors import ArchiveError, WeightSyncError
from weightsync.manifest import Manifest
from weightsync.protocol.loads import Need, Shunned
from weightsync.protocol.messages import Offer
from weightsync.rollout.loading.messages import Label
from weightsync.rollout.modes import Memory

if TYPE_CHECKING:
    from weightsync.archive.reader import Reader, Record

logger = logging.getLogger(__name__)

# How far back from a newest version that cannot be loaded it looks for one that can.
MAX_FALLBACKS = 8


class ArchiveLoader:
    """One rank's loads from the archive. Each call stops the one before it."""

    def __init__(self, archive: Archive, own: Manifest, channel: str) -> None:
        self._reader, self._channel = _reader(archive, own), channel
        self._worker = Worker("loader")
        self._stop = threading.Event()

    def fill(self, offer: Offer, memory: Memory) -> Future[None]:
        """Once the future is done, nothing touches the memory."""

        def fill(stop: threading.Event) -> None:
            loaded = self._reader.load(self._record(offer), memory, stop, offline=offer.tier == "disk")
            metrics.LOADED_BYTES.labels(self._channel, "disk").inc(loaded.disk_bytes)
            metrics.LOADED_BYTES.labels(self._channel, "storage").inc(loaded.remote_bytes)

        return self._start(fill)

    def prefetch(self, offer: Offer) -> Future[None]:
        return self._start(lambda stop: self._reader.prefetch(self._record(offer), stop))

    def stop(self) -> None:
        self._stop.set()

    def close(self, patience_s: float) -> None:
        self.stop()
        self._worker.submit(self._reader.close)
        self._worker.stop(patience_s)

    def _start(self, job: Callable[[threading.Event], None]) -> Future[None]:
        self.stop()
        stop = self._stop = threading.Event()
        return self._worker.submit(lambda: job(stop))

    def _record(self, offer: Offer) -> "Record":
        record = self._reader.record(offer.version)
        if not record or record.epoch != offer.epoch:
            raise ArchiveError(f"version {offer.version} is not in this rank's archive; give all ranks the same one")
        return record


class ArchiveContents(NamedTuple):
    cached: dict[Label, bool]
    """The versions that will do, and whether rank 0 has each on its disk."""
    lack: str = ""


class ArchiveSearch:
    """What the archive has, for a replica's rank 0. It has a thread of its own, so that no load waits for it."""

    def __init__(self, archive: Archive, own: Manifest) -> None:
        self._reader = _reader(archive, own)
        self._worker = Worker("archive-search")
        self._last: tuple[Need, Future[ArchiveContents]] | None = None
        self._newest: Record | None = None
        self._has_warned = self._is_closed = False

    def look(self, need: Need, shunned: Shunned) -> Future[ArchiveContents]:
        """Looks do not pile up behind one that hangs."""
        if not self._last or self._last[0] != need or self._last[1].done():
            self._last = need, self._worker.submit(lambda: self._look(need, shunned))
        return self._last[1]

    def close(self) -> None:
        self._is_closed = True
        self._worker.submit(self._reader.close)
        self._worker.stop(0)

    def _look(self, need: Need, shunned: Shunned) -> ArchiveContents:
        reader, cached = self._reader, {}
        try:
            newest = self._ask(need)
            if not newest:
                return ArchiveContents({}, f"no version {need.lowest}" if need.is_exact else "no version")
            if not need.admits(newest.version, newest.epoch):
                whose = ", from older trainers" if newest.version >= need.lowest else ""
                return ArchiveContents({}, reader.fault or f"its newest is version {newest.version}{whose}")
            cached[Label(newest.epoch, newest.version, newest.step)] = reader.is_cached(newest)
        except WeightSyncError as error:
            return ArchiveContents({}, str(error))
        for version in range(newest.version - 1, max(need.lowest, newest.version - MAX_FALLBACKS) - 1, -1):
            if any((label.version, "storage") not in shunned for label in cached):
                break
            with suppress(WeightSyncError):
                if (record := reader.record(version)) and need.admits(version, record.epoch):
                    cached[Label(record.epoch, version, record.step)] = reader.is_cached(record)
        return ArchiveContents(cached)

    def _ask(self, need: Need) -> "Record | None":
        """`swap()` with no argument raises nothing, so only the log can say why a follower stands still."""
        try:
            record = self._reader.record(need.lowest) if need.is_exact else self._reader.newest()
        finally:
            if (fault := self._reader.fault) and not (self._has_warned or self._is_closed):
                logger.warning("for now, only versions on this host's disk and on peers can be loaded: %s", fault)
            self._has_warned = bool(fault)
        if record and not need.is_exact:
            last, self._newest = self._newest, record
            if last and record.epoch > last.epoch and record.version <= last.version:
                logger.warning(
                    "the archive has been begun anew, and has version %d where it had %d. A replica never goes back to "
                    "a lower number; restart it to follow the new run from here",
                    record.version,
                    last.version,
                )
        return record


def _reader(archive: Archive, own: Manifest) -> "Reader":
    from weightsync.archive.reader import Reader  # Only those who have an archive pay for importing obstore.

    return Reader(archive, own)

"""Rank 0's part: it picks the next version, commits it when every rank has stored its share, and removes old ones."""

import logging
import threading
from collections.abc import Callable, Mapping
from contextlib import suppress

from weightsync import metrics
from weightsync.archive.format import File, Version, folder_key
from weightsync.archive.retention import Keeper, Unfit
from weightsync.archive.writer import write_extras
from weightsync.channel.rendezvous import Listing
from weightsync.channel.station import FAREWELL_S, MAX_TICK_S, Station
from weightsync.errors import ArchiveError, Superseded
from weightsync.protocol.messages import clip
from weightsync.protocol.node import name_ranks
from weightsync.trainers.archiving.messages import MAX_FAULT_BYTES, ORDER, REPORT, Repeater, Report, listen
from weightsync.trainers.archiving.uploader import Uploader

logger = logging.getLogger(__name__)

# A delta of this share of the weights or more is not worth the longer chain.
_POOR = 0.75
_FIRST_RETRY_S, _MAX_RETRY_S = 0.1, 30.0


class Chain:
    """Decides between a full version and a delta."""

    def __init__(self, full_every: int) -> None:
        self.base: Version | None = None
        """What the next version is a delta on."""
        self._full_every = full_every
        self._full_bytes = self._delta_bytes = self._fulls_due = 0

    def add(self, manifest: Version) -> None:
        """A chain ends when it is long, or has as many bytes as its full version. A poor delta ends several."""
        nbytes = sum(file.nbytes - file.head_bytes for file in manifest.files)
        if manifest.bases:
            self._delta_bytes += nbytes
            self._fulls_due = self._full_every if nbytes >= _POOR * self._full_bytes else 0
        else:
            self._full_bytes, self._delta_bytes, self._fulls_due = nbytes, 0, max(self._fulls_due - 1, 0)
        has_room = len(manifest.bases) + 1 < self._full_every and self._delta_bytes < self._full_bytes
        self.base = manifest if has_room and not self._fulls_due else None


class _Stopped(Exception):
    pass


class ArchiveLead:
    """It has a thread of its own. Its state is the `order` of rank 0's uploader, under that one's lock."""

    def __init__(
        self,
        station: Station,
        listing: Listing,
        uploader: Uploader,
        keeper: Keeper,
        chain: Chain,
        extras: Mapping[str, bytes],
    ) -> None:
        self.is_busy = False
        self._node, self._channel = station.node, station.directory.channel
        self._own, self._keeper, self._chain, self._extras = uploader, keeper, chain, extras
        siblings = listing.group.mailboxes[1:]
        self._reports = {peer.key: Report() for peer in siblings}
        self._begun = 0
        """A version that has files here, and surely no manifest."""
        self._uploaded: Version | None = None
        """One that may have its manifest, or not. Its commit is repeated until that is known."""
        self._has_swept = True
        self._failures = metrics.ARCHIVE_FAILURES.labels(self._channel)
        listen(station, REPORT, Report, self._receive)
        self._repeater = Repeater(station, siblings, ORDER, lambda: uploader.order)
        self._thread = threading.Thread(target=self._run, name="weightsync-archive", daemon=True)
        self._thread.start()

    def stop(self) -> None:
        """After the uploader's."""
        self._thread.join(FAREWELL_S)
        self._repeater.stop()

    def _receive(self, report: Report) -> None:
        with self._own.changed:
            if (known := self._reports.get(report.key)) and report.sequence > known.sequence:
                self._reports[report.key] = report
                if report.files is not None or report.fault or report.is_gone:
                    self._own.changed.notify_all()

    def _run(self) -> None:
        own, passed, pause_s = self._own, 0, 0.0
        with suppress(_Stopped):
            while not own.order.is_superseded:
                retry_at = self._node.now + pause_s
                self._until(lambda: self._node.now >= retry_at and self._has_work(passed))  # noqa: B023
                self.is_busy = True
                try:
                    passed, pause_s = self._store(), 0.0
                except _Stopped:
                    raise
                except Exception as error:
                    pause_s = min(max(2 * pause_s, _FIRST_RETRY_S), _MAX_RETRY_S, self._node.timeout_s / 4)
                    self._fail(error)
                with own.changed:
                    self.is_busy = False
                    own.changed.notify_all()

    def _has_work(self, passed: int) -> bool:
        return bool(self._uploaded or (self._own.newest and self._own.newest.version > passed))

    def _store(self) -> int:
        """Gives the version that needs no more attempts."""
        if self._begun:
            self._keeper.discard(self._begun)
            self._begun = 0
        if self._own.order.fault:  # The disk may be full of what has expired since.
            self._sweep()
        if not self._uploaded:
            self._uploaded = self._upload()
            if not self._uploaded:
                return self._begun
        manifest, self._begun = self._uploaded, 0
        try:
            self._keeper.commit(manifest)
        except Unfit:
            self._uploaded, self._begun = None, manifest.version
            raise
        self._uploaded = None
        self._committed(manifest)
        self._sweep()
        return manifest.version

    def _upload(self) -> Version | None:
        """The manifest of the newest version, once its files are stored. None if some rank has gone on to a newer."""
        own, epoch = self._own, self._keeper.epoch
        base, self._chain.base = self._chain.base, None  # An upload uses the ranks' bases up, even if it fails.
        with own.changed:
            self._until(lambda: own.newest)
            assert own.newest
            version, step = own.newest.version, own.newest.step
            self._keeper.check_new(version)
            self._begun = version
            self._say(attempt=own.order.attempt + 1, version=version, epoch=epoch, base=base.version if base else 0)
        try:
            extras = write_extras(self._keeper.objects, folder_key(version, epoch), self._extras)
            files = self._gather()
        finally:
            self._say(version=0)
        if files is None:
            return None
        bases = (*base.bases, base.version) if base else ()
        return Version(version=version, step=step, epoch=epoch, bases=bases, files=files, extras=extras)

    def _gather(self) -> tuple[File, ...] | None:
        own, node = self._own, self._node
        heard: dict[int, tuple[int, float]] = {}
        reports: list[Report] = []

        def is_over() -> bool:
            reports[:] = (each if each.attempt == own.order.attempt else Report() for each in self._all_reports())
            waiting = {rank: each for rank, each in enumerate(reports) if each.files is None}
            for rank, report in waiting.items():
                if report.fault:
                    raise ArchiveError(f"trainer rank {rank}: {report.fault}")
            moved = [rank for rank, each in waiting.items() if rank not in heard or heard[rank][0] != each.pulse]
            heard.update((rank, (waiting[rank].pulse, node.now)) for rank in moved)
            if any(waiting[rank].pulse for rank in moved):
                self._pulse()
            if late := [rank for rank in waiting if node.now - heard[rank][1] >= node.timeout_s]:
                raise ArchiveError(f"trainer {name_ranks(late)} stored nothing for {node.timeout_s:g} s")
            return not waiting or any(each.is_gone for each in waiting.values())

        self._until(is_over)
        if any(each.is_gone for each in reports):
            return None
        self._pulse()
        return tuple(file for report in reports for file in report.files or ())

    def _all_reports(self) -> list[Report]:
        return [self._own.report, *self._reports.values()]

    def _committed(self, manifest: Version) -> None:
        self._chain.add(manifest)
        metrics.ARCHIVED_VERSIONS.labels(self._channel, "delta" if manifest.bases else "full").inc()
        metrics.ARCHIVED_VERSION.labels(self._channel).set(manifest.version)
        if self._own.order.fault:
            logger.warning("the archive %s is back, with version %d", self._keeper.objects.url, manifest.version)
        self._pulse()
        self._say(committed=manifest.version, fault="")

    def _sweep(self) -> None:
        """Versions are stored whether or not old ones can be removed."""
        try:
            self._keeper.sweep(self._own.order.committed + 1, self._pulse)
            self._has_swept = True
        except ArchiveError as error:
            if self._own.order.fault:
                return
            self._failures.inc()
            if self._has_swept:
                logger.warning("old versions stay in the archive for now: %s", error)
            self._has_swept = False

    def _fail(self, error: Exception) -> None:
        order, is_superseded = self._own.order, isinstance(error, Superseded)
        fault = clip(str(error) or repr(error), MAX_FAULT_BYTES)
        self._failures.inc()
        if is_superseded:
            logger.warning("%s", fault)
        elif not order.fault:
            logger.warning("syncs on %r go on, and archiving them will be tried again: %s", self._channel, fault)
        self._say(failures=order.failures + 1, fault=fault, is_superseded=is_superseded)

    def _pulse(self) -> None:
        with self._own.changed:
            if self._own.is_stopped:
                raise _Stopped
            self._own.order = self._own.order.model_copy(update={"pulse": self._own.order.pulse + 1})

    def _say(self, **news: object) -> None:
        self._own.receive(self._own.order.model_copy(update=news))
        self._repeater.hurry()

    def _until(self, condition: Callable[[], object]) -> None:
        with self._own.changed:
            while not self._own.is_stopped:
                if condition():
                    return
                self._own.changed.wait(min(MAX_TICK_S, self._node.timeout_s / 8))
        raise _Stopped

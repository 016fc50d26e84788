"""Every rank's part: it keeps its newest version, and uploads the one that rank 0 orders."""

import os
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial

from weightsync import metrics
from weightsync.archive.format import folder_key
from weightsync.archive.objects import Objects
from weightsync.archive.packing import Packing
from weightsync.archive.writer import write_file
from weightsync.channel.station import FAREWELL_S
from weightsync.channel.worker import Worker
from weightsync.protocol.messages import clip
from weightsync.trainers.archiving.messages import MAX_FAULT_BYTES, Order, Report
from weightsync.trainers.archiving.snapshots import Snapshot, Snapshotter
from weightsync.trainers.placement import Placement

# Not the lowest priority: a thread that is kept from running may be holding the GIL.
NICENESS = 10
# During a sync, each step of about a MiB waits this long. Stopping altogether would starve under `sync_async`.
YIELD_S = 0.02


class _Withdrawn(Exception):
    pass


class Uploader:
    """Its state is guarded by `changed`. It has a snapshot each for the newest version, the upload and its base.

    Two of those are often the same, so the third is made only when a sync ends during the upload of a delta.
    """

    def __init__(self, objects: Objects, packings: Sequence[Packing], channel: str, *, keeps_base: bool) -> None:
        self.changed = threading.Condition()
        self.order, self.report = Order(), Report()
        self.newest: Snapshot | None = None
        self.synced = 0
        """The version of the last sync that succeeded."""
        self.on_report: Callable[[], None] = lambda: None
        self.is_between_syncs = threading.Event()
        self.is_between_syncs.set()
        self.is_stopped = False
        self.fault = ""
        """Why there is no snapshot of that version."""
        self._objects, self._snapshotter, self._keeps_base = objects, Snapshotter(packings), keeps_base
        self._stored_bytes = metrics.ARCHIVED_BYTES.labels(channel)
        self._snapshots: list[Snapshot] = []
        self._uploading: Snapshot | None = None
        self._base: Snapshot | None = None
        self._worker = Worker("archive-upload")
        self._worker.submit(_be_nice)

    def keep(self, version: int, step: int | None, placement: Placement) -> None:
        """Copies the version that was just synced. It never waits for an upload."""
        with self.changed:
            self.newest, self.synced, self.fault = None, version, ""
            free = [each for each in self._snapshots if each is not self._uploading and each is not self._base]
        try:
            snapshot = free[0] if free else self._snapshotter.blank()
            self._snapshotter.take(placement, snapshot)
        except BaseException as error:
            with self.changed:
                self.fault = f"it could not copy its weights to the host ({error!r})"
                self._begin()
            raise
        with self.changed:
            if not self.is_stopped:
                self._snapshots += [] if free else [snapshot]
                snapshot.version, snapshot.step, self.newest = version, step, snapshot
                self._begin()

    def receive(self, order: Order) -> None:
        with self.changed:
            self.order = order
            self._begin()

    def stop(self) -> None:
        with self.changed:
            self.is_stopped = True
            self._snapshots, self.newest, self._base = [], None, None
            self.changed.notify_all()
        self._worker.stop(FAREWELL_S)

    def _begin(self) -> None:
        """Answers an order, unless its version has yet to be copied, or a withdrawn upload has yet to end."""
        order, newest = self.order, self.newest
        self.changed.notify_all()
        if self.is_stopped or not order.version or order.attempt == self.report.attempt or self._uploading:
            return
        if self.synced > order.version or (order.base and not (self._base and self._base.version == order.base)):
            self._tell(Report(attempt=order.attempt, is_gone=True))
        elif self.synced == order.version and self.fault:
            self._tell(Report(attempt=order.attempt, fault=clip(self.fault, MAX_FAULT_BYTES)))
        elif newest and newest.version == order.version:
            self._uploading, self._base = newest, self._base if order.base else None
            self.report = Report(attempt=order.attempt)
            self._worker.submit(partial(self._upload, order, newest, self._base))

    def _upload(self, order: Order, snapshot: Snapshot, base: Snapshot | None) -> None:
        folder, pace = folder_key(order.version, order.epoch), partial(self._pace, order)
        try:
            files = tuple(
                write_file(self._objects, folder, body, base.bodies[number] if base else None, pace)
                for number, body in enumerate(snapshot.bodies)
            )
            report = Report(attempt=order.attempt, files=files)
        except Exception as error:
            report = Report(attempt=order.attempt, fault=clip(str(error) or repr(error), MAX_FAULT_BYTES))
        with self.changed:
            is_base = self._keeps_base and not report.fault and not self.is_stopped
            self._uploading, self._base = None, snapshot if is_base else None
            self._tell(report)
            self._begin()

    def _pace(self, order: Order, nbytes: int) -> None:
        self._stored_bytes.inc(nbytes)
        time.sleep(0)  # Digests are taken with the GIL, which the trainer would otherwise wait milliseconds for.
        self.is_between_syncs.wait(YIELD_S)
        with self.changed:
            if self.is_stopped or (self.order.attempt, self.order.version) != (order.attempt, order.version):
                raise _Withdrawn("its upload was withdrawn")
            self.report = self.report.model_copy(update={"pulse": self.report.pulse + 1})

    def _tell(self, report: Report) -> None:
        self.report = report
        self.on_report()


def _be_nice() -> None:
    with suppress(OSError):
        thread = threading.get_native_id()
        os.setpriority(os.PRIO_PROCESS, thread, max(NICENESS, os.getpriority(os.PRIO_PROCESS, thread)))

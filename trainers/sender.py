"""The sending side of a channel."""

import sys
import time
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import nullcontext, suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Self

import torch.distributed as dist

from weightsync.archive.settings import ArchiveLike
from weightsync.channel import arguments
from weightsync.channel.station import FAREWELL_S, Station, close_when_dropped
from weightsync.channel.store import StoreDown, StoreLike
from weightsync.channel.turn import Turn
from weightsync.channel.worker import Worker
from weightsync.engine import Transports
from weightsync.errors import PlanError, WeightSyncError
from weightsync.metrics import is_profiling, span
from weightsync.protocol.messages import MAX_REPLICAS, MAX_TRAINER_RANKS, Failure, Outcome
from weightsync.protocol.trainer_lead import SUPERSEDED
from weightsync.protocol.trainer_rank import TrainerRank
from weightsync.trainers.archiving import Archiver, Destination
from weightsync.trainers.courier import Courier, Tally
from weightsync.trainers.keeping import Keeper
from weightsync.trainers.monitor import Monitor
from weightsync.trainers.placement import Placement
from weightsync.trainers.renaming import Rename
from weightsync.trainers.routes import Routes
from weightsync.trainers.scanning import Delta, Scans
from weightsync.trainers.scout import Scout
from weightsync.trainers.shift import Shift
from weightsync.trainers.source import Source
from weightsync.trainers.witness import Witness
from weightsync.weights import Weights


@dataclass(frozen=True)
class SyncReport:
    """One sync. `version`, `delivered` and `failed` are the same on all ranks; the rest is this rank's own."""

    version: int
    step: int | None
    delivered: tuple[str, ...]
    """The replicas that hold this version whole."""
    failed: dict[str, str]
    """The others, with the reasons."""
    nbytes: int
    """What this rank put on the wire."""
    seconds: float
    stages: dict[str, float]
    """Seconds in `prepare` (checks, any snapshot), `grant` (other ranks, replicas, any planning), `write`, `ack`, and
    with an archive in `archive` (the copy that is uploaded later)."""
    transports: dict[str, str]
    """By delivered replica."""


class Sender:
    """Sends `weights` to every replica on `channel`. Make one on each trainer rank; it waits for the others.

    `rank` and `world_size` default to those of `torch.distributed`, or else to a lone rank. `store` is a
    `torch.distributed.Store`, "host:port" of one, or None for an actor in the current Ray namespace. `timeout` bounds
    the silence of a peer, in seconds, not the length of a transfer or of a training step. With `verify`, a replica
    refuses a version unless what landed matches the digests of every trainer rank that holds it.

    `rename` gives the rollouts' names for the trainer's. It is a mapping from names, or their dotted prefixes, to what
    replaces them, or a function of a name. None leaves a tensor out.

    `delta` says where only the changes since the last version are sent, which takes a copy of what was sent: with
    "auto", between hosts. "host" is the same, with that copy in host memory. True is everywhere, and False nowhere.

    `archive` is a URL, a path or an `Archive`, where versions are also stored, in the background. If uploads fall
    behind, versions are skipped. A lone rank that has one and `min_replicas=0` needs neither a store nor Ray.
    """

    def __init__(
        self,
        weights: Weights,
        channel: str = "default",
        *,
        rank: int | None = None,
        world_size: int | None = None,
        store: StoreLike = None,
        transport: Transports = "auto",
        min_replicas: int = 1,
        timeout: float = 60.0,
        rename: Rename | None = None,
        verify: bool = False,
        delta: Delta = "auto",
        archive: ArchiveLike | None = None,
    ) -> None:
        rank, world_size = _place_in_group(rank, world_size)
        min_replicas = arguments.integer("min_replicas", min_replicas, 0, MAX_REPLICAS)
        scans = Scans(delta)
        self._source = Source(weights, rename)
        destination = None if archive is None else Destination(archive, weights, rank, timeout)
        if destination and store is None and (world_size, min_replicas) == (1, 0) and not _is_in_ray():
            store = dist.HashStore()
        self._station = station = Station(channel, store, transport, timeout, replica=None, gpu=self._source.gpu)
        try:
            terms = f"min_replicas={min_replicas}" + (" and verify=True" if verify else "")
            terms += f" and {destination.settings}" if destination else ""
            listing = station.meet(self._source.manifest, rank, world_size, terms)
        except BaseException:
            station.close()
            raise
        self._epoch = listing.entry.epoch
        self._routes = Routes(station, rank, listing, scans)
        self._courier = Courier(station, rank, self._routes)
        # Claims and archives also read what this rank does not write, which is in no baseline here.
        self._keeper = None if verify or destination else Keeper(station, self._routes, scans, min_replicas)
        self._background = Worker("sync")
        self._pending: _ReportFuture | None = None
        self._skipping: Future[None] | None = None
        self._monitor = Monitor(channel, rank)
        witness = Witness(station, rank, self._routes, self._courier) if verify else None
        self._turn = Turn("sync")
        with station:
            self._rank = TrainerRank(station.node, listing.entry.lead, witness or self._courier)
            scout = Scout(station, listing, self._routes, self._monitor, min_replicas, verify) if rank == 0 else None
            self._lead = scout.lead if scout else None
            station.node.machines = [self._rank, self._lead] if self._lead else [self._rank]
        workers = (*self._routes.workers, self._courier.worker, self._background)
        self._stop = partial(_stop, station, scout, witness, *workers)
        try:
            self._archiver = Archiver(destination, station, listing, rank) if destination else None
        except BaseException:
            self._release()
            raise
        if self._archiver:
            self._stop = partial(_in_turn, self._archiver.stop, self._stop)
        close_when_dropped(self, self._stop)

    def sync(self, step: int | None = None) -> SyncReport:
        """Sends the weights as the next version. Every rank calls it.

        It returns when each replica holds the version whole or has failed, and raises if fewer than `min_replicas` hold
        it. `step` is the caller's own number, which travels with the weights.
        """
        with self._turn:
            return self._round(*self._prepare(step, snapshot=False))

    def sync_async(self, step: int | None = None) -> Future[SyncReport]:
        """Like `sync`, but from a snapshot: it returns as soon as the weights may change again.

        Weights on a GPU are copied there, on the current stream, so they may change in any later work on that stream.

        The next call on this sender waits for the sync, and raises its error if nobody has read it from the future.
        """
        with self._turn:
            prepared = self._prepare(step, snapshot=True)
            self._pending = _ReportFuture()
            return self._background.submit(partial(self._round_async, *prepared), self._pending)

    def close(self) -> None:
        """Finishes any sync in flight, and tells the replicas that no more versions will come.

        With an archive it first waits until the last version is stored there, and raises if that cannot be.
        """
        try:
            try:
                self._settle()
            except Exception:
                with suppress(WeightSyncError):  # The versions before the one that failed are still worth having.
                    self._finish_archive()
                raise
            self._finish_archive()
        finally:
            with self._station:
                self._rank.failure = Failure("ChannelClosed", "its Sender has been closed")
                if self._lead and not self._lead.failure:
                    self._lead.failure = Failure("ChannelClosed", "the trainer has finished and closed the channel")
            self._release()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error_type: object, *_: object) -> None:
        if error_type:
            self._release()  # A trainer that failed has not finished: the replicas wait for its successor.
        else:
            self.close()

    def _finish_archive(self) -> None:
        if self._archiver:
            self._archiver.finish()

    def _leave(self) -> None:
        """Ends as one that has finished, but the replicas are not told, and so wait for another trainer."""
        with self._station.lock:
            self._station.node.machines = []
            if self._lead and not self._lead.failure:
                self._lead.failure = Failure("ChannelClosed", "the trainer has left")
        self._release()

    def _release(self) -> None:
        self._stop()
        self._courier.close()
        self._routes.close()
        self._source.close()

    def _settle(self) -> None:
        if self._skipping:
            self._skipping.result()
        if pending := self._pending:
            was_read, error = pending.was_read, pending.exception()
            self._pending = None
            if error and not was_read:
                raise error

    def _prepare(self, step: int | None, *, snapshot: bool) -> tuple[Shift, int | None, float]:
        self._station.check_open()
        try:
            step = None if step is None else arguments.integer("step", step, -arguments.INT64_MAX)
            self._settle()
            called_at = time.monotonic()
            with span("sync.prepare"):
                live = self._source.place()
                return self._let_go(live) if snapshot else self._courier.shift(live), step, called_at
        except BaseException as error:
            # The other ranks may be in this round. Queued, since Ctrl-C can leave the last one still running.
            self._skipping = self._background.submit(partial(self._skip, Failure.of(error)))
            raise

    def _let_go(self, live: Placement) -> Shift:
        """Copies the weights: into the baselines if those have all that will be sent, and else into a snapshot."""
        if not (keep := self._keeper and self._keeper.keep(live)):
            return self._courier.shift(self._source.snapshot())
        self._source.drop_snapshot()
        self._source.await_kernels()
        shift = self._courier.shift(live)
        try:
            keep.fill(shift)
        except BaseException:
            shift.end()
            raise
        return shift

    def _round_async(self, shift: Shift, step: int | None, called_at: float) -> SyncReport:
        try:
            return self._round(shift, step, called_at)
        finally:
            if self._keeper and self._keeper.may_keep_all:
                self._source.drop_snapshot()

    def _skip(self, failure: Failure) -> None:
        with self._station:
            self._rank.skip(failure)
        self._monitor.ended(Outcome(failure=failure), None, 0, {})

    def _round(self, shift: Shift, step: int | None, called_at: float) -> SyncReport:
        try:
            self._source.await_kernels()
        except BaseException as error:
            self._skip(Failure.of(error))
            raise
        archiver, placement = self._archiver, shift.placement
        with archiver.yielding() if archiver else nullcontext():
            report = self._deliver(shift, step, called_at)
            if archiver:
                seconds = archiver.keep(report.version, step, placement)
                report = replace(report, seconds=report.seconds + seconds, stages=report.stages | {"archive": seconds})
        self._monitor.succeeded(report.seconds, report.stages)
        return report

    def _deliver(self, shift: Shift, step: int | None, called_at: float) -> SyncReport:
        ready_at = time.monotonic()
        with self._courier.working(shift) as tally, self._station:
            self._station.check_open()
            if self._lead and self._archiver:
                self._lead.highest = max(self._lead.highest, self._archiver.highest)
            self._rank.failure = None
            self._rank.enter(step)
            try:
                outcome = self._await_outcome(tally)
            finally:
                self._rank.leave()
            transports = {name: used for name, key in outcome.delivered if (used := self._routes.transport(key))}
        if self._keeper:
            self._keeper.unplannable = [key for _, key in outcome.unplannable]
        self._monitor.ended(outcome, step, tally.nbytes, transports)
        if outcome.failure:
            raise self._explain(outcome, outcome.failure)
        return _report(outcome, step, tally, transports, called_at, ready_at)

    def _await_outcome(self, tally: Tally) -> Outcome:
        """For a profiler, in a wait for each stage."""
        station, rank = self._station, self._rank
        if not is_profiling():
            return station.until(rank.outcome)
        with span("sync.grant"):
            station.until(lambda: rank.outcome() or tally.began_at)
        with span("sync.write"):
            station.until(lambda: rank.outcome() or (None if self._courier.is_writing else True))
        with span("sync.ack"):
            return station.until(rank.outcome)

    def _explain(self, outcome: Outcome, failure: Failure) -> WeightSyncError:
        """The error to raise, with what a message had no room for, or what a dead rank 0 could not say."""
        if outcome.unplannable:
            faults = failure.text.splitlines()[:1]
            for name, reason in outcome.failed:
                faults += [f"replica {name!r}:", *self._faults(dict(outcome.unplannable).get(name), reason)]
            return PlanError(faults)
        # A takeover may first show as a closed region, or as a rank 0 that has stopped.
        with suppress(StoreDown, TimeoutError):
            trainer = self._station.store_worker.submit(self._station.directory.roster).result(FAREWELL_S).trainer
            if trainer and trainer.epoch > self._epoch:
                return SUPERSEDED.error()
        return failure.error()

    def _faults(self, replica: int | None, otherwise: str) -> tuple[str, ...]:
        error = replica and self._routes.planner.submit(partial(self._routes.prove, replica)).exception()
        return error.faults if isinstance(error, PlanError) else (otherwise,)


class _ReportFuture(Future[SyncReport]):
    """Knows whether anybody has seen its outcome."""

    was_read = False

    def result(self, timeout: float | None = None) -> SyncReport:
        self.exception(timeout)
        return super().result()

    def exception(self, timeout: float | None = None) -> BaseException | None:
        error = super().exception(timeout)
        self.was_read = True
        return error


def _place_in_group(rank: int | None, world_size: int | None) -> tuple[int, int]:
    if rank is None and world_size is None:
        rank, world_size = (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)
    if rank is None or world_size is None:
        raise ValueError("give both rank and world_size, or neither to take them from torch.distributed")
    return arguments.place(rank, world_size, MAX_TRAINER_RANKS)


def _is_in_ray() -> bool:
    ray = sys.modules.get("ray")
    return bool(ray and ray.is_initialized())


def _in_turn(*calls: Callable[[], None]) -> None:
    for call in calls:
        call()


def _report(
    outcome: Outcome, step: int | None, tally: Tally, transports: dict[str, str], called_at: float, ready_at: float
) -> SyncReport:
    now = time.monotonic()
    began_at = tally.began_at or now
    ended_at = max(tally.ended_at or now, began_at)
    stages = {
        "prepare": ready_at - called_at,
        "grant": began_at - ready_at,
        "write": ended_at - began_at,
        "ack": now - ended_at,
    }
    delivered = tuple(name for name, _ in outcome.delivered)
    return SyncReport(
        outcome.version, step, delivered, dict(outcome.failed), tally.nbytes, now - called_at, stages, transports
    )


def _stop(station: Station, scout: Scout | None, witness: Witness | None, *workers: Worker) -> None:
    station.close(scout.sign_off if scout else None)
    for worker in (*workers, witness.worker) if witness else workers:
        worker.stop(FAREWELL_S)

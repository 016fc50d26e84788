"""The receiving side of a channel."""

import math
import secrets
from collections.abc import Iterable, Sequence
from fnmatch import fnmatchcase
from functools import partial
from typing import Self

from weightsync import metrics
from weightsync.channel import arguments
from weightsync.channel.rendezvous import Listing
from weightsync.channel.station import Station, close_when_dropped
from weightsync.channel.store import StoreLike
from weightsync.channel.turn import Turn
from weightsync.engine import Transports
from weightsync.errors import PlanError
from weightsync.layout import Layout, check_writable
from weightsync.places import main_gpu
from weightsync.protocol.messages import MAX_NAME_BYTES, MAX_REPLICA_RANKS, Failure
from weightsync.protocol.replica_lead import ReplicaLead
from weightsync.protocol.replica_rank import ReplicaRank
from weightsync.rollout.guard import Guard
from weightsync.rollout.landing import Landing
from weightsync.rollout.modes import Mode, make_buffers
from weightsync.rollout.monitor import Monitor
from weightsync.shard import Shard, with_scales
from weightsync.weights import Watch, Weights
from weightsync.weights.scales import check_cuts, owners


class Receiver:
    """Keeps `weights` up to date with `channel`. Make one on each rank of a replica; it waits for the others.

    Versions arrive in the background, and the weights change only inside `swap`. `replica` names the ranks that serve
    one copy of the model together. `frozen` has glob patterns of names that no trainer sends. `mode` is "flip", "copy",
    "inplace" or "auto". `store`, `transport` and `timeout` are as for `Sender`.
    """

    def __init__(
        self,
        weights: Weights,
        channel: str = "default",
        *,
        replica: str | None = None,
        rank: int = 0,
        world_size: int = 1,
        store: StoreLike = None,
        transport: Transports = "auto",
        mode: Mode = "auto",
        frozen: str | Iterable[str] = (),
        timeout: float = 60.0,
    ) -> None:
        rank, world_size = arguments.place(rank, world_size, MAX_REPLICA_RANKS)
        self._weights, self._watch = weights, Watch(weights)
        self._frozen = as_globs(frozen)
        shards = self._shards()
        if world_size == 1 and not shards:
            raise PlanError("there is nothing to receive: `weights` is empty, or `frozen` matches every name")
        self.replica = _name(replica, world_size, shards)
        """The name under which trainers report this replica."""
        self._station = station = Station(channel, store, transport, timeout, self.replica, main_gpu(shards))
        landing = None
        try:
            self._buffers = make_buffers(shards, mode)
            self.mode = self._buffers.mode
            """The mode in use, which is never "auto"."""
            self._watch.shards()  # They may just have moved.
            self._landing = landing = Landing(station, self._buffers)
            inplace = self.mode == "inplace"
            terms = 'mode="inplace"' if inplace else "a mode with a spare buffer"
            listing = station.meet(self._buffers.manifest, rank, world_size, terms, can_relay=not inplace)
        except BaseException:
            station.close()
            if landing:
                landing.close()
            raise
        with station:
            self._rank = ReplicaRank(station.node, listing.entry.lead, rank, landing, inplace=inplace)
            self._guard = Guard(station, listing.entry.lead, rank, self._rank)
            station.node.machines = [self._guard, self._rank]
            monitor = None
            if rank == 0:
                lead = ReplicaLead(station.node, listing.group.mailboxes, channel, inplace=inplace)
                station.node.machines.append(lead)
                monitor = Monitor(station, listing, lead)
                station.keep_up(partial(_keep_up, station, listing, lead, monitor))
        self._is_stale = False
        self._turn = Turn("swap")
        self._close = partial(_close, station, self._rank, landing, listing if rank == 0 else None, monitor)
        close_when_dropped(self, self._close)

    @property
    def version(self) -> int:
        """The version being served. 0 is whatever the weights held at first."""
        return self._rank.served.version

    @property
    def step(self) -> int | None:
        """The trainer's `step` for that version."""
        return self._rank.served.step

    def swap(self, min_version: int | None = None, *, timeout: float | None = None) -> int:
        """Serves the newest whole version, and returns its number. All ranks of the replica call it at the same point.

        It waits for a transfer only if the weights are older than `min_version`: for `timeout` seconds, or by default
        for as long as the trainer is alive. Weights on a GPU change in the order of the current stream.
        """
        min_version = None if min_version is None else arguments.integer("min_version", min_version)
        with self._turn:
            return self._meet(min_version, arguments.patience_s(timeout))

    def wait(self, min_version: int, *, timeout: float | None = None) -> int:
        """Returns once `swap` has `min_version` or a newer one to serve, and changes no weights.

        Any one rank may call it, from any thread. With mode="inplace" it returns once the trainer offers the version.
        """
        station, rank = self._station, self._rank
        min_version, timeout = arguments.integer("min_version", min_version), arguments.patience_s(timeout)
        station.check_open()
        with station:
            wait = rank.start_wait(min_version, timeout)
            try:
                result = station.until(partial(rank.poll_wait, wait), timeout)
            finally:
                rank.end_wait(wait)
        if isinstance(result, Failure):
            raise station.node.explain(result).error()
        return result

    def close(self) -> None:
        """Leaves the channel, and frees the spare buffer. The weights stay valid."""
        self._close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _meet(self, min_version: int | None, timeout: float | None) -> int:
        station, rank = self._station, self._rank
        station.check_open()
        if self.mode == "inplace" and min_version is not None:
            self._follow_weights()
        served, error, channel = rank.served, None, station.directory.channel
        is_meeting, verdict = False, None
        try:  # From before the meeting starts, so that Ctrl-C cannot leave it open.
            with station.lock:
                station.read_clock()
                self._guard.was_interrupted = False
                if not (is_meeting := rank.enter(min_version, timeout)):
                    return served.version
                self._landing.await_kernels(self._buffers.users())
            with metrics.pause(channel, "wait"), station:
                verdict = station.until(rank.verdict, timeout)
            if verdict != served and not (error := self._follow_weights()):
                try:
                    with metrics.pause(channel, "apply"):
                        self._landing.swap(verdict.version)
                    served = verdict
                except KeyboardInterrupt:  # The weights and their number must not part.
                    self._landing.swap(verdict.version)
                    served = verdict
                    raise
        finally:
            if is_meeting:
                with station:
                    self._guard.was_interrupted = not error and served != verdict
                    failure = rank.leave(served)
        if raised := error or (failure and station.node.explain(failure).error()):
            metrics.SWAP_FAILURES.labels(channel, type(raised).__name__).inc()
            raise raised
        return served.version

    def _shards(self) -> list[Shard]:
        shards = self._watch.shards()
        weights = owners(shards)  # Scales are frozen with their weight, and never without it.
        shards = [
            each
            for each in shards
            if not any(fnmatchcase(weights.get(each.name, each.name), glob) for glob in self._frozen)
        ]
        check_cuts(shards, self._weights)
        shards = with_scales(shards)
        if unplaced := [shard.name for shard in shards if shard.tensor.is_meta]:
            raise PlanError(
                [f"{name}: it is on the meta device, so it has no memory; use to_empty()" for name in unplaced]
            )
        check_writable(shards)
        return shards

    def _follow_weights(self) -> PlanError | None:
        """Makes sure that a version will reach the weights as they are now. If not, the replica hears why."""
        if not self._is_stale and not self._watch.changed():
            return None
        error = None
        try:
            shards = self._shards()
            if not Layout.mirrored(shards).manifest.same_boxes(self._buffers.manifest):
                raise PlanError("the weights' layout is not the one that this Receiver was made with; make a new one")
            self._buffers.follow(shards)
        except PlanError as raised:
            error = raised
        with self._station:
            self._is_stale, self._rank.failure = bool(error), Failure.of(error) if error else None
        return error


def as_globs(frozen: str | Iterable[str]) -> tuple[str, ...]:
    globs = tuple(frozen) if isinstance(frozen, Iterable) and not isinstance(frozen, str) else (frozen,)
    if not all(isinstance(glob, str) for glob in globs):
        raise TypeError(f'frozen must be glob patterns of names, such as ["visual.*"], not {frozen!r}')
    return globs


def _name(replica: str | None, world_size: int, shards: Sequence[Shard]) -> str:
    if replica is not None:
        if not (isinstance(replica, str) and replica.isprintable() and 0 < len(replica.encode()) <= MAX_NAME_BYTES):
            raise ValueError(f"replica must be a printable name of 1 to {MAX_NAME_BYTES} bytes, not {replica!r}")
        return replica
    remedy = "give all ranks of one replica the same replica=, and each its rank= and world_size="
    if world_size > 1:
        raise ValueError(f"a replica of {world_size} ranks needs a name; {remedy}")
    held = dict.fromkeys((shard.name for shard in shards), 0)
    for shard in shards:
        held[shard.name] += shard.tensor.numel()
    for shard in shards:
        if held[shard.name] < math.prod(shard.shape):
            raise ValueError(f"this rank holds only part of {shard.name}, so it cannot be a replica alone; {remedy}")
    return f"replica-{secrets.token_hex(4)}"


def _keep_up(station: Station, listing: Listing, lead: ReplicaLead, monitor: Monitor) -> None:
    """Stays on the roster, and reminds a restarted store of the newest epoch and version."""
    if lead.failure:
        return
    roster = listing.keep_up(station.directory, lambda each: each.knowing(lead.epoch, lead.highest))
    if roster and roster.entry(listing.replica) != listing.entry:
        with station:
            lead.failure = Failure("Superseded", f"a newer replica has taken the name {listing.replica!r}")
    elif roster:
        monitor.keep_up(roster)


def _close(
    station: Station, rank: ReplicaRank, landing: Landing, listing: Listing | None, monitor: Monitor | None
) -> None:
    if monitor:
        monitor.close()
    with station:
        rank.failure = Failure("ChannelClosed", "its Receiver has been closed")
    station.close(partial(listing.withdraw, station.directory) if listing else None)
    landing.close()

"""The receiving side of a channel."""

import math
import secrets
from collections.abc import Iterable, Sequence
from fnmatch import fnmatchcase
from functools import partial
from typing import Self

import torch.distributed as dist

from weightsync import metrics
from weightsync.archive.settings import Archive, ArchiveLike
from weightsync.channel import arguments
from weightsync.channel.rendezvous import Listing
from weightsync.channel.station import Station, close_when_dropped
from weightsync.channel.store import StoreLike, has_ray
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
from weightsync.rollout.loading.finder import Finder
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

    A replica that joins late or misses a sync loads the newest version from its peers. Given the trainers' `archive`,
    it also tries its disk and object storage, and follows that while no trainer is in reach. With `follow=False`,
    trainers neither count nor feed it, and it loads only what `swap` asks for.
    """

    lends_weights = True
    """Whether peers may read the weights themselves. Turn it off if they are changed in ways that torch cannot see."""
    _keeps_base = True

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
        archive: ArchiveLike | None = None,
        follow: bool = True,
    ) -> None:
        self._follows, archive = arguments.follows(follow), None if archive is None else Archive.of(archive)
        rank, world_size = arguments.place(rank, world_size, MAX_REPLICA_RANKS)
        self._weights, self._watch = weights, Watch(weights)
        self._frozen = as_globs(frozen)
        shards = self._shards()
        if world_size == 1 and not shards:
            raise PlanError("there is nothing to receive: `weights` is empty, or `frozen` matches every name")
        self.replica = _name(replica, world_size, shards)
        """The name under which trainers report this replica."""
        if archive and store is None and world_size == 1 and not has_ray():
            store = dist.HashStore()
        self._station = station = Station(channel, store, transport, timeout, self.replica, main_gpu(shards))
        landing = None
        try:
            self._buffers = make_buffers(shards, mode)
            self.mode = self._buffers.mode
            """The mode in use, which is never "auto"."""
            self._watch.shards()  # They may just have moved.
            self._landing = landing = Landing(station, self._buffers, archive)
            inplace = self.mode == "inplace"
            terms = 'mode="inplace"' if inplace else "a mode with a spare buffer"
            terms += " and archive=" * bool(archive) + " and follow=False" * (not follow)
            manifest = self._buffers.manifest
            listing = station.meet(
                manifest, rank, world_size, terms, can_relay=not inplace, follows=follow, keeps_base=self._keeps_base
            )
            finder = Finder(station, listing, landing.lender.mail, archive) if rank == 0 else None
        except BaseException:
            station.close()
            if landing:
                landing.close()
            raise
        with station:
            self._rank = ReplicaRank(station.node, listing.entry.lead, rank, landing, inplace=inplace, follow=follow)
            self._guard = Guard(station, listing.entry.lead, rank, self._rank)
            station.node.machines = [self._guard, self._rank]
            monitor = None
            if finder:
                lead = ReplicaLead(
                    station.node, listing.group.mailboxes, channel, finder, inplace=inplace, follow=follow
                )
                landing.lender.wholes = lambda: (lead.held.version, lead.served.version)
                station.node.machines.append(lead)
                monitor = Monitor(station, listing, lead, finder)
                station.keep_up(partial(_keep_up, station, listing, lead, monitor), monitor.has_news)
        self._is_stale = False
        self._turn = Turn("swap")
        self._close = partial(_close, station, self._rank, landing, listing if rank == 0 else None, monitor, finder)
        close_when_dropped(self, self._close)

    @property
    def version(self) -> int:
        """The version being served. 0 is whatever the weights held at first."""
        return self._rank.served.version

    @property
    def step(self) -> int | None:
        """The trainer's `step` for that version."""
        return self._rank.served.step

    def swap(self, min_version: int | None = None, *, version: int | None = None, timeout: float | None = None) -> int:
        """Serves the newest whole version, and returns its number. All ranks of the replica call it at the same point.

        It waits for a transfer only if the weights are older than `min_version`: for `timeout` seconds, or by default
        for as long as the trainer is alive. Weights on a GPU change in the order of the current stream.

        With follow=False, `version` loads exactly that one, newer or older, and no argument keeps the weights.
        """
        wants = None if min_version is None else arguments.integer("min_version", min_version)
        if version is not None:
            wants = arguments.exact_version(version, min_version, self._follows)
        with self._turn:
            return self._meet(wants, arguments.patience_s(timeout), is_exact=version is not None)

    def wait(self, min_version: int, *, timeout: float | None = None) -> int:
        """Returns once `swap` has `min_version` or a newer one to serve, and changes no weights.

        Any one rank may call it, from any thread. With mode="inplace" it returns once the version is on offer.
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

    def _meet(self, min_version: int | None, timeout: float | None, *, is_exact: bool) -> int:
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
                if not (is_meeting := rank.enter(min_version, timeout, is_exact=is_exact)):
                    return served.version
                self._landing.await_kernels(self._buffers.users())
            with metrics.pause(channel, "wait"), station:
                verdict = station.until(rank.verdict, timeout)
            if verdict != served and not (error := self._follow_weights()):
                swap = partial(self._landing.swap, verdict.meeting, self._watch if self.lends_weights else None)
                try:
                    with metrics.pause(channel, "apply"):
                        swap()
                    served = verdict
                except KeyboardInterrupt:  # The weights and their number must not part.
                    swap()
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
        self._landing.holdings.lose_weights()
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
    if lead.failure or monitor.renew():
        return
    roster = listing.keep_up(station.directory, lambda each: each.knowing(lead.epoch, lead.highest))
    if roster and roster.entry(listing.replica) != listing.entry:
        with station:
            lead.failure = Failure("Superseded", f"a newer replica has taken the name {listing.replica!r}")
    elif roster:
        monitor.keep_up(roster)


def _close(
    station: Station,
    rank: ReplicaRank,
    landing: Landing,
    listing: Listing | None,
    monitor: Monitor | None,
    finder: Finder | None,
) -> None:
    if monitor:
        monitor.close()
    with station:
        rank.failure = Failure("ChannelClosed", "its Receiver has been closed")
    station.close(partial(listing.withdraw, station.directory) if listing else None)
    if finder:
        finder.close()
    landing.close()

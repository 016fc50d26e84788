"""What a Sender sees of archiving."""

import logging
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial

from pydantic import BaseModel

from weightsync.archive.assignment import Cut, assign
from weightsync.archive.configs import configs_of
from weightsync.archive.format import VERSIONS
from weightsync.archive.objects import Objects
from weightsync.archive.packing import pack
from weightsync.archive.retention import Inventory, Keeper
from weightsync.archive.settings import ArchiveLike, as_archive
from weightsync.channel import arguments
from weightsync.channel.rendezvous import Listing
from weightsync.channel.station import MAX_TICK_S, Station
from weightsync.channel.store import StoreDown
from weightsync.errors import ArchiveError, PlanError, Superseded, SyncTimeout
from weightsync.metrics import span
from weightsync.plan import Sources
from weightsync.trainers.archiving.lead import ArchiveLead, Chain
from weightsync.trainers.archiving.messages import ORDER, REPORT, Order, Repeater, listen
from weightsync.trainers.archiving.uploader import Uploader
from weightsync.trainers.placement import Placement

logger = logging.getLogger(__name__)

_MAX_PATIENCE_S = 30.0
# While rank 0 is alive. It may be working out the shares of a thousand ranks.
_TIMEOUTS_FOR_SHARES = 10


class Destination:
    """An archive that could be read. Raises `ArchiveError` if not, since versions must go on from its highest."""

    def __init__(self, archive: ArchiveLike, weights: object, rank: int, timeout_s: float) -> None:
        self.settings = settings = as_archive(archive)
        self.objects = Objects(settings.url, patience_s=min(arguments.silence_s(timeout_s) / 2, _MAX_PATIENCE_S))
        self.found = Inventory.of(self.objects) if rank == 0 else None
        self.extras = configs_of(weights) if rank == 0 else {}
        if rank:  # So that all ranks fail alike, and before they supersede a trainer.
            self.objects.list(VERSIONS)


class _Share(BaseModel):
    cuts: list[Cut] = []
    faults: tuple[str, ...] = ()


class Archiver:
    """Made on every rank, once its node runs."""

    def __init__(self, destination: Destination, station: Station, listing: Listing, rank: int) -> None:
        share = _await_share(station, listing, rank) if rank else _hand_out_shares(station, listing)
        if share.faults:
            raise PlanError(share.faults)
        self._node, self._lead_key = station.node, listing.entry.lead.key
        objects, settings, found = destination.objects, destination.settings, destination.found
        self._url = objects.url
        self._keeper = _claim(Keeper(objects, settings, listing.entry.epoch, found)) if found else None
        packings, channel = pack(rank, listing.own, share.cuts), station.directory.channel
        self._own = own = Uploader(objects, packings, channel, keeps_base=settings.full_every > 1)
        self._role: ArchiveLead | Repeater
        if self._keeper:
            chain = Chain(settings.full_every)
            self._role = ArchiveLead(station, listing, own, self._keeper, chain, destination.extras)
        else:
            self._role = Repeater(station, [listing.entry.lead], REPORT, lambda: own.report)
            own.on_report = self._role.hurry
            listen(station, ORDER, Order, self._receive)

    @property
    def highest(self) -> int:
        """On rank 0, the highest version that it has seen in the archive."""
        return self._keeper.highest if self._keeper else 0

    @contextmanager
    def yielding(self) -> Iterator[None]:
        """Around a sync: uploads leave it the CPUs and the network."""
        self._own.is_between_syncs.clear()
        try:
            yield
        finally:
            self._own.is_between_syncs.set()

    def keep(self, version: int, step: int | None, placement: Placement) -> float:
        """After a sync that succeeded, which a failure here must not undo. Gives the seconds that it took."""
        had_failed, began_at = bool(self._own.fault), time.monotonic()
        try:
            with span("sync.archive"):
                self._own.keep(version, step, placement)
        except Exception:
            if not had_failed:
                logger.warning("version %d is not archived: %s", version, self._own.fault)
        return time.monotonic() - began_at

    def finish(self) -> None:
        """Returns once the last version that was synced is committed."""
        self._await_commit()
        if self._keeper and not self._own.is_stopped:
            with suppress(ArchiveError):
                self._keeper.release()

    def stop(self) -> None:
        self._own.stop()
        self._role.stop()

    def _await_commit(self) -> None:
        own, node = self._own, self._node
        with own.changed:
            last, heard_at = own.order, node.now
            failing_since = node.now if last.fault else None
            while not own.is_stopped and self._is_unfinished():
                order, is_stored = own.order, own.order.committed >= own.synced
                if order.pulse != last.pulse:
                    heard_at = node.now
                if order.committed != last.committed:
                    failing_since = None
                if has_failed := order.failures != last.failures:
                    failing_since = node.now if failing_since is None else failing_since
                # Attempts that fail also make progress, each from its start.
                since = failing_since if has_failed and failing_since is not None else heard_at
                if order.is_superseded or own.fault or node.now - since >= node.timeout_s:
                    if is_stored:
                        return
                    raise self._explain(order)
                last = order
                own.changed.wait(min(MAX_TICK_S, node.timeout_s / 8))

    def _is_unfinished(self) -> bool:
        is_sweeping = isinstance(self._role, ArchiveLead) and self._role.is_busy
        return self._own.order.committed < self._own.synced or is_sweeping

    def _explain(self, order: Order) -> Exception:
        what = f"version {self._own.synced} is not in the archive {self._url}"
        if order.is_superseded:
            return Superseded(f"{what}: {order.fault}")
        silence = f"no trainer rank stored anything for {self._node.timeout_s:g} s; check the store, and that all run"
        return ArchiveError(f"{what}: {self._own.fault or order.fault or silence}")

    def _receive(self, order: Order) -> None:
        with self._own.changed:
            if order.key == self._lead_key and order.sequence > self._own.order.sequence:
                self._own.receive(order)


def _claim(keeper: Keeper) -> Keeper:
    """The first upload meets the same error, and reports it. Its files then claim the archive."""
    with suppress(ArchiveError, Superseded):
        keeper.claim()
    return keeper


def _key(listing: Listing, rank: int) -> str:
    return f"forming/{listing.entry.lead.key}/share/{rank}"


def _hand_out_shares(station: Station, listing: Listing) -> _Share:
    try:
        shares = [_Share.model_construct(cuts=cuts) for cuts in assign(Sources(listing.manifests))]
    except PlanError as error:
        shares = [_Share(faults=error.faults)] * listing.world_size
    for rank, share in enumerate(shares[1:], 1):
        station.ask_store(partial(station.directory.set, _key(listing, rank), share))
    return shares[0]


def _await_share(station: Station, listing: Listing, rank: int) -> _Share:
    node, directory, key = station.node, station.directory, _key(listing, rank)
    deadline, pause_s = node.now + _TIMEOUTS_FOR_SHARES * node.timeout_s, 0.002
    while True:
        with station:
            is_late = node.is_silent(listing.entry.lead.key) or node.now >= deadline
        with suppress(StoreDown):
            if share := station.ask_store(partial(directory.get, key, _Share)):
                station.store_worker.submit(partial(directory.delete, key))
                return share
        if is_late:
            raise SyncTimeout(f"trainer rank 0 did not tell rank {rank} its share of the archive; see its error")
        time.sleep(pause_s := min(2 * pause_s, 0.1))

"""What only the trainers' rank 0 does: it keeps the roster up, numbers the versions and proves the plans."""

from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress

from weightsync.channel.rendezvous import Listing
from weightsync.channel.station import Station
from weightsync.channel.status import publish
from weightsync.channel.store import StoreDown
from weightsync.protocol.delivery import Proof
from weightsync.protocol.messages import Failure
from weightsync.protocol.roster import Roster
from weightsync.protocol.trainer_lead import SUPERSEDED, TrainerLead
from weightsync.trainers.briefing import Briefer
from weightsync.trainers.monitor import Monitor
from weightsync.trainers.office import Case
from weightsync.trainers.routes import Routes


class Scout:
    """The protocol's `Scout`, and the owner of the lead that it serves."""

    def __init__(
        self, station: Station, listing: Listing, routes: Routes, monitor: Monitor, min_replicas: int, verify: bool
    ) -> None:
        self._station, self._listing, self._routes, self._monitor = station, listing, routes, monitor
        self._briefer = Briefer(station, listing.group.mailboxes, verify)
        routes.host(self._briefer)
        self.lead = TrainerLead(
            station.node,
            listing.group.mailboxes,
            self,
            epoch=listing.entry.epoch,
            min_replicas=min_replicas,
            verify=verify,
        )
        station.keep_up(self._keep_up, is_urgent=lambda: self.lead.needs_replicas)

    def reserve(self, above: int, done: Callable[[Roster | None], None]) -> None:
        station, epoch = self._station, self._listing.entry.epoch

        def reserve() -> None:
            station.as_input(done)(self._listing.keep_up(station.directory, lambda each: each.reserving(epoch, above)))

        station.store_worker.submit(reserve)

    def prove(self, replica: int, done: Callable[[Proof | Failure], None]) -> None:
        def proven(case: Future[Case]) -> None:
            if error := case.exception():
                done(Failure.of(error))
            else:
                self._briefer.cases[replica] = case.result()
                done(case.result().proof)

        self._station.when_done(self._routes.planner.submit(lambda: self._routes.prove(replica)), proven)

    def sign_off(self) -> None:
        """On the store's thread. A group that stops without finishing is seen to go silent."""
        if self.lead.failure is not SUPERSEDED:
            post = self._monitor.post.model_copy(update={"finished": bool(self.lead.failure)})
            publish(self._station.directory, self._listing, post, self._station.node.timeout_s)

    def _keep_up(self) -> None:
        station = self._station
        with station.lock:
            if self.lead.failure:
                return
            gone, highest = self.lead.long_gone(), self.lead.highest
        with suppress(StoreDown):
            for key in gone:  # Before they are struck, since one that is still alive then puts its group back.
                station.directory.delete_group(key)
        if roster := self._listing.keep_up(station.directory, lambda each: each.without(gone).knowing(0, highest)):
            station.as_input(self.lead.update)(roster)
            if not self.lead.failure:
                publish(station.directory, self._listing, self._monitor.post, station.node.timeout_s)

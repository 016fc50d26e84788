"""What a replica's rank 0 tells of its versions: the channel's status, and the gauges."""

from weightsync import metrics
from weightsync.channel.rendezvous import Listing
from weightsync.channel.station import Station
from weightsync.channel.status import Post, Stamped, publish, renew
from weightsync.protocol.node import MAX_BEAT_S
from weightsync.protocol.replica_lead import ReplicaLead
from weightsync.protocol.roster import Roster
from weightsync.rollout.loading.finder import Finder


class Monitor:
    """`renew` and `keep_up` run on the store's thread."""

    def __init__(self, station: Station, listing: Listing, lead: ReplicaLead, finder: Finder) -> None:
        self._station, self._listing, self._lead, self._finder = station, listing, lead, finder
        self._newest = 0
        self._posted: Stamped | None = None
        assert listing.replica
        self.close = metrics.VERSIONS.watch(station.directory.channel, listing.replica, self._versions)

    def has_news(self) -> bool:
        """Whether it has loaded a version that the roster lacks, and no trainer will tell it."""
        return bool(self._posted) and self._lead.highest > self._newest and not self._lead.hears_trainers()

    def renew(self) -> bool:
        """Whether the roster, which grows with the replicas, can be left unread.

        Trainers speak only to replicas that are on it. Whatever strikes one off, or empties the store, takes its post.
        """
        with self._station.lock:
            is_settled = self._lead.hears_trainers(within_s=3 * MAX_BEAT_S) and not self._lead.is_lacking
        posted, self._posted = self._posted, None
        if posted and is_settled:
            self._posted = renew(self._station.directory, self._listing, posted, self._post())
        return self._posted is not None

    def keep_up(self, roster: Roster) -> None:
        """The roster also knows of versions that never reached this replica."""
        self._newest = roster.version
        self._posted = publish(self._station.directory, self._listing, self._post(), self._station.node.timeout_s)

    def _post(self) -> Post:
        lead, finder = self._lead, self._finder
        with self._station.lock:
            tiers = {tier: score.model_copy() for tier, score in finder.scores.items()}
            served, loads = lead.served, list(finder.loads)
            return Post(holds=lead.held.version, serves=served.version, step=served.step, tiers=tiers, loads=loads)

    def _versions(self) -> tuple[int, int]:
        return self._lead.served.version, max(self._newest, self._lead.highest, self._lead.missed)

"""What a replica's rank 0 tells of its versions: the channel's status, and the gauges."""

from weightsync import metrics
from weightsync.channel.rendezvous import Listing
from weightsync.channel.station import Station
from weightsync.channel.status import Post, publish
from weightsync.protocol.replica_lead import ReplicaLead
from weightsync.protocol.roster import Roster


class Monitor:
    def __init__(self, station: Station, listing: Listing, lead: ReplicaLead) -> None:
        self._station, self._listing, self._lead = station, listing, lead
        self._newest = 0
        assert listing.replica
        self.close = metrics.VERSIONS.watch(station.directory.channel, listing.replica, self._versions)

    def keep_up(self, roster: Roster) -> None:
        """On the store's thread. The roster also knows of versions that never reached this replica."""
        self._newest = roster.version
        with self._station.lock:
            post = Post(holds=self._lead.held, serves=self._lead.served.version, step=self._lead.served.step)
        publish(self._station.directory, self._listing, post, self._station.node.timeout_s)

    def _versions(self) -> tuple[int, int]:
        return self._lead.served.version, max(self._newest, self._lead.highest)

"""How a request fails, besides `TransportError` for a peer that is gone and `SyncTimeout` for one that is late."""

from weightsync.errors import WeightSyncError


class Refused(WeightSyncError):
    """The prefiller will not, or could not, compute this request."""


class WrongVersion(Refused):
    """The prefiller serves other weights than the request names."""


class Busy(Refused):
    """A cache has too few free pages, or `max_requests` are unfinished. Ask again later, or ask another prefiller."""


class Cancelled(WeightSyncError):
    """The decoder gave the request up."""

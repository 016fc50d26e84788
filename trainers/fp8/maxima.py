"""Maxima of FP8 blocks, on their way between trainer ranks.

A message is little-endian:

    header   "MAXES", trainer rank u16, the recipe's digest 8 bytes, version u64, the index of its first maximum u64
    maxima   the bits of each, u32
"""

import logging
import struct
from collections.abc import Callable, Mapping
from concurrent.futures import Future

import numpy as np

from weightsync.channel.station import Station
from weightsync.engine import MAX_MESSAGE_BYTES, Link
from weightsync.fp8.quantiser import Maxima
from weightsync.protocol.messages import Peer

logger = logging.getLogger(__name__)

Topic = tuple[bytes, int]
"""A recipe's digest, and a version."""

_PREFIX = b"MAXES"
_HEADER = struct.Struct("<5sH8sQQ")
_PER_MESSAGE = (MAX_MESSAGE_BYTES - _HEADER.size) // 4


class MaximaExchange:
    """Its methods are called inside `with station:`."""

    def __init__(self, station: Station, rank: int, peers: Mapping[int, Peer]) -> None:
        self._station, self._rank, self._peers = station, rank, peers
        self._links: dict[int, Link] = {}
        self._last_sent: dict[int, Future[None]] = {}
        self._heard: dict[tuple[Topic, int], dict[int, Maxima]] = {}
        self._listeners: dict[Topic, Callable[[], None]] = {}
        station.listen(_PREFIX, station.as_input(self._receive))

    def clear(self) -> None:
        """After a round. No rank speaks of the next before all have entered it.

        A link that has not delivered by now is closed, since one that has stalled may never say so.
        """
        for rank in [rank for rank, sent in self._last_sent.items() if not sent.done()]:
            self._links.pop(rank).close()
        self._heard, self._listeners, self._last_sent = {}, {}, {}

    def tell(self, topic: Topic, maxima: Mapping[int, Maxima], on_news: Callable[[], None]) -> None:
        """Sends each rank its maxima, and calls `on_news` whenever some arrive."""
        self._listeners[topic] = on_news
        for rank, values in maxima.items():
            if rank in self._links and self._links[rank].broken.done():
                self._links.pop(rank).close()
            if rank not in self._links:
                self._links[rank] = self._station.engine.connect(self._peers[rank])
            for first in range(0, len(values), _PER_MESSAGE):
                body = values[first : first + _PER_MESSAGE].astype("<u4").tobytes()
                self._last_sent[rank] = self._links[rank].send(_HEADER.pack(_PREFIX, self._rank, *topic, first) + body)

    def heard(self, topic: Topic, rank: int, count: int) -> Maxima | None:
        """That rank's maxima, once all have come."""
        parts = self._heard.get((topic, rank), {})
        if sum(map(len, parts.values())) != count:
            return None
        return np.concatenate([parts[first] for first in sorted(parts)])

    def _receive(self, data: bytes) -> None:
        if len(data) < _HEADER.size or (len(data) - _HEADER.size) % 4:
            logger.warning("ignored: %d bytes are no message of FP8 maxima", len(data))
            return
        _, rank, recipe, version, first = _HEADER.unpack_from(data)
        topic = recipe, version
        self._heard.setdefault((topic, rank), {})[first] = np.frombuffer(data, "<u4", offset=_HEADER.size)
        if listener := self._listeners.get(topic):
            listener()

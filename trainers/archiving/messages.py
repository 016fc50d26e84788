"""What the trainer ranks tell each other of the archive. A message has all of a state, so losing one does no harm."""

import logging
import threading
from collections.abc import Callable, Sequence
from typing import TypeVar

from pydantic import BaseModel, ConfigDict, ValidationError

from weightsync.archive.format import File
from weightsync.channel.station import FAREWELL_S, Station
from weightsync.protocol.messages import Count, Peer

logger = logging.getLogger(__name__)

ORDER, REPORT = b"ARORD", b"ARREP"
MAX_FAULT_BYTES = 2048


class Order(BaseModel):
    """From rank 0 to every rank."""

    model_config = ConfigDict(frozen=True)

    key: int = 0
    """Of rank 0's mailbox."""
    sequence: Count = 0
    attempt: Count = 0
    version: Count = 0
    """To upload in this attempt, or 0 once that is over."""
    epoch: Count = 0
    base: Count = 0
    """0 for a full version."""
    committed: Count = 0
    pulse: Count = 0
    """Grows while any rank makes progress."""
    failures: Count = 0
    fault: str = ""
    """The last of those, until a version is committed."""
    is_superseded: bool = False


class Report(BaseModel):
    """From each rank to rank 0."""

    model_config = ConfigDict(frozen=True)

    key: int = 0
    sequence: Count = 0
    attempt: Count = 0
    pulse: Count = 0
    files: tuple[File, ...] | None = None
    """Once all are stored."""
    fault: str = ""
    is_gone: bool = False
    """The order came too late: the rank has only a newer version."""


Message = TypeVar("Message", Order, Report)


def listen(station: Station, prefix: bytes, kind: type[Message], receive: Callable[[Message], None]) -> None:
    def parse(data: bytes) -> None:
        try:
            message = kind.model_validate_json(data[len(prefix) :])
        except ValidationError:
            logger.warning("ignored: %d bytes are no message about the archive", len(data))
            return
        receive(message)

    station.listen(prefix, parse)


class Repeater:
    """Sends a state to some peers whenever there is news, and at every beat."""

    def __init__(self, station: Station, peers: Sequence[Peer], prefix: bytes, state: Callable[[], BaseModel]) -> None:
        self._station, self._peers, self._prefix, self._state = station, peers, prefix, state
        self._news, self._is_stopping = threading.Event(), False
        self._thread = threading.Thread(target=self._run, name="weightsync-archive-news", daemon=True)
        if peers:
            self._thread.start()

    def hurry(self) -> None:
        self._news.set()

    def stop(self) -> None:
        """After sending once more. The station lets that out when it closes."""
        self._is_stopping = True
        self._news.set()
        if self._peers:
            self._thread.join(FAREWELL_S)

    def _run(self) -> None:
        station, sequence, is_last = self._station, 0, False
        while not is_last:
            self._news.wait(min(1.0, station.node.timeout_s / 8))
            self._news.clear()
            sequence, is_last = sequence + 1, self._is_stopping
            state = self._state().model_copy(update={"key": station.engine.mailbox.key, "sequence": sequence})
            data = self._prefix + state.model_dump_json().encode()
            for peer in self._peers:
                station.send(peer, data)

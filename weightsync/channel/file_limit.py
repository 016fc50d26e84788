"""File descriptors for links. A rank that has none left cannot say so to its peers, and would only look silent."""

from collections.abc import Callable

from weightsync.engine import Engine
from weightsync.engine.engine import descriptors_per_link
from weightsync.engine.limits import require_descriptors
from weightsync.errors import TransportError
from weightsync.protocol.messages import Envelope, Failure, Peer
from weightsync.protocol.node import Node

LINKS_PER_CONTACT = 2
"""Two ranks that talk each have a link to the other's mailbox."""
LINKS_PER_ROUTE = 2
"""A rollout rank has at most two regions at a time."""


def require_links(engine: Engine, count: int) -> None:
    """Raises unless this process can open or accept `count` more."""
    require_descriptors(count * descriptors_per_link(engine))


class WaryNode(Node):
    """Does not blame a peer alone for its silence, if other code has since taken this process's descriptors."""

    def __init__(self, engine: Engine, timeout_s: float, send: Callable[[Peer, Envelope], None]) -> None:
        super().__init__(engine.mailbox, timeout_s, send)
        self._engine = engine

    def describe_silence(self, key: int) -> str:
        return super().describe_silence(key) + self._doubt()

    def explain(self, failure: Failure) -> Failure:
        if failure.kind != "SyncTimeout" or _DOUBT in failure.text:
            return failure
        return Failure(failure.kind, failure.text + self._doubt())

    def _doubt(self) -> str:
        try:
            require_links(self._engine, LINKS_PER_CONTACT)
        except TransportError as error:
            return f"{_DOUBT}{error}"
        return ""


_DOUBT = "; the cause may be that "

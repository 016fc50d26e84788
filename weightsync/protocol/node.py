"""A node: the machines of one process, their mail, and who has been heard from."""

import itertools
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Protocol

from weightsync.protocol.messages import Envelope, Message, Peer, Write
from weightsync.protocol.urgency import MAX_WAIT_S, can_wait

BEATS_PER_TIMEOUT = 8
# A peer names its own timeout, which must not make this process spin.
MIN_BEAT_S = 0.005
MAX_BEAT_S = 1.0
# After a connection breaks: time to read the peer's last words, or to hear from it over a new one.
GRACE_S = 0.25

Letter = tuple[Peer, Message]


class Machine(Protocol):
    def receive(self, sender: int, message: Message) -> None:
        """Takes note of a message. It may be for another machine, or from a stranger."""

    def advance(self) -> Iterable[Letter]:
        """Acts on all that it knows, and returns all that it now has to say."""


@dataclass(slots=True)
class Contact:
    heard_at: float
    timeout_s: float
    """The shorter of the two sides'."""
    lost_at: float | None = None
    beat_at: float = 0.0
    sequences: dict[str, int] = field(default_factory=dict)
    """By kind, of the newest message heard."""
    said: dict[object, Message] = field(default_factory=dict)
    """By topic, what it has been sent since the last beat."""


class Node:
    """Set `now`, give the node or a machine an input, then call `step`."""

    def __init__(self, me: Peer, timeout_s: float, send: Callable[[Peer, Envelope], None], now: float = 0.0) -> None:
        self.me = me
        self.timeout_s = timeout_s
        self.now = now
        self.machines: list[Machine] = []
        self.contacts: dict[int, Contact] = {}
        self._key, self._send = me.key, send
        self._sequence = itertools.count(1)

    @property
    def beat_s(self) -> float:
        """The longest that may pass between two steps."""
        return _beat_s(min([self.timeout_s, *(contact.timeout_s for contact in self.contacts.values())]))

    def receive(self, envelope: Envelope) -> None:
        if envelope.sender == self._key:  # Its own mail never leaves the node.
            return
        contact, message = self._contact(envelope.sender), envelope.message
        if not contact.sequences or self.is_silent(envelope.sender):
            contact.said.clear()  # It may not have been listening.
        contact.heard_at, contact.lost_at = self.now, None
        contact.timeout_s = min(self.timeout_s, envelope.timeout_s)
        # Writes do not outdate each other.
        if isinstance(message, Write) or envelope.sequence > contact.sequences.get(message.kind, 0):
            contact.sequences[message.kind] = envelope.sequence
            self._deliver(envelope.sender, message)

    def lose(self, key: int) -> None:
        """The connection to a peer broke, so there is no need to wait the whole timeout for it."""
        if (contact := self.contacts.get(key)) and contact.lost_at is None:
            contact.lost_at = self.now

    def timeout_s_with(self, key: int) -> float:
        """The shorter of this node's timeout and that peer's."""
        return contact.timeout_s if (contact := self.contacts.get(key)) else self.timeout_s

    def silence_s(self, key: int) -> float:
        return 0.0 if key == self._key else self.now - self._contact(key).heard_at

    def is_silent(self, key: int, timeout_s: float | None = None) -> bool:
        if key == self._key:
            return False
        contact = self.contacts.get(key) or self._contact(key)
        if contact.lost_at is not None and self.now - contact.lost_at >= GRACE_S:
            return True
        return self.now - contact.heard_at >= (timeout_s or self.timeout_s)

    def describe_silence(self, key: int) -> str:
        if self._contact(key).lost_at is not None:
            return "has died or closed its connection"
        return f"has been silent for {self.silence_s(key):.1f} s"

    def step(self) -> None:
        """Runs the machines until they have nothing new to tell each other, and sends what is new or due."""
        me, machines, count = self._key, self.machines, len(self.machines)
        own = self._contact(me).said
        remote: dict[int, list[Letter]] = {}
        turn, due = 0, count
        while turn < due:
            letters = remote[turn % count] = []
            for letter in machines[turn % count].advance():
                peer, message = letter
                if peer.key != me:
                    letters.append(letter)
                elif own.get(topic := _topic(message)) != message:
                    own[topic], due = message, turn + count  # Each of the others runs once more.
                    self._deliver(me, message)
            turn += 1
        self._post(itertools.chain(*remote.values()))

    def _post(self, letters: Iterable[Letter]) -> None:
        for peer, message in letters:
            contact, topic = self._contact(peer.key), _topic(message)
            if self.now >= contact.beat_at:
                contact.said.clear()
                contact.beat_at = self.now + _beat_s(contact.timeout_s)
            if (said := contact.said.get(topic)) == message:
                continue
            if said and can_wait(said, message):
                contact.beat_at = min(contact.beat_at, self.now + MAX_WAIT_S)
            else:
                contact.said[topic] = message
                self._send(peer, Envelope(self._key, next(self._sequence), self.timeout_s, message))

    def forget_strangers(self) -> None:
        """Drops the peers that no machine has spoken to, nor heard from, for a timeout."""
        horizon = self.now - self.timeout_s
        self._contact(self._key).said.clear()
        for key in [key for key, each in self.contacts.items() if max(each.heard_at, each.beat_at) < horizon]:
            del self.contacts[key]

    def _contact(self, key: int) -> Contact:
        if key not in self.contacts:
            self.contacts[key] = Contact(self.now, self.timeout_s)
        return self.contacts[key]

    def _deliver(self, sender: int, message: Message) -> None:
        for machine in self.machines:
            machine.receive(sender, message)


def _topic(message: Message) -> object:
    return (message.replica, message.attempt) if isinstance(message, Write) else message.kind


def _beat_s(timeout_s: float) -> float:
    return min(max(timeout_s / BEATS_PER_TIMEOUT, MIN_BEAT_S), MAX_BEAT_S)


def name_ranks(ranks: Iterable[int]) -> str:
    """Such as "rank 3" or "ranks 1, 2"."""
    shown = [str(rank) for rank in ranks]
    more = f" and {len(shown) - 8} more" if len(shown) > 8 else ""
    return f"rank{'s' * (len(shown) > 1)} {', '.join(shown[:8])}{more}"

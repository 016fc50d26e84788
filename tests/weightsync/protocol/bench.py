"""Single machines on a bench: a test says what they hear, and reads what they say and do."""

import itertools
from unittest.mock import Mock

from weightsync.engine import Descriptor
from weightsync.protocol.messages import Envelope
from weightsync.protocol.node import Node

TIMEOUT_S = 8.0


def peer(key):
    return Descriptor(host="host", scope="", _doors=(), key=key, nbytes=0)


def spare():
    return Mock(is_in_use=False, moved=0, fits=True, **{"open.return_value": peer(99)})


class Bench:
    def __init__(self, key):
        self.sent = []
        self.node = Node(peer(key), TIMEOUT_S, lambda to, envelope: self.sent.append((to.key, envelope)))
        self._sequence = itertools.count(1)

    def add(self, machine):
        self.node.machines.append(machine)
        return machine

    def hear(self, sender, message, timeout_s=TIMEOUT_S):
        self.node.receive(Envelope(sender, next(self._sequence), timeout_s, message))
        self.node.step()

    def wait(self, seconds):
        self.node.now += seconds
        self.node.forget_strangers()
        self.node.step()

    def last_said(self, kind):
        self.node.step()
        return [envelope.message for _, envelope in self.sent if isinstance(envelope.message, kind)][-1]

"""The network: it loses, delays, repeats and reorders messages, and paths can be cut one way or both."""

import dataclasses
import re

from weightsync.engine import Descriptor
from weightsync.protocol.messages import decode, encode

# Encoding every message would take a third of the time.
ENCODED_SHARE = 0.02


@dataclasses.dataclass(frozen=True)
class Weather:
    loss: float = 0.0
    repeats: float = 0.0
    stragglers: float = 0.0
    """The share of messages and pieces that take up to seconds."""
    congestion_s: float = 0.0
    """The most that a piece or an immediate takes beyond a message."""


class Network:
    def __init__(self, clock):
        self.weather = Weather()
        self.processes = {}
        self._clock = clock
        self._cuts = []
        self._stalled = []
        self._keys = 0

    def descriptor(self, host):
        self._keys += 1
        return Descriptor(host=host, scope="", _doors=(), key=self._keys, nbytes=0)

    def latency_s(self):
        clock = self._clock
        return clock.spread(0.01, 3) if clock.chance(self.weather.stragglers) else clock.spread(2e-4, 5e-3)

    def cut(self, sources, targets, *, data_only=False):
        """Returns what mends it."""
        cut = set(sources), set(targets), data_only
        self._cuts.append(cut)

        def mend():
            self._cuts.remove(cut)
            stalled, self._stalled = self._stalled, []
            for each in stalled:
                self.carry(*each)

        return mend

    def is_cut(self, source, target, *, data=False):
        return any(source in ours and target in theirs and (data or not only) for ours, theirs, only in self._cuts)

    def carry(self, source, target, action):
        """Data is never lost: it waits until its path is whole."""
        if self.is_cut(source, target, data=True):
            self._stalled.append((source, target, action))
        else:
            self._clock.after(self.latency_s() + self.weather.congestion_s * self._clock.random.random(), action)

    def send(self, source, peer, envelope):
        clock, target = self._clock, self.processes[peer.key]
        if clock.chance(ENCODED_SHARE):
            assert decode(encode(envelope)) == envelope
        is_lost = (self._cuts and self.is_cut(source, target)) or clock.chance(self.weather.loss)
        if clock.trace and source.is_news(peer, envelope.message):
            clock.log(source, f"-> {target}: {_brief(envelope.message)}{' (lost)' if is_lost else ''}")
        if is_lost:
            return
        if target.refuses_connections:
            clock.after(self.latency_s(), source.input, source.node.lose, peer.key)
        elif target.is_alive:
            for _ in range(1 + clock.chance(self.weather.repeats)):
                clock.after(self.latency_s(), target.input, target.node.receive, envelope)


def _brief(value):
    """A message, without its defaults."""
    if isinstance(value, Descriptor):
        return f"{value.host}#{value.key}"
    if isinstance(value, tuple):
        return f"({', '.join(map(_brief, value))})"
    if not dataclasses.is_dataclass(value):
        return re.sub(r"\s+", " ", f"{value:.3g}" if isinstance(value, float) else repr(value))
    fields = ((each, getattr(value, each.name)) for each in dataclasses.fields(value))
    shown = (f"{each.name}={_brief(held)}" for each, held in fields if held != each.default)
    return f"{type(value).__name__}({', '.join(shown)})"

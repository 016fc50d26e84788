"""A rollout rank's side of streams, as `Streams` and `Relay` are: it applies patches, awaits pieces, and passes on."""

from dataclasses import dataclass, field
from functools import partial

from tests.simulator.cells import GARBAGE
from tests.simulator.link import Link
from tests.simulator.referee import require
from weightsync.protocol.messages import Failure, immediate


@dataclass(eq=False)
class _Stream:
    base: int
    next: int = 1
    pieces: int = 0
    unfinished: int = 1


@dataclass(eq=False)
class _Arrival:
    offer: object
    region: object
    bases: dict
    refuse: object
    streams: dict = field(default_factory=dict)


class Streams:
    def __init__(self, owner):
        self.moved, self.fits = 0, True
        self._owner = owner
        self._arrival = self._hop = None

    @property
    def is_forwarding(self):
        return bool(self._hop and self._hop.unread and not self._hop.is_closed)

    def open(self, offer, region, bases, refuse):
        self.close()
        self._arrival, self.moved, self.fits = _Arrival(offer, region, bases, refuse), 0, True

    def close(self):
        if self.is_forwarding:
            self._hop.is_closed = True
        self._arrival = self._hop = None

    def receive(self, note):
        arrival = self._arrival
        if not arrival or not self._is_for(arrival.offer, note):
            return
        if self._owner.clock.trace:
            self._owner.log(f"takes {note}")
        stream = arrival.streams.get(note.writer)
        if note.number != (stream.next if stream else 0):
            self._owner.input(arrival.refuse, Failure("TransportError", f"a note from rank {note.writer} was lost"))
            return
        self.moved += 1
        if not stream:
            base, chain = note.body
            arrival.streams[note.writer] = _Stream(base)
            self._connect(arrival.region, chain)
        if self._hop:
            self._hop.send(note)
        if not stream:
            return
        stream.next += 1
        stream.unfinished += note.kind != "end"
        if note.kind == "patch":
            self._work(arrival, stream, self._apply, arrival, stream.base, note.body)
        elif note.kind == "dense":
            imm, stream.pieces = (note.writer, stream.pieces), stream.pieces + 1
            forward = partial(self._work, arrival, stream, self._forward, arrival.region.buffer, note.body, imm)
            self._owner.memory.expect(imm, 1, forward)
        else:
            self._finish(arrival, stream)

    def _is_for(self, offer, note):
        return (note.version, note.attempt) == (offer.version, offer.attempt)

    def _connect(self, own, chain):
        if not self._hop and own in chain[:-1]:
            target = chain[chain.index(own) + 1]
            self._hop = Link(self._owner, target, mapped=target.owner.replica.host == self._owner.replica.host)

    def _work(self, arrival, stream, action, *args):
        def work():
            if self._arrival is arrival:
                action(*args)
                self._finish(arrival, stream)

        self._owner.clock.after(self._owner.clock.spread(1e-4, 1e-2), self._owner.run, work)

    def _forward(self, buffer, cell, imm):
        if self._hop:
            self._hop.write([cell], buffer.cells.__getitem__, imm)

    def _apply(self, arrival, version, patch):
        base = arrival.bases.get(version)
        if not base or not self.fits:
            self.fits = False
            return
        # Digests are for damage. Nothing else may depend on them.
        found = base.cells[patch.cell]
        require(found == patch.old, "base", f"{self._owner} applied {patch} to {found}")
        result = GARBAGE if patch.cell in base.damaged else patch.new
        arrival.region.store(patch.cell, result, mapped=True)
        self._check_digest(patch, result)

    def _check_digest(self, patch, result):
        self.fits = result == patch.new

    def _finish(self, arrival, stream):
        stream.unfinished -= 1
        self.moved += 1
        if not stream.unfinished:
            self._owner.memory.count(immediate(arrival.offer.version))

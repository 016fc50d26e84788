"""Loads: the archive, the lead's `Finder`, and the peers that lend what they hold."""

from collections import Counter
from dataclasses import dataclass
from typing import NamedTuple

from tests.simulator.cells import cells_of
from tests.simulator.link import Link
from weightsync.protocol.loads import Load
from weightsync.protocol.messages import Offer, immediate

MAX_SOURCES = 2


class Label(NamedTuple):
    epoch: int
    version: int
    step: int


@dataclass(eq=False)
class Holding:
    label: Label
    buffer: object
    is_void: bool = False


class Archive:
    def __init__(self):
        self.contents = {}
        """By label."""
        self.corrupt = set()
        """Pairs of a label, and the rank whose disk has it wrong, or None for the store itself."""
        self.cached = set()
        """Pairs of a label and a rank."""
        self.outages = 0

    def has(self, label, rank, tier):
        if (label, rank) in self.cached and (label, rank) not in self.corrupt:
            return True
        return tier == "storage" and not self.outages and (label, None) not in self.corrupt


class Finder:
    """The protocol's `Finder`. What it finds is old news by the time that it says so."""

    def __init__(self, owner):
        self.ends = Counter()
        """By tier and result."""
        self._owner, self._world, self._replica = owner, owner.world, owner.replica
        self._fetching = None

    def find(self, need, shunned, done):
        def thread():
            yield self._owner.clock.spread(1e-4, 5e-2)
            load = self._choose(need, shunned)
            yield self._owner.clock.spread(1e-4, 0.3)
            self._owner.input(done, load or "no tier has it")

        self._owner.spawn(thread())

    def fetch(self, load, targets, failed):
        owner, offer, self._fetching = self._owner, load.offer, load
        label, writers = Label(offer.epoch, offer.version, offer.step), self._writers(load.origins)

        def fail(origins, reason):
            if self._fetching is load:
                owner.input(failed, origins, reason)

        for place, writer in enumerate(writers):

            def refuse(reason, writer=writer):
                origin = writer.replica.entry.lead.key
                self._world.network.carry(writer, owner, lambda: fail([origin], reason))

            routes = {
                self._world.regions[target.key]: cells
                for rank, target in enumerate(targets)
                if (cells := cells_of(self._replica, rank, place, len(writers)))
            }
            loan = Loan(writer, label, routes, refuse)
            self._world.network.carry(owner, writer, lambda loan=loan: loan.lender.run(loan.start))
        owner.clock.after(owner.node.timeout_s / 2, fail, load.origins, "no byte has moved")

    def end(self, load, result, reason, seconds):
        self._owner.log(f"load of {load.offer.version} from {load.offer.tier}: {result} {reason}")
        self.ends[load.offer.tier, result] += 1
        self._fetching = None

    def _choose(self, need, shunned):
        archive, holders = self._world.archive, self._survey()
        stored = archive.contents if self._replica.has_archive and not archive.outages else {}
        for label in sorted({*holders, *stored}, reverse=True):
            if not need.admits(label.version, label.epoch):
                continue
            if (label, self._owner) in archive.cached and (label.version, "disk") not in shunned:
                return self._load(label, "disk", ["disk"])
            if sources := [key for key in holders.get(label, ()) if (label.version, key) not in shunned]:
                return self._load(label, "peers", sources[:MAX_SOURCES])
            if label in stored and (label.version, "storage") not in shunned:
                return self._load(label, "storage", ["storage"])
        return None

    def _survey(self):
        network, holders = self._world.network, {}
        for entry in self._world.store.roster.replicas.values():
            peer = network.processes[entry.lead.key]
            if peer is self._owner or not peer.is_alive or network.is_cut(self._owner, peer):
                continue
            for label in peer.memory.labels:
                if label.version in (peer.lead.held.version, peer.lead.served.version):
                    holders.setdefault(label, []).append(entry.lead.key)
        return holders

    def _load(self, label, tier, origins):
        writers = len(self._writers(origins)) if tier == "peers" else 0
        counts = (
            sum(bool(cells_of(self._replica, rank, place, writers)) for place in range(writers))
            for rank in range(len(self._replica.ranks))
        )
        return Load(Offer(label.version, label.step, tuple(counts), epoch=label.epoch, tier=tier), tuple(origins))

    def _writers(self, origins):
        return [rank for key in origins for rank in self._world.network.processes[key].replica.ranks]


class Loan:
    """As `Lender`: the data carries half of a count, and the other half follows if the memory has stayed as it was."""

    def __init__(self, lender, label, routes, refuse):
        self.lender, self._label, self._routes, self._refuse = lender, label, routes, refuse
        self._holding, self._unsent = None, len(routes)

    def start(self):
        self._holding = self.lender.memory.holding(self._label)
        if not self._holding:
            self._refuse("it does not hold that version")
            return
        for region, cells in self._routes.items():
            link = Link(self.lender, region, mapped=region.owner.replica.is_mapped)
            link.write(cells, self._read, immediate(self._label.version), self._sent)

    def _read(self, cell):
        return self._holding.buffer.cells[cell]

    def _is_sound(self):
        return not self._holding.is_void

    def _sent(self, has_left):
        self._unsent -= has_left
        if not has_left:
            self._refuse("the peer has closed it or died")
        elif not self._unsent and not self._is_sound():
            self._refuse("it has moved on from that version")
        elif not self._unsent:
            for region in self._routes:
                self.lender.world.network.carry(self.lender, region.owner, lambda region=region: self._confirm(region))

    def _confirm(self, region):
        region.owner.run(region.signal, immediate(self._label.version))

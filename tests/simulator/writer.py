"""A trainer rank's writes: each route as one piece with the version's immediate, or as a stream."""

from functools import partial

from tests.simulator.cells import Note, cells_of
from tests.simulator.link import Link
from tests.simulator.referee import require
from tests.simulator.scans import Scan
from weightsync.protocol.messages import Failure, immediate


class Writer:
    """The protocol's `Writer`, as `RouteWriter` is."""

    def __init__(self, owner):
        self.owner = owner
        self._planned = set()
        self._writes = {}
        self._scans = {}

    @property
    def is_writing(self):
        return any(link.in_flight for write in self._writes.values() for link in write.links)

    def keep(self, replicas):
        for key in self._writes.keys() - set(replicas):
            self.abort(key)
        self._planned &= set(replicas)

    def write(self, order, onward, done):
        owner = self.owner
        owner.world.referee.publish(order.version, owner.source)
        self._writes[order.replica] = write = _Write(owner, order, done)
        owner.spawn(self._start(write, [order, *onward]))

    def moved(self, replica):
        return self._writes[replica].moved if replica in self._writes else 0

    def hindrance(self, replica):
        return None

    def abort(self, replica):
        if write := self._writes.pop(replica, None):
            write.is_aborted = True
            for link in write.links:
                link.is_closed = True

    def _start(self, write, orders):
        owner, world, key = self.owner, self.owner.world, orders[0].replica
        if key not in self._planned and not (yield from world.store.has_group(owner, key)):
            write.end(Failure("TransportError", "the store does not answer, and its manifests are there"))
            return
        self._planned.add(key)
        if write.is_aborted:
            return
        replica, write.is_planned = world.network.processes[key].replica, True
        for rank in range(len(replica.ranks)):
            if cells := cells_of(replica, rank, owner.rank, len(owner.group.ranks)):
                chain = [world.regions[each.targets[rank].key] for each in orders]
                write.send(cells, chain, self._scan(replica, rank, cells))
        if not write.links:
            write.end(None)

    def _scan(self, replica, rank, cells):
        if self.owner.group.delta:
            return self._scans.setdefault((replica.layout, rank), Scan(self.owner, cells))
        return None


class _Write:
    def __init__(self, owner, order, done):
        self.links = []
        self.is_planned = self.is_aborted = False
        self._owner, self._order, self._done = owner, order, done
        self._unsent = 0

    @property
    def moved(self):
        return sum(link.steps for link in self.links) if self.is_planned else None

    def send(self, cells, chain, scan):
        """One route."""
        self.links.append(link := Link(self._owner, chain[0], mapped=chain[0].owner.replica.is_mapped))
        if not scan and len(chain) == 1:
            self._unsent += 1
            self._tally(link, "dense", len(cells))
            link.write(cells, partial(self._read, None), immediate(self._order.version), self._sent)
            return
        stream = self._stream(link, cells, chain, scan)
        next(stream)
        if scan:
            scan.follow(self._order.version, lambda *found: stream.send(found))
        else:
            for cell in cells:
                stream.send((cell, None))

    def end(self, failure):
        self._owner.clock.after(1e-4, self._owner.input, lambda: self.is_aborted or self._done(failure))

    def _stream(self, link, cells, chain, scan):
        """It is sent each cell, with its patch."""
        order, rank, pieces = self._order, self._owner.rank, 0

        def note(number, kind, body):
            link.send(Note(kind, order.attempt, rank, number, order.version, body), self._sent)

        self._unsent += len(cells) + 2
        for number in range(1, len(cells) + 1):
            cell, patch = yield
            if number == 1:
                note(0, "start", (order.base, chain))
            if patch and scan.fits(order.base):
                self._tally(link, "patch", 1)
                note(number, "patch", patch)
                continue
            self._unsent += 1
            self._tally(link, "dense", 1)
            link.write([cell], partial(self._read, scan), (rank, pieces), self._sent)
            note(number, "dense", cell)
            pieces += 1
        note(len(cells) + 1, "end", None)
        yield

    def _tally(self, link, kind, cells):
        if not link.is_closed:
            owner, replica = self._owner, self._owner.world.network.processes[self._order.replica].replica
            owner.group.traffic[self._order.version][replica.name, kind] += cells

    def _read(self, scan, cell):
        owner = self._owner
        require(owner.source, "source", f"{owner} read its weights for version {self._order.version} outside sync()")
        return scan.baseline[cell] if scan else owner.source

    def _sent(self, has_left):
        self._unsent -= has_left
        if not has_left:
            self.end(Failure("TransportError", "the peer has closed it or died"))
        elif not self._unsent:
            self.end(None)

"""A trainer rank's writes: pieces that are delayed and reordered one by one, and then an immediate."""

from functools import partial

from tests.simulator.memory import CELLS
from tests.simulator.referee import require
from weightsync.protocol.messages import Failure, immediate


def cells_of(replica, rollout_rank, trainer_rank, trainers):
    """The plan: which of a rollout rank's cells a trainer rank writes."""
    return [cell for cell in range(CELLS) if (rollout_rank + cell * replica.is_striped) % trainers == trainer_rank]


class Writer:
    """The protocol's `Writer`, as `Routes` is."""

    def __init__(self, owner):
        self.owner = owner
        self._planned = set()
        self._writes = {}

    @property
    def is_writing(self):
        return any(write.is_in_flight for write in self._writes.values())

    def keep(self, replicas):
        for key in self._writes.keys() - set(replicas):
            self.abort(key)
        self._planned &= set(replicas)

    def write(self, order, onward, done):
        owner, replica, version, targets = self.owner, order.replica, order.version, order.targets
        owner.world.referee.publish(version, owner.source)
        self._writes[replica] = write = _Write(owner, version, done)
        owner.spawn(self._start(write, replica, targets))

    def moved(self, replica):
        return self._writes[replica].moved if replica in self._writes else 0

    def hindrance(self, replica):
        return None

    def abort(self, replica):
        if write := self._writes.pop(replica, None):
            write.is_aborted = True

    def _start(self, write, key, targets):
        world = self.owner.world
        if key in self._planned or (yield from world.store.has_group(self.owner, key)):
            self._planned.add(key)
            write.start(world.network.processes[key].replica, [world.regions[target.key] for target in targets])
        else:
            write.end(Failure("TransportError", "the store does not answer, and its manifests are there"))


class _Write:
    def __init__(self, owner, version, done):
        self.moved = None
        self.is_aborted = False
        self._owner, self._version, self._done = owner, version, done
        self._network = owner.world.network
        self._unread = 0
        self._unstored = {}

    @property
    def is_in_flight(self):
        return bool(self.moved) and any(self._unstored.values())

    def start(self, replica, regions):
        owner, self.moved = self._owner, 0
        for rank, region in enumerate(regions):
            cells = cells_of(replica, rank, owner.rank, len(owner.group.ranks))
            self._unread += len(cells)
            self._unstored[region] = len(cells)
            for cell in cells:
                read = partial(owner.run, self._read, region, cell, replica.is_mapped)
                if owner.clock.chance(0.5):
                    self._network.carry(owner, region.owner, read)
                else:  # A socket's buffer takes it, whatever has become of the path.
                    owner.clock.after(self._network.latency_s(), read)
        if not self._unread:
            self.end(None)

    def end(self, failure):
        self._owner.clock.after(1e-4, self._owner.input, lambda: self.is_aborted or self._done(failure))

    def _read(self, region, cell, mapped):
        owner = self._owner
        if self.is_aborted:
            return
        if not region.is_open or region.owner.refuses_connections:
            self.end(Failure("TransportError", "the peer has closed it or died"))
            return
        require(owner.source, "source", f"{owner} read its weights for version {self._version} outside sync()")
        self.moved += 1
        self._unread -= 1
        storer = owner if mapped else region.owner
        self._network.carry(owner, region.owner, partial(storer.run, self._store, region, cell, owner.source, mapped))
        if not self._unread:
            self.end(None)

    def _store(self, region, cell, content, mapped):
        region.store(cell, content, mapped=mapped)
        self._unstored[region] -= 1
        if not self._unstored[region]:
            signal = partial(region.owner.run, region.signal, immediate(self._version))
            self._network.carry(self._owner, region.owner, signal)

"""Everything in one simulated run."""

from tests.simulator.clock import Clock
from tests.simulator.loads import Archive
from tests.simulator.network import Network
from tests.simulator.referee import Referee
from tests.simulator.replicas import Replica
from tests.simulator.store import Store
from tests.simulator.trainers import Trainers


class World:
    def __init__(self, seed=0, trace=None):
        self.clock = Clock(seed, trace)
        self.network = Network(self.clock)
        self.store = Store(self)
        self.archive = Archive()
        self.referee = Referee(self)
        self.regions = {}
        self.groups = []
        self.replicas = []
        """Like `groups`: every life, the dead included."""
        self.run = self.clock.run

    def add_trainers(self, **options):
        self.groups.append(group := Trainers(self, f"T{len(self.groups)}", **options))
        self.clock.log(group, f"starts with {options}" if group.entry else "cannot start")
        return group

    def add_replica(self, name, **options):
        self.replicas.append(replica := Replica(self, name, **options))
        self.clock.log(replica, f"starts with {options}" if replica.entry else "cannot start")
        return replica

"""A rollout rank's memory. Each cell holds the `Content` that it was last written with."""

from collections import Counter
from typing import NamedTuple

from weightsync.protocol.messages import immediate

CELLS = 3


class Content(NamedTuple):
    """The weights of one trainer group at one of its calls of `sync()`."""

    group: str
    round: int


INITIAL = Content("initial", 0)


class Region:
    def __init__(self, owner, cells):
        self.owner, self.cells, self.is_open = owner, cells, True
        self.descriptor = owner.world.network.descriptor(owner.name)
        owner.world.regions[self.descriptor.key] = self

    def store(self, cell, content, *, mapped):
        """A writer that has mapped the memory keeps its mapping when the region is closed."""
        if self.is_open or mapped:
            self.cells[cell] = content
            self.owner.log(f"cell {cell} of region #{self.descriptor.key} = {content}")
            self.owner.check_weights()

    def signal(self, imm):
        if self.is_open:
            self.owner.memory.count(imm)


class Memory:
    """The protocol's `Spare`, as `Landing` and `Buffers` are."""

    is_in_use, moved, fits = False, 0, True

    def __init__(self, owner, *, inplace):
        self._owner, self._inplace = owner, inplace
        self._live = Region(owner, [INITIAL] * CELLS)
        self._spare = self._live if inplace else Region(owner, [None] * CELLS)
        self._arrived = Counter()
        self._expected = {}
        self.held = set()
        """Each version whose count was full, with what the spare then held."""

    @property
    def weights(self):
        return self._live.cells

    def swap(self):
        self._live, self._spare = self._spare, self._live

    def open(self, offer, count, landed):
        self._expected[immediate(offer.version)] = offer.version, count, landed
        self.count(immediate(offer.version), arrivals=0)
        return self._spare.descriptor

    def count(self, imm, arrivals=1):
        self._arrived[imm] += arrivals
        if imm in self._expected and self._arrived[imm] >= self._expected[imm][1]:
            version, count, landed = self._expected.pop(imm)
            self._arrived[imm] -= count
            self.held.add((version, *self._spare.cells))
            self._later(5e-3, landed)

    def fence(self, replaced):
        self._owner.log(f"fences region #{self._spare.descriptor.key}")
        self._spare.is_open = False
        self._arrived.clear()
        self._expected.clear()
        if self._inplace:
            self._live = self._spare = Region(self._owner, self.weights)
        else:
            self._spare = Region(self._owner, [None] * CELLS)
        self._later(0.1, replaced)

    def _later(self, longest_s, done):
        clock = self._owner.clock
        clock.after(clock.spread(1e-4, longest_s), self._owner.input, done, None)

"""A rollout rank's memory."""

from collections import Counter

from tests.simulator.cells import CELLS, GARBAGE, INITIAL
from tests.simulator.loads import Holding, Label
from tests.simulator.streams import Streams
from weightsync.protocol.messages import Failure, immediate


class Buffer:
    def __init__(self, content=None):
        self.cells = [content] * CELLS
        self.damaged = set()
        """Cells that the caller has changed. That is its right, so only a patch can tell."""
        self.epoch = self.version = 0
        """The one that has last landed in it, unless it has been opened since."""

    def put(self, cell, content):
        self.cells[cell] = content
        self.damaged.discard(cell)


class Region:
    def __init__(self, owner, buffer):
        self.owner, self.buffer, self.is_open = owner, buffer, True
        self.descriptor = owner.world.network.descriptor(owner.name)
        owner.world.regions[self.descriptor.key] = self

    def __repr__(self):
        return f"{self.owner}#{self.descriptor.key}"

    def store(self, cell, content, *, mapped):
        """A writer that has mapped the memory keeps its mapping when the region is closed."""
        if self.is_open or mapped:
            self.buffer.put(cell, content)
            self.owner.log(f"cell {cell} of region #{self.descriptor.key} = {content}")
            self.owner.check_weights()

    def signal(self, imm):
        if self.is_open:
            self.owner.memory.count(imm)


class Memory:
    """The protocol's `Spare`, as `Landing` and `Buffers` are."""

    def __init__(self, owner, mode):
        self._owner, self._mode = owner, mode
        self._live = Region(owner, Buffer(INITIAL))
        self._spare = self._live if mode == "inplace" else Region(owner, Buffer())
        self._arrived = Counter()
        self._expected = {}
        self._opened, self._epoch, self._fillers = None, 0, 0
        self._spare_holding = self._live_holding = None
        self.streams = Streams(owner)
        self.held = set()
        """Each version whose count was full, with what the spare then held."""

    @property
    def weights(self):
        return self._live.buffer.cells

    @property
    def moved(self):
        return self.streams.moved

    @property
    def fits(self):
        return self.streams.fits

    @property
    def is_in_use(self):
        return bool(self._fillers)

    @property
    def labels(self):
        return [each.label for each in self._holdings()]

    def holding(self, label):
        return next((each for each in self._holdings() if each.label == label), None)

    def swap(self):
        _void(self._live_holding)
        if self._mode == "copy":
            self.weights[:] = self._spare.buffer.cells
            self._live_holding = self._spare_holding and Holding(self._spare_holding.label, self._live.buffer)
        else:
            self._live, self._spare = self._spare, self._live
            self._live_holding, self._spare_holding = self._spare_holding, None

    def damage(self):
        for buffer in self._buffers():
            if buffer.version:
                buffer.damaged.add(self._owner.clock.random.randrange(CELLS))

    def open(self, offer, count, landed):
        self._opened, self._epoch = offer, offer.epoch
        spare, bases = self._spare.buffer, self._bases()
        label, spare.version = Label(offer.epoch, offer.version, offer.step), 0
        self._lose_spare()
        self.streams.open(offer, self._spare, bases, landed)
        if offer.tier:
            self.streams.close()

        def full():
            if self.fits:
                self.held.add((offer.version, *spare.cells))
            self._later(5e-3, counted)

        def counted(failure):
            if self.fits and self._opened is offer:
                spare.epoch, spare.version = offer.epoch, offer.version
                self._spare_holding = Holding(label, spare)
            landed(failure)

        if offer.is_archived:
            self._fillers += 1
            self._owner.spawn(self._fill(offer, label, self._spare, full, landed))
        else:
            self.expect(immediate(offer.version), 2 * count if offer.tier else count, full)
        return self._spare.descriptor

    def halt(self):
        self._opened = None

    def prefetch(self, offer, done):
        self._later(0.5, lambda _: done())

    def expect(self, imm, count, action):
        self._expected[imm] = count, action
        self.count(imm, arrivals=0)

    def count(self, imm, arrivals=1):
        self._arrived[imm] += arrivals
        if imm in self._expected and self._arrived[imm] >= self._expected[imm][0]:
            count, action = self._expected.pop(imm)
            self._arrived[imm] -= count
            action()

    def fence(self, replaced):
        self._owner.log(f"fences region #{self._spare.descriptor.key}")
        self.streams.close()
        self.halt()
        self._lose_spare()
        self._spare.is_open, self._spare.buffer.version = False, 0
        self._arrived.clear()
        self._expected.clear()
        if self._mode == "inplace":
            self._live = self._spare = Region(self._owner, self._live.buffer)
        else:
            self._spare = Region(self._owner, Buffer())
        self._later(0.1, replaced)

    def _fill(self, offer, label, region, full, landed):
        """It hears of a halt only between cells."""
        owner, archive, cell = self._owner, self._owner.world.archive, 0
        while cell < CELLS and self._opened is offer:
            yield owner.clock.spread(1e-4, 0.1)
            is_sound = archive.has(label, owner, offer.tier)
            region.store(cell, archive.contents[label] if is_sound else GARBAGE, mapped=True)
            if not is_sound:
                owner.input(landed, Failure("TransportError", "a piece does not match its digest"))
                break
            cell += 1
        if cell == CELLS and self._opened is offer:
            archive.cached.add((label, owner))
            full()
        self._fillers -= 1
        owner.input(bool)

    def _holdings(self):
        spare = None if self._mode == "inplace" else self._spare_holding
        return [each for each in (spare, self._live_holding) if each and not each.is_void]

    def _lose_spare(self):
        _void(self._spare_holding)
        if self._mode == "inplace":
            _void(self._live_holding)

    def _buffers(self):
        return [each.buffer for each in ([self._live, self._spare] if self._mode == "flip" else [self._spare])]

    def _bases(self):
        return {each.version: each for each in self._buffers() if each.version and each.epoch == self._epoch}

    def _later(self, longest_s, done):
        clock = self._owner.clock
        clock.after(clock.spread(1e-4, longest_s), self._owner.input, done, None)


def _void(holding):
    if holding:
        holding.is_void = True

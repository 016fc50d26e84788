"""A trainer rank's baseline for one route, as `Scan` is. Like replicas share it, and one pass over it in each round."""

from dataclasses import dataclass, field

from tests.simulator.cells import Patch


@dataclass(eq=False)
class _Pass:
    source: object
    base: int
    version: int
    found: list = field(default_factory=list)
    listeners: list = field(default_factory=list)


class Scan:
    def __init__(self, owner, cells):
        self.baseline = dict.fromkeys(cells)
        self._owner, self._cells = owner, cells
        self._pass = None
        self._holds = 0

    def fits(self, base):
        return bool(base) and base == self._pass.base

    def follow(self, version, listener):
        """Tells the listener of each cell in order, with its patch, or None if it must go dense."""
        if not self._pass or self._pass.source != self._owner.source:
            self._pass, self._holds = _Pass(self._owner.source, self._holds, version), 0
            self._queue(self._pass)
        self._pass.listeners.append(listener)
        for each in self._pass.found:
            listener(*each)

    def _queue(self, this):
        self._owner.clock.after(self._owner.clock.spread(1e-4, 1e-2), self._owner.run, self._step, this)

    def _step(self, this):
        owner, cell = self._owner, self._cells[len(this.found)]
        if owner.source != this.source:  # The sync has ended, and leaves the baseline mixed.
            return
        is_small = this.base and not owner.clock.chance(owner.group.dense_share)
        this.found.append((cell, Patch(cell, self.baseline[cell], this.source) if is_small else None))
        self.baseline[cell] = this.source
        for listener in this.listeners:
            listener(*this.found[-1])
        if len(this.found) < len(self._cells):
            self._queue(this)
        else:
            self._holds = this.version

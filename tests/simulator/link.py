"""A link to a region: its notes arrive in order, and its pieces are delayed and reordered one by one."""

from collections import deque
from functools import partial


class Link:
    """`sent` is called once for each note or piece, when it has left or cannot: with whether it has."""

    def __init__(self, owner, region, *, mapped):
        self.steps = 0
        self.is_closed = False
        self.unread = 0
        self.in_flight = 0
        self._owner, self._region, self._mapped = owner, region, mapped
        self._network = owner.world.network
        self._unsent, self._notes = deque(), deque()

    def send(self, note, sent=bool):
        def leave():
            note, sent = self._unsent.popleft()
            if self._can_send(sent):
                self._notes.append(note)
                self._carry(self._region.owner, arrive)
                sent(True)

        def arrive():
            self.in_flight -= 1
            self._region.owner.memory.streams.receive(self._notes.popleft())

        self._unsent.append((note, sent))
        self._when_there_is_room(leave)

    def write(self, cells, read, imm, sent=bool):
        """A piece. Each cell is read when its turn comes, and the immediate follows the last that is stored."""
        region, unread, unstored = self._region, set(cells), set(cells)

        def leave(cell):
            if self._can_send(sent):
                self._carry(self._owner if self._mapped else region.owner, store, cell, read(cell))
                unread.remove(cell)
                if not unread:
                    self.unread -= 1
                    sent(True)

        def store(cell, content):
            self.in_flight -= 1
            region.store(cell, content, mapped=self._mapped)
            unstored.remove(cell)
            if not unstored:
                self._carry(region.owner, region.signal, imm)

        self.unread += 1
        for cell in cells:
            self._when_there_is_room(leave, cell)

    def _when_there_is_room(self, action, *args):
        owner = self._owner
        if owner.clock.chance(0.5):
            self._network.carry(owner, self._region.owner, partial(owner.run, action, *args))
        else:  # A socket's buffer takes it, whatever has become of the path.
            owner.clock.after(self._network.latency_s(), partial(owner.run, action, *args))

    def _can_send(self, sent):
        if self.is_closed:
            return False
        if not self._region.is_open or self._region.owner.refuses_connections:
            sent(False)
            return False
        self.steps += 1
        self.in_flight += 1
        return True

    def _carry(self, process, action, *args):
        self._network.carry(self._owner, self._region.owner, partial(process.run, action, *args))

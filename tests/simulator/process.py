"""A process: what `Station` is to a real rank. Its threads are generators, which yield a pause or a poll."""

from functools import partial

from weightsync.protocol.node import Node

# As in `Station`, which takes seconds to import.
MAX_TICK_S = 0.25
UPKEEP_S = 1.0


class Interrupted(Exception):
    """Ctrl-C."""


class Process:
    def __init__(self, world, name, timeout_s):
        self.world, self.clock, self.name = world, world.clock, name
        self.node = Node(world.network.descriptor(name), timeout_s, partial(world.network.send, self))
        self.is_alive = True
        self.refuses_connections = False
        self._freezes = 0
        self._backlog = []
        self._polls = {}
        self._said = {}
        self._observed_at = self.clock.now
        world.network.processes[self.node.me.key] = self
        self.clock.after(0, self.input, self._tick)

    def __repr__(self):
        return self.name

    @property
    def is_waiting(self):
        return bool(self._polls)

    def log(self, what):
        self.clock.log(self, what)

    def is_news(self, peer, message):
        """Keeps heartbeats out of the trace."""
        before, self._said[peer.key, message.kind] = self._said.get((peer.key, message.kind)), message
        return before != message

    # ---- Faults ----

    def kill(self, *, with_host=False):
        """Peers notice at once, unless the host went too."""
        if self.is_alive:
            self.is_alive, self.refuses_connections = False, not with_host

    def freeze(self):
        """Returns what wakes it."""
        self._freezes += 1

        def wake():
            self._freezes -= 1
            backlog, self._backlog = self._backlog, []
            for action, args in backlog:
                self.clock.after(self.clock.spread(1e-5, 1e-3), self.run, action, *args)

        return wake

    def interrupt(self):
        for thread in list(self._polls)[:1]:
            self.log("is interrupted")
            self._resume(thread, thread.throw, Interrupted())

    # ---- Inputs ----

    def run(self, action, *args):
        """Does something that takes this process's CPU."""
        if self._freezes:
            self._backlog.append((action, args))
        elif self.is_alive:
            now, node = self.clock.now, self.node
            node.now += min(now - self._observed_at, max(2 * MAX_TICK_S, node.timeout_s / 4))
            self._observed_at = now
            action(*args)

    def input(self, action, *args):
        self.run(self._input, action, args)

    def _input(self, action, args):
        action(*args)
        self.node.step()
        for thread in list(self._polls):
            if self.clock.chance(0.1):  # Other inputs may get the lock before a waiting thread does.
                self.clock.after(self.clock.spread(1e-4, 5e-3), self.run, self._poll, thread)
            else:
                self._poll(thread)

    def _tick(self):
        self.node.forget_strangers()
        self.check_deadlines()
        self.clock.after(self.node.beat_s * self.clock.random.uniform(0.5, 1), self.input, self._tick)

    def check_deadlines(self): ...

    # ---- Threads ----

    def spawn(self, thread):
        self.clock.after(0, self.run, self._resume, thread, thread.send, None)

    def until(self, poll, timeout_s=None):
        if timeout_s is not None:
            self.clock.after(timeout_s + 1e-6, self.input, bool)
        self.node.step()
        result = poll()
        return (yield poll) if result is None else result

    def keep_up(self, upkeep, is_urgent=bool):
        def thread():
            while True:
                yield from upkeep()
                yield MAX_TICK_S if is_urgent() else UPKEEP_S

        self.spawn(thread())

    def _poll(self, thread):
        if thread in self._polls and (result := self._polls[thread]()) is not None:
            self._resume(thread, thread.send, result)

    def _resume(self, thread, resume, value):
        self._polls.pop(thread, None)
        try:
            request = resume(value)
        except StopIteration:
            return
        if callable(request):
            self._polls[thread] = request
        else:
            self.clock.after(request, self.run, self._resume, thread, thread.send, None)

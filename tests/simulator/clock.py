"""Simulated time, and the only source of chance."""

import heapq
import itertools
import random


class Clock:
    def __init__(self, seed, trace=None):
        self.now = 0.0
        self.random = random.Random(seed)
        self.trace = trace
        self._events = []
        self._order = itertools.count()

    def after(self, delay_s, action, *args):
        heapq.heappush(self._events, (self.now + delay_s, next(self._order), action, args))

    def run(self, seconds, until=bool):
        """Lets time pass, and says whether `until` came true first."""
        end, events = self.now + seconds, self._events
        while events and events[0][0] <= end:
            self.now, _, action, args = heapq.heappop(events)
            action(*args)
            if until():
                return True
        self.now = end
        return False

    def chance(self, probability):
        return self.random.random() < probability

    def spread(self, low, high):
        """A number from every order of magnitude alike, so that races of all widths come up."""
        return low * (high / low) ** self.random.random()

    def log(self, who, what):
        if self.trace:
            self.trace(f"{self.now:9.4f}  {who!s:<12} {what}")

"""The store: one roster, and the groups whose manifests it holds. Calls are generators, for a process's threads."""

from weightsync.protocol.roster import Entry, Roster


class Store:
    def __init__(self, world):
        self.roster = Roster()
        self.has_failed = False
        """Whether it has ever lost data, or left a call unanswered."""
        self._world, self._clock = world, world.clock
        self._groups = set()
        self._outages = 0

    def __repr__(self):
        return "store"

    def stop(self, *, loses_data=False):
        """Returns what starts it again."""
        self._outages += 1
        if loses_data:
            self.roster, self._groups, self.has_failed = Roster(), set(), True

        def start():
            self._outages -= 1

        return start

    def enter(self, replica, lead, *, follows=True):
        """Lists a new group, as its constructors do. None if they could not return."""
        if self._outages:
            return None
        entry = Entry(epoch=self.roster.mint(self._clock.now + 1), lead=lead, follows=follows)
        self.roster = self.roster.listing(replica, entry)
        self._groups.add(lead.key)
        return entry

    def withdraw(self, key):
        if not self._outages:
            self.roster = self.roster.without({key})
            self._groups.discard(key)

    def keep_up(self, process, replica, entry, change):
        """As `Listing.keep_up`."""
        if not (yield from self._reach(process)):
            return None
        listed = self.roster.listing(replica, entry)
        if listed is not self.roster:
            self._groups.add(entry.lead.key)
        self.roster = roster = change(listed)
        yield self._clock.spread(2e-4, 2e-2)
        return roster

    def has_group(self, process, key):
        return (yield from self._reach(process)) and key in self._groups

    def _reach(self, process):
        yield self._clock.spread(2e-4, 2e-2)
        if not self._outages and not self._world.network.is_cut(process, self):
            return True
        self.has_failed = True
        yield self._clock.random.choice([0, process.node.timeout_s])  # It refuses, or it hangs.
        return False

"""Troupes: groups of players that work without pause, and are replaced when one of their ranks dies."""

import random
import signal
import threading
import time
from concurrent.futures import Future, wait
from contextlib import suppress

from tests.faults.players import Group, agreed
from tests.faults.roles import Rollout, Served, Trainer
from tests.workers import WorkerLost
from weightsync import Superseded, WeightSyncError


class Troupe:
    """A thread stands in for the collectives that keep ranks in step: it calls them all, and waits for them all."""

    def __init__(self, stage, name, seed):
        self.name = name
        self.players = Group()
        self.ended = Future()
        """Has the error if a promise was broken."""
        self._stage, self._random = stage, random.Random(f"{seed} {name}")
        self._is_dismissed = False
        self._last_error = None
        threading.Thread(target=self._run, name=name, daemon=True).start()

    def dismiss(self):
        self._is_dismissed = True

    def describe(self):
        return f"{self.name}, of {len(self.players)} ranks, last raised: {self._last_error!r}"

    def _cast(self):
        """Gives the players their roles."""
        raise NotImplementedError

    def _act(self):
        raise NotImplementedError

    def _run(self):
        try:
            while not self._is_dismissed:
                self._live_once()
        except BaseException as error:
            self.ended.set_exception(error)
        else:
            self.ended.set_result(None)

    def _live_once(self):
        players = self.players = self._stage.group(self.name, self._random.randint(1, 3))
        try:
            self._gather(self._cast())
            while not self._is_dismissed:
                self._act()
        except WorkerLost as error:
            if not was_killed(error):
                raise
        except WeightSyncError:
            pass  # Only from a constructor, which a frozen sibling or a dead store can fail.
        finally:
            players.close()

    def _gather(self, futures):
        """The ranks' common answer. The survivors of a death must answer too, so that one which hangs is seen."""
        wait(futures)
        errors = [error for future in futures if (error := future.exception())]
        if errors:
            self._last_error = min(errors, key=_harmlessness)
            raise self._last_error
        return agreed(futures)


def was_killed(error):
    """As opposed to a hang, or to a crash that nobody asked for."""
    return isinstance(error, WorkerLost) and str(error).endswith(f"exit code {-signal.SIGKILL}")


def _harmlessness(error):
    return isinstance(error, WeightSyncError), was_killed(error), not isinstance(error, Superseded)


class Trainers(Troupe):
    def __init__(self, stage, name, seed):
        self.syncs = 0
        self.has_successor = False
        """Once set, this group is not replaced, and must end by learning that it was superseded, or by dying."""
        self.is_cast = False
        super().__init__(stage, name, seed)

    def _live_once(self):
        self.is_cast = False
        super()._live_once()
        if self.has_successor:
            self.dismiss()

    def _cast(self):
        return self._stage.start_casting(self.players, Trainer)

    def _act(self):
        self.is_cast = True
        try:
            self._gather(self.players.start("sync", next(self._stage.steps)))
            self.syncs += 1
        except Superseded:
            assert self.has_successor, f"{self.name} were superseded, but by nobody"
            self.dismiss()
        except WeightSyncError:
            time.sleep(0.01)


class Replica(Troupe):
    """Named after its mode. Each life has another layout."""

    def __init__(self, stage, mode, seed):
        self.served = Served(0, None)
        self.swaps = 0
        super().__init__(stage, mode, seed)

    def _cast(self):
        self.served = Served(0, None)
        return self._stage.start_casting(
            self.players, Rollout, replica=self.name, mode=self.name, dim=self._random.randrange(2)
        )

    def _act(self):
        before = self.served
        waits = self.name == "inplace" or self._random.random() < 0.3
        with suppress(WeightSyncError):
            self.served = self._gather(self.players.start("swap", before.version + 1 if waits else None, timeout=0.5))
        assert self.served == before or self.served.version > before.version, f"{before} came before {self.served}"
        self.swaps += self.served != before
        time.sleep(self._random.uniform(0, 0.02))  # Serving. The next swap checks the weights first.

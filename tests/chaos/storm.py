"""A storm: SIGKILL and SIGSTOP at random moments, on trainers, rollout ranks and the store.

Every rollout rank checks every element before and after each swap, and all ranks of a replica must name one version.
After each burst of faults, every replica must reach a fresh version. The seed fixes the faults, though not the moment
in the protocol at which each strikes.
"""

import itertools
import random
import time
from collections import Counter
from concurrent.futures import wait

from tests.chaos.troupes import Replica, Trainers
from tests.faults.players import PATIENCE_S, eventually
from tests.faults.stage import Stage

TIMEOUT_S = 1.0
MODES = ("flip", "copy", "inplace")


def storm(transport, num_faults, seed):
    """Raises if a promise is broken. Returns how often each thing happened."""
    with Stage(transport=transport, timeout=TIMEOUT_S, rows=512) as stage:
        stage.start_store()
        weather = _Storm(stage, seed)
        try:
            weather.await_recovery()
            while left := num_faults - weather.faults.total():
                weather.burst(left)
                weather.await_recovery()
        finally:
            weather.dismiss()
        return weather.summary()


class _Storm:
    def __init__(self, stage, seed):
        self.faults = Counter()
        self._stage, self._seed, self._random = stage, seed, random.Random(seed)
        self._names = (f"trainers {number}" for number in itertools.count(1))
        self._trainers = [Trainers(stage, next(self._names), seed)]
        self._replicas = [Replica(stage, mode, seed) for mode in MODES]

    def burst(self, at_most):
        """Some faults that overlap, and then their cures."""
        kinds = [self._kill, self._kill, self._freeze, self._freeze, self._take_over]
        cures = []
        for _ in range(min(self._random.randint(1, 3), at_most)):
            time.sleep(self._random.uniform(0, 0.1))
            cures.append(self._random.choice(kinds)())
        # Pauses on both sides of the timeout.
        time.sleep(self._random.uniform(0, 1.5 * TIMEOUT_S))
        self._random.shuffle(cures)
        for cure in cures:
            cure()

    def await_recovery(self):
        step = next(self._stage.steps)

        def has_recovered():
            self._raise_errors()
            return all((replica.served.step or 0) > step for replica in self._replicas)

        def old_trainers_have_ended():
            return all(trainers.ended.done() for trainers in self._trainers[:-1])

        try:
            eventually(old_trainers_have_ended, "superseded trainers to learn of it")
            eventually(has_recovered, f"every replica to serve a step after {step}")
        except AssertionError as error:
            error.add_note("\n".join(troupe.describe() for troupe in self._troupes if not troupe.ended.done()))
            raise

    def dismiss(self):
        for troupe in self._troupes:
            troupe.dismiss()
            for player in troupe.players:
                player.crash()
        wait([troupe.ended for troupe in self._troupes], PATIENCE_S)

    def summary(self):
        self._raise_errors()
        syncs, swaps = sum(each.syncs for each in self._trainers), sum(each.swaps for each in self._replicas)
        return {**dict(sorted(self.faults.items())), "syncs": syncs, "swaps": swaps}

    # ---- Faults. Each returns its cure. ----

    def _kill(self):
        self._victim("SIGKILL").crash()
        return self._revive_store

    def _freeze(self):
        (victim := self._victim("SIGSTOP")).freeze()
        return victim.thaw

    def _take_over(self):
        """A trainer rank freezes, and a new group starts without waiting for it."""
        old = self._trainers[-1]
        if not old.is_cast:  # Two groups that form at once could take the channel in either order.
            return self._freeze()
        old.has_successor = True
        (victim := self._pick(old.players, "takeover from", "trainer")).freeze()
        self._trainers.append(Trainers(self._stage, next(self._names), self._seed))
        return victim.thaw

    def _victim(self, fault):
        side = self._random.choice(["trainer", "trainer", "rollout", "rollout", "rollout", "store"])
        troupe = self._random.choice(self._replicas) if side == "rollout" else self._trainers[-1]
        players = [self._stage.store] if side == "store" else eventually(lambda: troupe.players, "players")
        return self._pick(players, fault, side)

    def _pick(self, players, fault, side):
        victim = players[int(self._random.random() * len(players))]
        self.faults[f"{fault} {side}"] += 1
        print(f"{self.faults.total():4} {fault} {victim.index}")
        return victim

    def _revive_store(self):
        if not self._stage.store.process.is_running():
            self._stage.start_store()

    @property
    def _troupes(self):
        return [*self._trainers, *self._replicas]

    def _raise_errors(self):
        for troupe in self._troupes:
            if troupe.ended.done():
                troupe.ended.result()

"""`make drift`: real AdamW steps travel as deltas and along chains, amid faults. Every swap must be bit-exact.

The optimizer runs in this process, on fp32 masters that two trainer ranks map and send over tcp. The reference is
torch's own cast of those masters. The seed fixes the training and the order of the faults, though not their timing.
"""

import argparse
import itertools
import random
import signal
import tempfile
import threading
import time
from collections import Counter
from concurrent.futures import wait
from contextlib import contextmanager, nullcontext, suppress
from functools import partial

import torch

from tests.chaos.drifters import Rollout, Trainer, fingerprint, map_masters, shards_of
from tests.chaos.learner import TEXT, Learner, small_llama
from tests.chaos.troupes import was_killed
from tests.faults.players import agreed, eventually
from tests.faults.stage import Stage
from weightsync import WeightSyncError

# By name: the mode and the ranks. The first three form one chain, and the next two another.
FLEET = {
    **dict.fromkeys(("flip 1", "flip 2", "flip 3"), ("flip", 2)),
    **dict.fromkeys(("copy 1", "copy 2"), ("copy", 1)),
    "inplace": ("inplace", 1),
}
SWAPPERS = [name for name in FLEET if name != "inplace"]
SKIPPED_SWAPS = 0.15
MIN_STEPS, MAX_STEPS_PER_FAULT = 100, 16
TIMEOUT_S = 2.0


def drift(num_steps, seed, timeout_s=TIMEOUT_S):
    """Raises if a promise is broken, or was not put to the test. Returns how often each thing happened."""
    with tempfile.NamedTemporaryFile() as file, Stage(transport="tcp", timeout=timeout_s) as stage:
        stage.start_store()
        run = _Run(stage, file.name, seed)
        faults = _Faults(run, random.Random(f"{seed} faults"), timeout_s)
        steps_per_fault = min(num_steps // (2 * len(faults.kinds)), MAX_STEPS_PER_FAULT)
        for step in range(1, num_steps + 1):
            with faults.next() if step % steps_per_fault == 0 else nullcontext():
                report = run.sync()
            run.swap(report)
        eventually(run.catch_up, "every replica to serve the last step")
    seen = run.seen
    missing = [kind for kind in (*faults.kinds, "swaps skipped", "sync", "sync_async") if not seen[kind]]
    assert not missing, f"these never happened: {missing}; these did: {seen}"
    for kind in "syncs that were all deltas", "syncs that were relayed", "exact swaps in place":
        assert seen[kind] > num_steps / 2, f"too few {kind}: {seen}"
    return dict(sorted(seen.items()))


class _Run:
    def __init__(self, stage, path, seed):
        self.seen = Counter()
        self.step = 0
        self.relays = []
        """The replicas that were last seen to pass notes on."""
        self._stage, self._path, self._random = stage, path, random.Random(seed)
        model = small_llama(seed)
        self._shapes = {name: tuple(each.shape) for name, each in model.named_parameters()}
        self._masters = map_masters(path, self._shapes)
        for name, parameter in model.named_parameters():
            parameter.data = self._masters[name].copy_(parameter.data)
        self._learner = Learner(model, list(TEXT.encode()), (1, 32), seed)
        self._dense_bytes = sum(2 * each.numel() for each in self._masters.values())
        self._references, self._served, self.replicas, self.trainers = {}, {}, {}, None
        for name in FLEET:
            self.start_replica(name)
        self.start_trainers()
        self._in_place = self.replicas["inplace"].start("swap_in_place")
        self._learner.step()

    def start_trainers(self):
        self.trainers = self._start(self.trainers, "trainer", 2, Trainer, path=self._path)

    def start_replica(self, name):
        mode, world_size = FLEET[name]
        self.replicas[name] = self._start(self.replicas.get(name), name, world_size, Rollout, replica=name, mode=mode)
        self._served[name] = 0

    def sync(self):
        """Sends this step, and takes the next as soon as the masters may change. Gives no report if the sync fails."""
        self.step += 1
        cast = {name: each.bfloat16() for name, each in self._masters.items()}
        self._references[self.step] = {
            size: [fingerprint(shards_of(cast, rank, size, -1)) for rank in range(size)] for size in (1, 2)
        }
        is_async = self._random.random() < 0.5
        begun, finished = self.trainers.start("begin", self.step, is_async), self.trainers.start("finish")
        _unless_killed(begun)
        self._learner.step()
        if not all(reports := _unless_killed(finished)):
            self.seen["syncs that failed"] += 1
            return None
        self.seen["sync_async" if is_async else "sync"] += 1
        # One replica that went dense would cost a whole copy.
        self.seen["syncs that were all deltas"] += 0 < sum(each.nbytes for each in reports) < self._dense_bytes / 2
        return reports[0]

    def swap(self, report, skipped=SKIPPED_SWAPS):
        swapping, delivered = {}, report.delivered if report else ()
        for name in SWAPPERS:
            if self._random.random() < skipped:
                self.seen["swaps skipped"] += 1
            else:
                swapping[name] = self.replicas[name].start("swap", report.version if name in delivered else None)
        if "inplace" in delivered or self._in_place[0].done():
            swapping["inplace"], self._in_place = self._in_place, self.replicas["inplace"].start("swap_in_place")
        answers = {name: [future.result() for future in futures] for name, futures in swapping.items()}
        for name, ranks in answers.items():
            self._check(name, ranks)
        if relays := [name for name, ranks in answers.items() if ranks[0].notes]:
            self.relays = relays
            self.seen["syncs that were relayed"] += 1

    def catch_up(self):
        self.swap(self.sync(), skipped=0)
        return set(self._served.values()) == {self.step}

    def _check(self, name, ranks):
        for rank, each in enumerate(ranks):
            if each.step and each.fingerprint:
                expected = self._references[each.step][len(ranks)][rank]
                assert each.fingerprint == expected, f"rank {rank} of {name} does not hold step {each.step}'s bits"
        if any(each.error for each in ranks):
            self.seen["swaps that raised"] += 1
            return
        step = ranks[0].step or 0
        assert all(each.step == ranks[0].step for each in ranks), f"the ranks of {name} disagree: {ranks}"
        assert step >= self._served[name], f"{name} went back from step {self._served[name]} to {step}"
        self.seen["exact swaps in place" if name == "inplace" else "exact swaps"] += step > self._served[name]
        self._served[name] = step

    def _start(self, old, name, world_size, role, **options):
        def attempt():
            group = self._stage.group(name, world_size)
            with suppress(WeightSyncError):  # On a busy host, ranks may start more than a timeout apart.
                agreed(self._stage.start_casting(group, role, shapes=self._shapes, **options))
                return group
            group.close()
            return None

        if old:
            old.close()
        return eventually(attempt, f"{name} to start")


def _unless_killed(futures):
    wait(futures)
    return [None if was_killed(future.exception()) else future.result() for future in futures]


class _Faults:
    """Each is a context around one sync, and counts only if it has really struck."""

    def __init__(self, run, generator, timeout_s):
        self._run, self._random, self._timeout_s = run, generator, timeout_s
        self.kinds = {
            "replicas killed": self._kill_replica,
            "replicas frozen": self._freeze_replica,
            "relays killed while passing on": partial(self._strike_relay, signal.SIGKILL),
            "relays frozen while passing on": partial(self._strike_relay, signal.SIGSTOP),
            "trainers killed while sending": partial(self._strike_trainer, signal.SIGKILL),
            "trainers frozen while sending": partial(self._strike_trainer, signal.SIGSTOP),
            "syncs failed by broken links": partial(self._strike_trainer, None),
            "damaged weights caught": self._damage,
        }
        self._deck = []

    @contextmanager
    def next(self):
        """All kinds come in turn. One that misses is tried again."""
        self._deck = self._deck or self._random.sample(list(self.kinds), len(self.kinds))
        fault = self.kinds[kind := self._deck.pop()]()
        next(fault)
        yield
        has_struck = next(fault)
        print(f"step {self._run.step:4}: {kind}{'' if has_struck else ' (missed)'}", flush=True)
        self._run.seen[kind] += has_struck
        if not has_struck:
            self._deck.insert(0, kind)

    # ---- Each yields once before the sync, and after it yields whether it has struck. ----

    def _kill_replica(self):
        name = self._random.choice(SWAPPERS)
        self._random.choice(self._run.replicas[name]).crash()
        yield
        self._run.start_replica(name)
        yield True

    def _freeze_replica(self):
        (victim := self._random.choice(self._run.replicas[self._random.choice(list(FLEET))])).freeze()
        with self._thawing(victim):
            yield
        yield True

    def _strike_relay(self, number):
        name = self._random.choice(self._run.relays or SWAPPERS)
        restart = partial(self._run.start_replica, name)
        yield from self._strike(self._random.choice(self._run.replicas[name]), number, restart)

    def _strike_trainer(self, number):
        yield from self._strike(self._random.choice(self._run.trainers), number, self._run.start_trainers)

    def _strike(self, victim, number, restart):
        victim.call("arm", self._random.randrange(1, 7), number)
        with self._thawing(victim) if number == signal.SIGSTOP else nullcontext():
            yield
        disarming = victim.start("disarm")
        eventually(lambda: victim.thaw() or disarming.done(), f"{victim.index} to answer")
        if was_killed(disarming.exception()):
            restart()
        yield was_killed(disarming.exception()) or disarming.result()

    def _damage(self):
        """To the base of the next patches, which in flip mode is the weights unless a swap has been skipped."""
        self._run.swap(None, skipped=0)
        victim = self._random.choice(self._run.replicas[f"flip {self._random.randint(1, 3)}"])
        before = victim.call("damage", self._random.randrange(1 << 30))
        yield
        yield victim.call("bad_digests") > before

    @contextmanager
    def _thawing(self, victim):
        """After a pause on either side of the timeout, or when the sync has ended."""
        has_ended, pause_s = threading.Event(), self._random.uniform(0, 1.5 * self._timeout_s)

        def thaw():
            for wait_s in itertools.chain([pause_s], itertools.repeat(0.05)):
                is_last = has_ended.wait(wait_s)
                victim.thaw()
                if is_last:
                    return

        (thread := threading.Thread(target=thaw, daemon=True)).start()
        try:
            yield
        finally:
            has_ended.set()
            thread.join()


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.chaos.drift", description=__doc__)
    parser.add_argument("--steps", type=int, default=1000, help=f"at least {MIN_STEPS} (default: 1000)")
    parser.add_argument("--seed", type=int, default=random.randrange(1 << 32), help="default: a random one")
    parser.add_argument("--timeout", type=float, default=TIMEOUT_S, help="seconds; raise it on a busy host")
    arguments = parser.parse_args()
    if arguments.steps < MIN_STEPS:
        parser.error(f"--steps must be at least {MIN_STEPS}, to leave room for every kind of fault")
    print(f"seed {arguments.seed}", flush=True)
    torch.set_num_threads(1)
    began_at = time.monotonic()
    for kind, count in drift(arguments.steps, arguments.seed, arguments.timeout).items():
        print(f"{count:6} {kind}")
    print(f"bit-exact at every swap of {arguments.steps} steps, in {time.monotonic() - began_at:.0f} s")


if __name__ == "__main__":
    main()

import os
import signal
import threading

import pytest
import ray

from weightsync.errors import SyncTimeout
from weightsync.job.errors import ActorLost, JobError
from weightsync.job.waiting import CONCURRENCY_GROUPS, Pulses, gather, ping


def test_gather_names_whoever_is_late_or_dead(ray_namespace):
    @ray.remote(num_cpus=0)
    class Actor:
        def hang(self):
            threading.Event().wait()

        def die(self):
            os._exit(1)

    stuck, doomed = Actor.remote(), Actor.remote()
    with pytest.raises(ActorLost, match=r"^trainer-1 died"):
        gather({"trainer-0": stuck.hang.remote(), "trainer-1": doomed.die.remote()}, timeout_s=120)
    with pytest.raises(SyncTimeout, match="no answer from trainer-0 in"):
        gather({"trainer-0": stuck.hang.remote()}, timeout_s=0.1)


def test_gather_tells_a_frozen_actor_from_one_that_is_starting_or_busy(ray_namespace):
    @ray.remote(num_cpus=0, concurrency_groups=CONCURRENCY_GROUPS)
    class Actor:
        def __init__(self):
            self.calls = []

        def note(self, call):
            self.calls.append(call)
            return self.calls

        def hang(self):
            threading.Event().wait()

        def freeze(self):
            os.kill(os.getpid(), signal.SIGSTOP)
            self.hang()

    actors, pulses = {"busy": Actor.remote(), "frozen": Actor.remote()}, Pulses(silence_s=0)
    for name, actor in actors.items():
        pulses.watch(name, actor)
    assert [pulses.frozen(actors) for _ in range(3)] == [None] * 3
    assert ray.get([actors["busy"].note.remote(call) for call in range(50)][-1]) == list(range(50))  # Still in order.
    ray.get(ping(actors["frozen"]))  # Until its first answer it counts as starting.
    pulses.silence_s = 3
    with pytest.raises(ActorLost, match=r"^frozen froze"):
        gather({"busy": actors["busy"].hang.remote(), "frozen": actors["frozen"].freeze.remote()}, 120, pulses)
    ray.kill(actors["frozen"])


def test_an_exception_in_a_constructor_is_not_a_death(ray_namespace):
    @ray.remote(num_cpus=0)
    class Actor:
        def __init__(self):
            raise ValueError("no such dtype")

    actor = Actor.remote()
    with pytest.raises(JobError, match=r"(?s)^rollout-0 failed: .*no such dtype"):
        gather({"rollout-0": actor.__ray_ready__.remote()}, timeout_s=120)

"""Starting an actor takes seconds, so one job meets every fault in turn."""

import os
import signal
from pathlib import Path

import psutil
import pytest
import ray

from tests.channels import eventually
from tests.transports import require
from weightsync.config import load
from weightsync.job.config import RunnableConfig
from weightsync.job.driver import Job
from weightsync.job.errors import JobError
from weightsync.job.policy import prepare
from weightsync.job.supervisor import Restart
from weightsync.rollout.actor import Rollout

TINY = Path(__file__).parents[3] / "configs" / "tiny.yaml"
BRIEF_SILENCE_S = 2.0


def inside(actor, function):
    return ray.get(actor.__ray_call__.remote(function))


def pid(actor):
    return inside(actor, lambda _: os.getpid())


def trainer_state(job):
    """Each rank's weights, moments and step counts."""

    def read(trainer):
        tensors = [each for weight, state in trainer._optimizer.state.items() for each in (weight, *state.values())]
        return sorted(getattr(each, "_local_tensor", each).detach().numpy().tobytes() for each in tensors)

    return [inside(trainer, read) for trainer in job.actors.trainers.values()]


def hurry(job):
    """Shortens the silence allowed to stopped processes alone: on a busy machine, others could be silent as long.

    Gives a function to call with the name of an actor that is about to stop, which gives its process.
    """
    pulses, victims = job.actors._pulses, {}
    frozen, pulses.silence_s = pulses.frozen, BRIEF_SILENCE_S

    def actors():
        return job.actors.trainers | job.actors.rollouts

    def is_stopped(name):
        actor, process = victims.get(name, (None, None))
        return actor is actors()[name] and process.status() == psutil.STATUS_STOPPED

    def doom(name):
        victims[name] = actors()[name], psutil.Process(pid(actors()[name]))
        return victims[name][1]

    pulses.frozen = lambda names: frozen(filter(is_stopped, names))
    return doom


def set_timeout(trainer, seconds):
    inside(trainer, lambda trainer: setattr(trainer._sender._station.node, "timeout_s", seconds))


def signal_after_step(trainer, victim, number):
    def hook_in(trainer):
        def send(*_):
            hook.remove()
            os.kill(victim, number)

        hook = trainer._optimizer.register_step_post_hook(send)

    inside(trainer, hook_in)


@pytest.mark.timeout(900)
@pytest.mark.slow
def test_the_job_outlives_its_actors(ray_namespace, tmp_path):
    armed = tmp_path / "armed"

    class Mortal(Rollout):
        def start(self, **settings):
            super().start(**settings)
            self.die_if_armed()

        def swap(self, min_version=None):
            if min_version is None:  # Between decode steps.
                self.die_if_armed()
            return super().swap(min_version)

        def die_if_armed(self):
            if armed.exists():
                armed.unlink()
                os.kill(os.getpid(), signal.SIGKILL)

    settings = load(TINY, RunnableConfig).model_dump()
    settings["rollout"]["replicas"] = 1
    settings |= {"transport": require("tcp"), "steps": 7, "checkpoint_every": 3, "max_restarts": 7}
    config, restarts, output = RunnableConfig(**settings), [], tmp_path / "output"
    job = Job(config, prepare(config), output, on_restart=restarts.append, rollout_class=Mortal)
    trainers, rollouts, training, steps = job.actors.trainers, job.actors.rollouts, job.train(), []
    lost_rollout, frozen_rollout = Restart("rollout-0", "died", None), Restart("rollout-0", "froze", None)
    doom = hurry(job)

    def take(count):
        """Gives the restarts that these steps needed."""
        before = len(restarts)
        steps.extend(next(training) for _ in range(count))
        return restarts[before:]

    # The only rollout dies as it starts, and its successor as it generates.
    armed.touch()
    assert take(1) == [lost_rollout]
    pid(rollouts["rollout-0"])  # It answers once it has filled the orders that it has.
    armed.touch()
    assert take(2) == [lost_rollout]

    # The next dies just as the trainers sync. That step counts, though it reaches nobody.
    victim = pid(rollouts["rollout-0"])
    signal_after_step(trainers["trainer-0"], victim, signal.SIGKILL)
    assert take(1) == [lost_rollout]
    assert steps[-1].transports == []

    # So does this one, in which its successor freezes.
    job.start()  # Starts whoever is missing.
    frozen = [doom("rollout-0")]
    signal_after_step(trainers["trainer-0"], frozen[0].pid, signal.SIGSTOP)
    set_timeout(trainers["trainer-0"], 4 * BRIEF_SILENCE_S)
    assert take(1) == [frozen_rollout]
    assert steps[-1].transports == []
    set_timeout(trainers["trainer-0"], config.timeout)

    # A trainer rank dies with the checkpoint of step 6 half written.
    job.start()
    survivor = pid(rollouts["rollout-0"])
    inside(trainers["trainer-1"], lambda _: setattr(os, "fsync", lambda _: os.kill(os.getpid(), signal.SIGKILL)))
    assert take(1) == [Restart("trainer-1", "died", resumed_step=3)]
    assert sorted(path.name for path in output.iterdir()) == ["checkpoint-3", "checkpoint-6"]
    assert steps[-1].staleness == 0
    assert pid(rollouts["rollout-0"]) == survivor

    steps += training
    assert [step.step for step in steps] == [1, 2, 3, 4, 5, 4, 5, 6, 7]
    versions = [step.version for step in steps]
    assert versions == sorted(set(versions))
    assert {step.staleness for step in steps} <= {0, 1}
    assert steps[-1].transports == ["tcp"]
    assert [path.name for path in output.iterdir()] == ["checkpoint-7"]

    # Both sides freeze before the final check. The rollout is awaited, and the trainer makes its sibling's sync raise.
    trained = trainer_state(job)
    frozen += [doom("rollout-0"), doom("trainer-0")]
    for process in frozen[1:]:
        process.suspend()
    set_timeout(trainers["trainer-1"], BRIEF_SILENCE_S / 4)
    assert job.check() == 21
    assert restarts[5:] == [frozen_rollout, Restart("trainer-0", "froze", resumed_step=7)]
    eventually(lambda: not any(process.is_running() for process in frozen))
    assert trainer_state(job) == trained
    assert [len(rank) for rank in trained] == [4 * 21] * 2

    # An actor's own error is no reason for a restart, not even one that torch derives from BaseException.
    (output / "checkpoint-8").touch()
    with pytest.raises(JobError, match=r"(?s)^trainer-\d failed: .*File exists"):
        job.actors.persist(lambda: job.actors.checkpoint(8))
    assert (output / "checkpoint-7").exists()

    os.kill(pid(rollouts["rollout-0"]), signal.SIGKILL)
    with pytest.raises(JobError, match="rollout-0 died, with no restart left of max_restarts: 7"):
        job.check()
    assert len(restarts) == 7

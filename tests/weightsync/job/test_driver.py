from pathlib import Path
from statistics import fmean

import pytest

from weightsync.config import load
from weightsync.job.config import RunnableConfig
from weightsync.job.driver import Job
from weightsync.job.errors import JobError
from weightsync.job.policy import prepare
from weightsync.rollout.actor import Rollout

TINY = Path(__file__).parents[3] / "configs" / "tiny.yaml"
CHANCE = 1 / 8


def tiny(max_staleness=1, **trainer):
    settings = load(TINY, RunnableConfig).model_dump()
    settings["trainer"] |= {"fsdp": 1, **trainer}
    settings["rollout"]["replicas"] = 1
    config = RunnableConfig(**settings | {"max_staleness": max_staleness})
    return config, prepare(config)


@pytest.mark.slow
def test_of_two_jobs_on_one_cluster_only_the_one_that_swaps_learns(ray_namespace, tmp_path):
    class NeverSwaps(Rollout):
        def swap(self, min_version=None):
            return self._receiver.version or super().swap(min_version)

    stuck = Job(*tiny(), tmp_path / "stuck", on_restart=pytest.fail, rollout_class=NeverSwaps)
    healthy = Job(*tiny(max_staleness=0, dp=2), tmp_path / "healthy", on_restart=pytest.fail)

    stuck_steps, healthy_steps = zip(*zip(stuck.train(), healthy.train(), strict=True), strict=True)

    assert fmean(step.reward for step in stuck_steps[-5:]) == pytest.approx(CHANCE, abs=0.06)
    assert [step.staleness for step in stuck_steps] == list(range(len(stuck_steps)))
    with pytest.raises(JobError, match="rollout-0 differs from the trainer in 21 of 21 tensors"):
        stuck.check()

    assert fmean(step.reward for step in healthy_steps[-5:]) > 0.7
    assert {step.staleness for step in healthy_steps} == {0}
    assert healthy.check() == 21

"""The RL job on vLLM. An engine takes long to start, so one job shows everything."""

import os
import signal
from pathlib import Path
from statistics import fmean

import pytest
import torch
from transformers import AutoModelForCausalLM

pytest.importorskip("ray", reason="the job needs Ray")

import ray

import weightsync as ws
from weightsync.config import load
from weightsync.job import cluster
from weightsync.job.config import RunnableConfig
from weightsync.job.driver import Job
from weightsync.job.errors import JobError
from weightsync.job.policy import prepare
from weightsync.job.supervisor import Restart
from weightsync.rollout.vllm.actor import VllmRollout
from weightsync.trainers import grpo

CONFIG = Path(__file__).parents[2] / "configs" / "tiny-vllm.yaml"


@pytest.fixture(scope="module", autouse=True)
def local_cluster():
    with cluster.connect():
        yield


def inside(actor, function):
    return ray.get(actor.__ray_call__.remote(function))


def assert_drawn_from(model, prompt, replies, where):
    """Within bfloat16's rounding, the tokens `where` have the model's own log-probabilities."""
    samples = [grpo.Sample(prompt, reply, [], 0.0) for reply in replies.tokens.tolist()]
    with torch.no_grad():
        expected = grpo.reply_logprobs(model, samples, torch.device("cpu")).view_as(replies.logprobs)
    torch.testing.assert_close(replies.logprobs[where], expected[where], atol=0.1, rtol=0)


@pytest.mark.timeout(1800)
def test_the_job_learns_outlives_its_engine_and_checks_it(tmp_path):
    config, restarts = load(CONFIG, RunnableConfig), []
    job = Job(config, prepare(config), tmp_path, on_restart=restarts.append)
    rollouts, training = job.actors.rollouts, job.train()
    steps = [next(training) for _ in range(12)]
    os.kill(inside(rollouts["rollout-0"], lambda _: os.getpid()), signal.SIGKILL)
    steps += training

    assert restarts == [Restart("rollout-0", "died", None)]
    assert [step.step for step in steps] == list(range(1, config.steps + 1))
    assert {step.staleness for step in steps} == {0, 1}
    assert any(step.pause_seconds for step in steps)
    assert fmean(step.reward for step in steps[-5:]) > 0.6
    assert job.check() > 0

    def spoil(rollout):
        rollout._llm.apply_model(lambda model: model.model.norm.weight.data.mul_(2).sum())

    inside(rollouts["rollout-0"], spoil)
    with pytest.raises(JobError, match=r"(?s)in 1 of \d+ tensors, such as model.norm.weight.*log-prob"):
        job.check()


@pytest.mark.timeout(900)
def test_each_token_has_the_version_and_the_log_probability_that_drew_it():
    config = prepare(load(CONFIG, RunnableConfig)).config
    config.initializer_range = 0.1  # So that two models disagree by far more than rounding.
    torch.manual_seed(0)
    old, new, trained = (AutoModelForCausalLM.from_config(config) for _ in range(3))
    trained.load_state_dict(old.state_dict())

    class Interrupted(VllmRollout):
        steps = 0

        def swap(self, min_version=None):
            self.steps += min_version is None
            if self.steps == 3:
                trained.load_state_dict(new.state_dict())
                sender.sync()
            return super().swap(min_version)

    with ws.Sender(trained) as sender:
        rollout = Interrupted(config, replica="only", dtype="bfloat16", device="cpu", threads=1, seed=0)
        rollout.start(channel="default", transport="auto", silence_s=60)
        prompts = [[1], [5, 2]]
        try:
            generated = rollout.generate(prompts, group_size=8, num_tokens=4, min_version=sender.sync().version)
        finally:
            rollout._follower.close()
            rollout._llm.llm_engine.engine_core.shutdown()

    assert len(generated.pauses_s) == 2
    for prompt, replies in zip(prompts, generated.groups, strict=True):
        assert replies.versions.tolist() == [[1, 1, 2, 2]] * 8
        assert len(replies.tokens.unique(dim=0)) > 1
        assert_drawn_from(old, prompt, replies, replies.versions == 1)
        assert_drawn_from(new, prompt, replies, replies.versions == 2)

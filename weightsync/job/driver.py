"""Asynchronous GRPO: the rollouts work on later batches while the trainers learn from this one.

The driver handles only tokens and scores. The weights go from the `Sender` in each trainer straight to the
`Receiver` in each rollout.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from random import Random
from statistics import fmean
from typing import Any
from uuid import uuid4

import ray

from weightsync.job import check, cluster
from weightsync.job.config import RunnableConfig
from weightsync.job.policy import Policy
from weightsync.job.staleness import order_ahead
from weightsync.job.tasks import Problem
from weightsync.rollout.actor import Generated, Rollout
from weightsync.trainers import grpo
from weightsync.trainers.actor import Trainer
from weightsync.trainers.sender import SyncReport


@dataclass(frozen=True, slots=True)
class Step:
    step: int
    reward: float
    """The mean over the batch."""
    version: int
    """What this step published."""
    staleness: int
    """How many versions the batch's oldest token lagged behind the weights that trained on it."""
    sync_seconds: float
    pause_seconds: float | None
    """The longest swap while the batch was generated, if there was one."""
    nbytes: int
    transports: list[str]


@dataclass(frozen=True, slots=True)
class _Order:
    """A batch that the rollouts have been asked for. Both fields go by replica."""

    problems: dict[str, list[Problem]]
    calls: dict[str, "ray.ObjectRef[Generated]"]


class Job:
    """Starts the actors on the connected Ray cluster, where they last as long as this object."""

    def __init__(self, config: RunnableConfig, policy: Policy, rollout_class: type[Rollout] = Rollout) -> None:
        self._config, self._policy = config, policy
        self._random = Random(config.seed)
        self._version = 0

        num_actors = config.trainer_ranks + config.rollout.replicas
        if config.device == "cuda":
            cluster.require_gpus(num_actors)
        # Whole CPUs are not reserved, so that a small machine can hold more actors than it has cores.
        resources = {"num_cpus": 0, "num_gpus": int(config.device == "cuda")}
        threads = max(1, int(ray.cluster_resources().get("CPU", 0)) // num_actors)
        channel = f"policy-{uuid4().hex[:8]}"  # Jobs may share a Ray namespace.

        def actor(cls: type, name: str) -> Any:
            return ray.remote(cls).options(name=f"{channel}/{name}", **resources)

        self._trainers = {
            f"trainer-{rank}": actor(Trainer, f"trainer-{rank}").remote(
                rank, dp=config.trainer.dp, fsdp=config.trainer.fsdp, device=config.device, threads=threads
            )
            for rank in range(config.trainer_ranks)
        }
        self._rollouts = {
            f"rollout-{index}": actor(rollout_class, f"rollout-{index}").remote(
                policy.config,
                replica=f"rollout-{index}",
                dtype=config.rollout.dtype,
                device=config.device,
                threads=threads,
                seed=config.seed + 1 + index,
            )
            for index in range(config.rollout.replicas)
        }
        (address,) = self._call({"trainer-0": self._trainers["trainer-0"]}, "listen").values()
        self._call(
            self._trainers,
            "start",
            address,
            policy.checkpoint or policy.config,
            channel=channel,
            transport=config.transport,
            replicas=config.rollout.replicas,
            learning_rate=config.trainer.learning_rate,
            seed=config.seed,
            timeout_s=config.timeout_s,
        )
        self._call(self._rollouts, "start", channel=channel, transport=config.transport)

    def train(self) -> Iterator[Step]:
        self._sync(step=0)
        orders = order_ahead(self._order, steps=self._config.steps, max_staleness=self._config.max_staleness)
        for step, order in enumerate(orders, start=1):
            generated: dict[str, Generated] = cluster.gather(order.calls, self._config.timeout_s)
            batch, rewards = _score(order.problems, generated)
            oldest = min(int(group.versions.min()) for result in generated.values() for group in result.groups)
            staleness = self._version - oldest

            self._call(self._trainers, "train", batch)
            reports = self._sync(step)
            yield Step(
                step=step,
                reward=fmean(rewards),
                version=self._version,
                staleness=staleness,
                sync_seconds=max(report.seconds for report in reports),
                pause_seconds=max((pause for result in generated.values() for pause in result.pauses_s), default=None),
                nbytes=sum(report.nbytes for report in reports),
                transports=sorted({name for report in reports for name in report.transports.values()}),
            )

    def save(self, folder: Path) -> None:
        self._call(self._trainers, "save", folder, self._policy.tokenizer)

    def check(self) -> int:
        """Raises unless every replica serves the trainer's weights, bit for bit. Returns the number of tensors."""
        self._call(self._rollouts, "swap", self._version)
        served = self._call(self._rollouts, "inspect", check.digests)
        trained = self._call(self._trainers, "inspect", partial(check.digests, like=served["rollout-0"]))["trainer-0"]
        faults = [
            f"{replica} differs from the trainer in {len(names)} of {len(trained)} tensors, such as {names[0]}"
            for replica, digests in served.items()
            if (names := check.differences(trained, digests))
        ]
        if faults:
            raise cluster.JobError("\n".join(faults))
        return len(trained)

    def _sync(self, step: int) -> list[SyncReport]:
        reports: list[SyncReport] = list(self._call(self._trainers, "sync", step).values())
        self._version = reports[0].version
        return reports

    def _order(self) -> _Order:
        task = self._policy.task
        drawn = [task.draw(self._random) for _ in range(self._config.prompts_per_step)]
        problems = {replica: drawn[index :: len(self._rollouts)] for index, replica in enumerate(self._rollouts)}
        calls = {
            replica: rollout.generate.remote(
                [problem.prompt for problem in problems[replica]],
                group_size=self._config.group_size,
                num_tokens=task.reply_tokens,
                min_version=self._version,
            )
            for replica, rollout in self._rollouts.items()
        }
        return _Order(problems, calls)

    def _call(self, actors: Mapping[str, Any], method: str, *args: object, **kwargs: object) -> dict[str, Any]:
        calls = {name: getattr(actor, method).remote(*args, **kwargs) for name, actor in actors.items()}
        return cluster.gather(calls, self._config.timeout_s)


def _score(
    problems: Mapping[str, list[Problem]], generated: Mapping[str, Generated]
) -> tuple[list[grpo.Sample], list[float]]:
    """The batch to train on, and each reply's reward."""
    batch, all_rewards = [], []
    for replica, result in generated.items():
        for problem, group in zip(problems[replica], result.groups, strict=True):
            replies = group.tokens.tolist()
            rewards = [problem.reward(reply) for reply in replies]
            for reply, logprobs, advantage in zip(
                replies, group.logprobs.tolist(), grpo.advantages(rewards), strict=True
            ):
                batch.append(grpo.Sample(problem.prompt, reply, logprobs, advantage))
            all_rewards += rewards
    return batch, all_rewards

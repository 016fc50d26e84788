"""Asynchronous GRPO: the rollouts work on later batches while the trainers learn from this one.

The driver handles only tokens and scores. The weights go from the `Sender` in each trainer straight to the
`Receiver` in each rollout.
"""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from random import Random
from statistics import fmean

import ray

from weightsync.job import check
from weightsync.job.config import RunnableConfig
from weightsync.job.orders import Orders
from weightsync.job.policy import Policy
from weightsync.job.supervisor import Restart, Supervisor
from weightsync.job.tasks import Problem
from weightsync.rollout.actor import Generated, Rollout
from weightsync.rollout.vllm.actor import VllmRollout
from weightsync.trainers import grpo
from weightsync.trainers.sender import SyncReport


@dataclass(frozen=True, slots=True)
class Step:
    step: int
    reward: float
    """The mean over the batch."""
    version: int
    """What this step published."""
    staleness: int
    """How many steps the batch's oldest token lagged behind the weights that trained on it."""
    sync_seconds: float
    pause_seconds: float | None
    """The longest swap while the batch was generated, if there was one."""
    nbytes: int
    transports: list[str]


class Job:
    """Runs on the connected Ray cluster. The model and the checkpoints go in `output`."""

    def __init__(
        self,
        config: RunnableConfig,
        policy: Policy,
        output: Path,
        *,
        on_restart: Callable[[Restart], None],
        rollout_class: type[Rollout | VllmRollout] | None = None,
    ) -> None:
        self._config, self._policy, self._output, self._on_restart = config, policy, output, on_restart
        self._random = Random(config.seed)
        self._step = self._version = 0
        self._saved_version: int | None = None
        self._is_vllm = config.rollout.engine == "vllm"
        rollout_class = rollout_class or (VllmRollout if self._is_vllm else Rollout)
        self._step_of_version: dict[int, int] = {}  # A restart spends versions without taking steps.
        self._orders = Orders(self._draw, self._place, max_staleness=config.max_staleness)
        self.actors = Supervisor(config, policy, output, rollout_class, on_start=self._sync, on_restart=self._write_off)

    def start(self) -> None:
        """Returns once every actor is up and the replicas hold the first weights. Any other call would do it too."""
        self.actors.persist(lambda: None)

    def train(self) -> Iterator[Step]:
        """Once the trainers have gone back to a checkpoint, the steps after it come again."""
        while self._step < self._config.steps:
            yield self.actors.persist(self._take_step)

    def save(self) -> None:
        self.actors.persist(self._save)

    def check(self) -> int:
        """Raises unless every replica serves the trainer's weights, bit for bit. Returns the number of tensors."""
        return self.actors.persist(self._check)

    def finish_archive(self) -> None:
        """Returns once the last version is stored. The trainers sync no more."""
        self.actors.persist(lambda: self.actors.call(self.actors.trainers, "close"))

    def _take_step(self) -> Step:
        actors, config = self.actors, self._config
        order = self._orders.first(steps_left=config.steps - self._step)
        generated: dict[str, Generated] = actors.gather(order.calls)
        self._orders.pop()
        batch, rewards = _score(order.problems, generated)
        oldest = min(int(group.versions.min()) for result in generated.values() for group in result.groups)
        staleness = self._step - self._step_of_version[oldest]

        actors.call(actors.trainers, "train", batch)
        self._step += 1
        reports = self._sync()
        # The last step too, so that trainers who die in `save` or `check` come back with the final weights.
        if self._step % config.checkpoint_every == 0 or self._step == config.steps:
            actors.checkpoint(self._step)
        return Step(
            step=self._step,
            reward=fmean(rewards),
            version=self._version,
            staleness=staleness,
            sync_seconds=max(report.seconds for report in reports),
            pause_seconds=max((pause for result in generated.values() for pause in result.pauses_s), default=None),
            nbytes=sum(report.nbytes for report in reports),
            transports=sorted({name for report in reports for name in report.transports.values()}),
        )

    def _sync(self) -> list[SyncReport]:
        reports: list[SyncReport] = list(self.actors.call(self.actors.trainers, "sync", self._step).values())
        self._version = reports[0].version
        self._step_of_version[self._version] = self._step
        self.actors.dismiss_undelivered(reports[0])
        return reports

    def _draw(self) -> dict[str, list[Problem]]:
        replicas = self.actors.replicas
        drawn = [self._policy.task.draw(self._random) for _ in range(self._config.prompts_per_step)]
        return {replica: drawn[index :: len(replicas)] for index, replica in enumerate(replicas)}

    def _place(self, replica: str, problems: list[Problem]) -> "ray.ObjectRef[Generated]":
        call: ray.ObjectRef[Generated] = self.actors.rollouts[replica].generate.remote(
            [problem.prompt for problem in problems],
            group_size=self._config.group_size,
            num_tokens=self._policy.task.reply_tokens,
            min_version=self._version,
        )
        return call

    def _write_off(self, restart: Restart) -> None:
        if restart.resumed_step is None:
            self._orders.forget(restart.actor)
        else:
            self._step = restart.resumed_step
            self._orders.clear()  # They come from weights that the new trainers will never have.
        self._on_restart(restart)

    def _save(self) -> None:
        if self._saved_version != self._version:
            self.actors.call(self.actors.trainers, "save", self._output, self._policy.tokenizer)
            self._saved_version = self._version

    def _check(self) -> int:
        if self._is_vllm:
            self._save()
        self.actors.call(self.actors.rollouts, "swap", self._version)
        return check.against_vllm(self.actors, self._output) if self._is_vllm else check.against_trainer(self.actors)


def _score(
    problems: Mapping[str, list[Problem]], generated: Mapping[str, Generated]
) -> tuple[list[grpo.Sample], list[float]]:
    """The batch to train on, and each reply's reward."""
    batch, all_rewards = [], []
    for replica, share in problems.items():
        for problem, group in zip(share, generated[replica].groups, strict=True):
            replies = group.tokens.tolist()
            rewards = [problem.reward(reply) for reply in replies]
            for reply, logprobs, advantage in zip(
                replies, group.logprobs.tolist(), grpo.advantages(rewards), strict=True
            ):
                batch.append(grpo.Sample(problem.prompt, reply, logprobs, advantage))
            all_rewards += rewards
    return batch, all_rewards

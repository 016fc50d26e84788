"""Starts the job's actors, and replaces those that die or freeze: a rollout alone, the trainers as a group."""

import shutil
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar
from uuid import uuid4

import ray

from weightsync.errors import SyncTimeout
from weightsync.job import cluster, waiting
from weightsync.job.config import RunnableConfig
from weightsync.job.errors import ActorLost, JobError
from weightsync.job.policy import Policy
from weightsync.rollout.actor import Rollout
from weightsync.rollout.vllm.actor import VllmRollout
from weightsync.trainers.actor import Trainer
from weightsync.trainers.sender import SyncReport

T = TypeVar("T")

# How long a suspect has to answer. Ray reports a dead process far sooner, so only a stuck one takes this long.
GRACE_S = 20.0


@dataclass(frozen=True, slots=True)
class Restart:
    actor: str
    reason: str
    resumed_step: int | None
    """For a trainer: the step that its group goes back to. 0 is the initial model."""


class Supervisor:
    """Calls `on_restart` as soon as an actor is lost, and `on_start` once all are up, to bring them the weights."""

    def __init__(
        self,
        config: RunnableConfig,
        policy: Policy,
        output: Path,
        rollout_class: type[Rollout | VllmRollout],
        *,
        on_start: Callable[[], object],
        on_restart: Callable[[Restart], None],
    ) -> None:
        self.trainers: dict[str, Any] = {}
        self.rollouts: dict[str, Any] = {}
        self.replicas = [f"rollout-{index}" for index in range(config.rollout.replicas)]
        self._config, self._policy, self._output, self._rollout_class = config, policy, output, rollout_class
        self._on_start, self._on_restart = on_start, on_restart
        self._channel = f"policy-{uuid4().hex[:8]}"  # Jobs may share a Ray namespace.
        self._starting: dict[str, ray.ObjectRef[None]] = {}
        self._pulses = waiting.Pulses(config.timeout)
        self._restarts = 0
        self._checkpoint_step = 0

        num_actors = config.trainer_ranks + config.rollout.replicas
        if config.device == "cuda":
            cluster.require_gpus(num_actors)
        self._threads = max(1, int(ray.cluster_resources().get("CPU", 0)) // num_actors)

    def persist(self, work: Callable[[], T]) -> T:
        """Runs `work` with every actor up, and again from its beginning whenever one is lost under it."""
        while True:
            try:
                while not self.trainers or len(self.rollouts) < len(self.replicas):
                    self._start_missing()
                    self._on_start()
                return work()
            except ActorLost as loss:
                self._dismiss(loss.actor, loss.reason)

    def call(self, actors: Mapping[str, Any], method: str, *args: object) -> dict[str, Any]:
        return self.gather({name: getattr(actor, method).remote(*args) for name, actor in actors.items()})

    def gather(self, calls: Mapping[str, "ray.ObjectRef[Any]"]) -> dict[str, Any]:
        try:
            return waiting.gather(calls, self._config.stage_timeout, self._pulses)
        except ActorLost:
            raise
        except JobError:
            # A lost rank makes the others raise, and their errors may come before the news of it.
            with suppress(SyncTimeout):
                asked = {name: waiting.ping(rank) for name, rank in self.trainers.items()}
                waiting.gather(asked, self._config.timeout + GRACE_S, self._pulses)
            raise

    def dismiss_undelivered(self, report: SyncReport) -> None:
        """A replica that missed a version may have no peer to load it from, so it is replaced even if it lives."""
        for name in sorted(self.rollouts.keys() - report.delivered):
            why = report.failed.get(name, "it is not on the channel").partition("\n")[0]
            reason = f"missed version {report.version} ({why})"
            try:
                with suppress(SyncTimeout):  # One that no restart would cure raises its own error here.
                    waiting.gather({name: self.rollouts[name].swap.remote(report.version)}, GRACE_S, self._pulses)
            except ActorLost as loss:
                reason = loss.reason
            self._dismiss(name, reason)

    def checkpoint(self, step: int) -> None:
        """The last checkpoint stands until every rank has finished this one."""
        self.call(self.trainers, "checkpoint", self._folder(step))
        previous, self._checkpoint_step = self._checkpoint_step, step
        if previous:
            shutil.rmtree(self._folder(previous), ignore_errors=True)

    def _folder(self, step: int) -> Path:
        return self._output / f"checkpoint-{step}"

    def _dismiss(self, name: str, reason: str) -> None:
        if self._restarts == self._config.max_restarts:
            raise JobError(f"{name} {reason}, with no restart left of max_restarts: {self._restarts}; see Ray's logs")
        self._restarts += 1
        is_trainer = name in self.trainers
        actors = self.trainers if is_trainer else self.rollouts
        for each in list(actors) if is_trainer else [name]:  # A process group cannot take in a new rank.
            ray.kill(actors.pop(each))
            self._starting.pop(each, None)
        self._on_restart(Restart(name, reason, self._checkpoint_step if is_trainer else None))

    def _start_missing(self) -> None:
        for index, name in enumerate(self.replicas):
            if name not in self.rollouts:
                self._start_rollout(name, seed=self._config.seed + 1 + index + self._restarts * len(self.replicas))
        if not self.trainers:
            self._start_trainers()
        self.gather(self._starting)
        self._starting.clear()

    def _start_rollout(self, name: str, seed: int) -> None:
        config = self._config
        self.rollouts[name] = rollout = self._spawn(
            self._rollout_class, name, self._policy.config, replica=name, dtype=config.rollout.dtype, seed=seed
        )
        self._starting[name] = rollout.start.remote(
            channel=self._channel, transport=config.transport, silence_s=config.timeout
        )

    def _start_trainers(self) -> None:
        config = self._config
        for rank in range(config.trainer_ranks):
            name = f"trainer-{rank}"
            self.trainers[name] = self._spawn(Trainer, name, rank, dp=config.trainer.dp, fsdp=config.trainer.fsdp)
        (address,) = self.call({"trainer-0": self.trainers["trainer-0"]}, "listen").values()
        for name, trainer in self.trainers.items():
            self._starting[name] = trainer.start.remote(
                address,
                self._policy.checkpoint or self._policy.config,
                resume=self._folder(self._checkpoint_step) if self._checkpoint_step else None,
                channel=self._channel,
                transport=config.transport,
                archive=config.archive,
                learning_rate=config.trainer.learning_rate,
                seed=config.seed,
                stage_timeout_s=config.stage_timeout,
                silence_s=config.timeout,
            )

    def _spawn(self, cls: type, name: str, *args: object, **kwargs: object) -> Any:
        device = self._config.device
        remote = ray.remote(concurrency_groups=waiting.CONCURRENCY_GROUPS)  # type: ignore[call-overload]
        actor = remote(cls).options(
            name=f"{self._channel}/{name}/{self._restarts}",  # Ray frees a dead actor's name only some time later.
            num_cpus=0,  # So that a small machine can hold more actors than it has cores.
            num_gpus=int(device == "cuda"),
        )
        handle = actor.remote(*args, device=device, threads=self._threads, **kwargs)
        self._pulses.watch(name, handle)
        return handle

"""Waits for actors by name, and tells those that are dead or frozen from those that are busy."""

import time
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import ray

from weightsync.errors import SyncTimeout, WeightSyncError
from weightsync.job.errors import ActorLost, JobError

CONCURRENCY_GROUPS = {"pulse": 1}
"""For the `ray.remote` of an actor that is to be watched."""
PERIOD_S = 0.5


def ping(actor: Any) -> "ray.ObjectRef[bool]":
    """A spare thread of the actor answers, whatever else it is doing."""
    call: ray.ObjectRef[bool] = actor.__ray_ready__.options(concurrency_group="pulse").remote()
    return call


@dataclass(slots=True)
class _Question:
    actor: Any
    call: "ray.ObjectRef[bool]"
    is_first: bool = False
    age_s: float = 0.0


class Pulses:
    """Ray notices a dead actor, but not a frozen one. This pings each again as soon as it has answered."""

    def __init__(self, silence_s: float) -> None:
        self.silence_s = silence_s
        self._questions: dict[str, _Question] = {}
        self._checked_at = time.monotonic()

    def watch(self, name: str, actor: Any) -> None:
        """Its first answer may take any time: Ray has to find it a node, and run its constructor."""
        self._questions[name] = _Question(actor, ping(actor), is_first=True)

    def frozen(self, names: Iterable[str]) -> str | None:
        """Call it every `PERIOD_S`. Gives one of these that has been silent for `silence_s`. A dead one is not."""
        now = time.monotonic()
        # Time in which the driver did not run, or did not look, is not the actors' silence.
        passed_s, self._checked_at = min(now - self._checked_at, 2 * PERIOD_S), now
        for name in names:
            question = self._questions[name]
            if ray.wait([question.call], timeout=0)[0]:
                self._questions[name] = _Question(question.actor, ping(question.actor))
            elif not question.is_first:
                question.age_s += passed_s
                if question.age_s >= self.silence_s:
                    return name
        return None


def gather(calls: Mapping[str, "ray.ObjectRef[Any]"], timeout_s: float, pulses: Pulses | None = None) -> dict[str, Any]:
    """Each actor's result. The first failure raises at once, since the others may be waiting for that actor."""
    deadline = time.monotonic() + timeout_s
    waiting = {call: name for name, call in calls.items()}
    results = {}
    while waiting:
        done, _ = ray.wait(list(waiting), timeout=min(max(deadline - time.monotonic(), 0), PERIOD_S))
        if not done:
            if pulses and (frozen := pulses.frozen(waiting.values())):
                raise ActorLost(frozen, "froze")
            if time.monotonic() < deadline:
                continue
            late = ", ".join(waiting.values())
            raise SyncTimeout(f"no answer from {late} in {timeout_s:g} s; raise stage_timeout in the config")
        name = waiting.pop(done[0])
        try:
            results[name] = ray.get(done[0])
        except ray.exceptions.RayError as error:
            if _is_death(error):
                raise ActorLost(name, "died") from error
            cause = getattr(error, "cause", None)
            raise JobError(f"{name} failed: {cause if isinstance(cause, WeightSyncError) else error}") from error
    return {name: results[name] for name in calls}


def _is_death(error: ray.exceptions.RayError) -> bool:
    if isinstance(error, ray.exceptions.RayTaskError):  # It also takes the type of whatever the actor raised.
        return False
    if isinstance(error, ray.exceptions.RayActorError):
        return not error.actor_init_failed
    return isinstance(error, ray.exceptions.OutOfMemoryError | ray.exceptions.ObjectLostError)

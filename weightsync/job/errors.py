"""How a job fails."""

from typing import Literal

from weightsync.errors import WeightSyncError


class JobError(WeightSyncError):
    """An actor failed, or the job's result is wrong."""


class ActorLost(JobError):
    """An actor's process is gone or has stopped, and not because its own code raised."""

    def __init__(self, actor: str, reason: Literal["died", "froze"]) -> None:
        super().__init__(f"{actor} {reason}")
        self.actor, self.reason = actor, reason

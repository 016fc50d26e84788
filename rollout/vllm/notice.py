"""What a follower and vLLM's workers tell each other.

Requests go through vLLM's weight-transfer calls. Those return nothing, so the answers go through the store.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, Self
from urllib.parse import quote

from pydantic import BaseModel

from weightsync import errors

Mode = Literal["copy", "inplace"]


@dataclass
class Join:
    """`init_info`. Sent again, it only asks whether `min_version` can be loaded."""

    replica: str
    channel: str = "default"
    store: Any = None
    ray: Sequence[str] | None = None  # The cluster's address and the namespace, if those are the store.
    transport: Any = "auto"
    mode: Mode = "copy"
    frozen: Sequence[str] = ()
    timeout: float = 60.0
    world_size: int | None = None  # The workers of a dense model do not know of their data-parallel siblings.
    archive: str | None = None
    follow: bool = True

    call: int = field(default=0, compare=False)
    min_version: int | None = field(default=None, compare=False)
    waited_s: float = field(default=0.0, compare=False)
    patience_s: float | None = field(default=None, compare=False)
    is_paused: bool = field(default=False, compare=False)  # The reply to `needs_pause`. Every worker joins anew.


@dataclass
class Load:
    """`update_info`."""

    min_version: int = 0  # For a replica that does not follow, it is the very version.
    timeout: float | None = None
    call: int = 0
    is_void: bool = False  # It only ends an update that was left open.


class Notice(BaseModel):
    """The answer to one call."""

    call: int = 0
    groups: int = 1
    """How many data-parallel engines the workers form. Each answers for itself."""
    version: int = 0
    step: int | None = None
    ready: int = 0
    """The version that a load would get, if it is as new as the one asked for."""
    is_torn: bool = False
    has_moved: bool = False
    """Whether the weights are no longer where versions land."""
    is_asleep: bool = False
    """Whether the weights' memory is unmapped."""
    is_open: bool = False
    """Whether an update was started and never finished."""
    needs_pause: bool = False
    """Whether the workers have to join, and can do so only while no engine steps."""
    kind: str = ""
    text: str = ""

    @classmethod
    def merge(cls, notices: Sequence[Self]) -> Self:
        failed = next((each for each in notices if each.kind), notices[0])
        flags = ("has_moved", "is_asleep", "is_open", "needs_pause")
        return failed.model_copy(
            update={
                "ready": max(each.ready for each in notices),
                "is_torn": any(each.is_torn for each in notices) or len({each.version for each in notices}) > 1,
                **{flag: any(getattr(each, flag) for each in notices) for flag in flags},
            }
        )

    def failing(self, error: Exception, rank: int) -> Self:
        if isinstance(error, errors.WeightSyncError):
            kind = next(kind.__name__ for kind in type(error).__mro__ if kind.__module__ == errors.__name__)
            return self.model_copy(update={"kind": kind, "text": str(error)})
        text = f"vLLM's worker {rank} failed with {type(error).__name__}: {error}"
        return self.model_copy(update={"kind": "WeightSyncError", "text": text})

    def check(self) -> None:
        if self.kind == "PlanError":
            raise errors.PlanError(self.text.splitlines())
        if self.kind:
            raise getattr(errors, self.kind, errors.WeightSyncError)(self.text)


def key(replica: str, group: int) -> str:
    return f"vllm/{quote(replica, safe='')}/{group}"

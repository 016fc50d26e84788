"""What a follower and vLLM's workers tell each other. Requests go through vLLM's weight-transfer calls."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Self
from urllib.parse import quote

from weightsync.rollout.following.messages import Answer, Settings


@dataclass
class Join(Settings):
    """`init_info`. Sent again, it only asks whether `min_version` can be loaded."""

    ray: Sequence[str] | None = None  # The cluster's address and the namespace, if those are the store.
    world_size: int | None = None  # The workers of a dense model do not know of their data-parallel siblings.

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


class Notice(Answer):
    """The answer to one call. `ready` is 0 unless it is as new as the version asked for."""

    call: int = 0
    groups: int = 1
    """How many data-parallel engines the workers form. Each answers for itself."""
    is_torn: bool = False
    has_moved: bool = False
    """Whether the weights are no longer where versions land."""
    is_asleep: bool = False
    """Whether the weights' memory is unmapped."""
    is_open: bool = False
    """Whether an update was started and never finished."""
    needs_pause: bool = False
    """Whether the workers have to join, and can do so only while no engine steps."""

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


def key(replica: str, group: int) -> str:
    return f"vllm/{quote(replica, safe='')}/{group}"

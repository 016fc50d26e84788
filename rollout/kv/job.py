"""A request at the prefiller: what its user sees of it, and the state behind that."""

import time
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

import torch
from numpy.typing import ArrayLike

from weightsync.engine import Share
from weightsync.errors import WeightSyncError
from weightsync.rollout.kv import wire
from weightsync.rollout.kv.pool import Ints

if TYPE_CHECKING:
    from weightsync.rollout.kv.client import Client


class JobState:
    def __init__(self, ask: wire.Ask, tokens: Ints, decode_tp: int) -> None:
        self.id, self.version, self.any_version = ask.id, ask.version, ask.any_version
        self.tokens, self.decode_tp, self.born_at = tokens, decode_tp, time.monotonic()
        self.error: WeightSyncError | None = None
        self.future = Future[None]()
        self.future.set_running_or_notify_cancel()
        self.targets: dict[int, Target] = {}
        """By decoder rank."""
        self.versions: list[int] = []
        """The lowest and the highest that have computed any of it."""
        self.is_taken = self.is_finished = False
        self.computed = 0
        """The `stop` of its last chunk."""
        self.pending = 0
        """Its chunks and last writes that are on their way."""

    @property
    def is_whole(self) -> bool:
        """Whether all decoder ranks that need this prefiller rank have asked."""
        return len(self.targets) == next(iter(self.targets.values())).client.ranks

    def __repr__(self) -> str:
        return f"Job({self.id!r}, {self.computed} of {len(self.tokens)} tokens computed)"


class Job:
    """A decoder's request, for the prefiller to compute. It can end at any time, as when it is cancelled, and computing
    it further is then harmless. Made by `Prefiller.take`.
    """

    id: str
    """The same on all ranks of both sides."""
    tokens: torch.Tensor
    """The prompt, as int64 on the CPU."""
    future: Future[None]
    """Finishes when all its writes have let go of their pages, or fails at once with `error`."""

    def __init__(self, state: JobState) -> None:
        self.id, self.tokens, self.future, self._state = state.id, torch.from_numpy(state.tokens), state.future, state

    @property
    def error(self) -> WeightSyncError | None:
        """Why it has ended early, if it has."""
        return self._state.error

    def __repr__(self) -> str:
        return repr(self._state)


def state_of(job: Job) -> JobState:
    return job._state


@dataclass(frozen=True, eq=False)
class Chunk:
    """The tokens of one job that a forward pass computes: those from its last chunk's `stop` to this one's."""

    job: Job
    """Whose tokens they are."""
    pages: ArrayLike
    """The numbers of the job's pages, from its first token on. They are reserved in the prefiller's cache."""
    stop: int | None = None
    """By default, the prompt's end. A prefix that was cached counts as part of the first chunk."""


@dataclass(eq=False)
class Target:
    """What one decoder rank has asked of a job."""

    client: "Client"
    ask: wire.Ask
    pages: Ints
    job: JobState
    _whole: Share = field(init=False)
    _unit: int = field(init=False)

    def __post_init__(self) -> None:
        self._whole = Share.whole(self.ask.imm)
        self._unit = self._whole.weight // (self._token_layers + 1)

    def share_of(self, token_layers: int) -> Share:
        """Weights go by tokens times layers, so the decoder need not know how the prompt is cut into writes."""
        return self._whole.part(token_layers * self._unit)

    @property
    def last_share(self) -> Share:
        return self._whole.part(self._whole.weight - self._token_layers * self._unit)

    @property
    def _token_layers(self) -> int:
        return self.ask.tokens * len(self.client.geometry.offsets) if self.client.heads else 0

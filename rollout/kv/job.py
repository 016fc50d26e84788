"""A request, as the prefiller's engine sees it."""

import time
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, NamedTuple

import torch
from numpy.typing import ArrayLike

from weightsync.engine import Share, split
from weightsync.errors import WeightSyncError
from weightsync.rollout.kv import wire
from weightsync.rollout.kv.pool import Ints

if TYPE_CHECKING:
    from weightsync.rollout.kv.client import Client


class Job:
    """Made by `Prefiller.take`. It can end at any time, as when it is cancelled; computing it further is harmless."""

    def __init__(self, ask: wire.Ask, tokens: Ints, decode_tp: int) -> None:
        self.id, self.version, self.any_version = ask.id, ask.version, ask.any_version
        self.tokens = torch.from_numpy(tokens)
        self.computed = 0
        """The `stop` of its last chunk."""
        self.error: WeightSyncError | None = None
        """Why it has ended early."""
        self.future = Future[None]()
        """Finishes when all its writes have let go of their pages, or fails at once with `error`."""
        self.future.set_running_or_notify_cancel()
        # The prefiller's own:
        self._decode_tp, self._born_at = decode_tp, time.monotonic()
        self._targets: dict[int, Target] = {}
        self._versions: list[int] = []
        self._is_taken = self._is_finished = False
        self._pending = 0
        """Its chunks and last writes that are on their way."""

    def __repr__(self) -> str:
        return f"Job({self.id!r}, {self.computed} of {len(self.tokens)} tokens computed)"


class Chunk(NamedTuple):
    """A job's tokens from the last chunk's `stop` to this one's, or to the end. A cached prefix is part of the first.

    `pages` are the job's in the prefiller's own pool, from the first token on.
    """

    job: Job
    pages: ArrayLike
    stop: int | None = None


@dataclass(eq=False)
class Target:
    """What one decoder rank has asked of a job."""

    client: "Client"
    ask: wire.Ask
    pages: Ints
    job: Job
    _whole: Share = field(init=False)
    _unit: int = field(init=False)

    def __post_init__(self) -> None:
        self._whole = split(self.ask.imm, 1)[0]
        self._unit = self._whole.weight // (self._token_layers + 1)

    def share_of(self, token_layers: int) -> Share:
        """Weights go by tokens times layers, so the decoder need not know how the prompt is cut into writes."""
        return self._whole._replace(weight=token_layers * self._unit)

    @property
    def last_share(self) -> Share:
        return self._whole._replace(weight=self._whole.weight - self._token_layers * self._unit)

    @property
    def _token_layers(self) -> int:
        return self.ask.tokens * len(self.client.geometry.offsets) if self.client.heads else 0

"""A request, as the decoder's user sees it."""

from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass
from threading import TIMEOUT_MAX
from typing import Self

import numpy as np
import torch
from numpy.typing import NDArray

from weightsync.errors import SyncTimeout
from weightsync.rollout.kv.cache import Reservation


@dataclass(frozen=True, eq=False)
class Prefill:
    """What comes with a prompt's pages. Made by `Request.wait`."""

    logits: torch.Tensor | None
    """Of the prompt's last token, in float32 on the CPU. None if the prefiller sent none."""
    versions: range
    """From the lowest weight version that computed any of it to the highest."""


class Request:
    """A prompt that a prefiller was asked for. Its pages are the caller's until `release`, or the end of its `with`
    block, also if it fails. Made by `Decoder.ask`.
    """

    id: str
    """The same as its `Job`'s."""
    prefiller: str
    """The name of the one that was asked."""
    pages: NDArray[np.int64]
    """The numbers of the prompt's pages in the decoder's cache."""
    future: Future[Prefill]
    """What `wait` gives, for polling and callbacks. A callback must not block."""

    def __init__(self, id: str, prefiller: str, reservation: Reservation, cancel: Callable[["Request"], None]) -> None:
        self.id, self.prefiller, self.pages, self.future = id, prefiller, reservation.pages, Future()
        self.future.set_running_or_notify_cancel()
        self._reservation, self._cancel = reservation, cancel

    def wait(self, *, timeout: float | None = None) -> Prefill:
        """Returns when all pages have landed, or raises the request's error.

        After `timeout` seconds it raises `SyncTimeout`, and leaves the request running.
        """
        try:
            self.future.exception(timeout and min(timeout, TIMEOUT_MAX))
        except TimeoutError:
            raise SyncTimeout(f"prefiller {self.prefiller!r} has not finished {self.id!r} in {timeout:g} s") from None
        return self.future.result()

    def release(self) -> None:
        """Gives the pages back, and cancels the request if it is unfinished. They are free once no write can land.

        It does not wait, and may be repeated. On a GPU, call it only when your kernels are done with the pages.
        """
        self._reservation.release()
        self._cancel(self)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.release()

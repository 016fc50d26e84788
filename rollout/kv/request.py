"""A request, as the decoder's engine sees it."""

from collections.abc import Callable
from concurrent.futures import Future
from threading import TIMEOUT_MAX
from typing import NamedTuple, Self

import torch

from weightsync.errors import SyncTimeout
from weightsync.rollout.kv.pool import Ints


class Prefill(NamedTuple):
    logits: torch.Tensor | None
    """Of the prompt's last token, in float32 on the CPU. None if the prefiller sent none."""
    versions: range
    """From the lowest weight version that computed any of it to the highest."""


class Request:
    """Made by `Decoder.ask`. The caller has `pages` until `release`, also if the request fails.

    `release` frees them, so `pool.free` them only after a `pool.hold` of your own.
    """

    def __init__(self, id: str, prefiller: str, pages: Ints, release: Callable[["Request"], None]) -> None:
        self.id, self.prefiller, self.pages = id, prefiller, pages
        self.future = Future[Prefill]()
        """For polling and callbacks. A callback must not block."""
        self.future.set_running_or_notify_cancel()
        self._release = release

    def wait(self, timeout: float | None = None) -> Prefill:
        """Returns when all pages have landed, or raises the request's error. A timeout here leaves it running."""
        try:
            self.future.exception(timeout and min(timeout, TIMEOUT_MAX))
        except TimeoutError:
            raise SyncTimeout(f"prefiller {self.prefiller!r} has not finished {self.id!r} in {timeout:g} s") from None
        return self.future.result()

    def release(self) -> None:
        """Cancels the request if it is unfinished. Its pages return to the pool once no write can land in them.

        It does not wait, and may be repeated. On a GPU, call it only when your kernels are done with the pages.
        """
        self._release(self)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.release()

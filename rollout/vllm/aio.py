"""A follower for `AsyncLLM`."""

import asyncio
from collections.abc import Callable
from typing import Any, Self, TypeVar

from weightsync.rollout.vllm.controls import Async
from weightsync.rollout.vllm.follower import Follower

T = TypeVar("T")


class AsyncFollower:
    """`Follower`, with calls to await. A call that is cancelled stops waiting, but finishes a swap that has begun."""

    def __init__(self, follower: Follower) -> None:
        """Use `join`."""
        self._follower = follower

    @classmethod
    async def join(cls, engine: Any, channel: str = "default", **options: Any) -> Self:
        """`engine` is an `AsyncLLM` on the running loop, or a server's URL. The options are `Follower`'s."""
        control = engine if isinstance(engine, str) else Async(engine, asyncio.get_running_loop())
        return cls(await asyncio.to_thread(Follower, control, channel, **options))

    @property
    def replica(self) -> str:
        return self._follower.replica

    @property
    def version(self) -> int:
        return self._follower.version

    @property
    def step(self) -> int | None:
        return self._follower.step

    @property
    def pause_seconds(self) -> float:
        return self._follower.pause_seconds

    async def swap(
        self, min_version: int | None = None, *, version: int | None = None, timeout: float | None = None
    ) -> int:
        return await self._run(lambda: self._follower.swap(min_version, version=version, timeout=timeout))

    async def wait(self, min_version: int, *, timeout: float | None = None) -> int:
        return await self._run(lambda: self._follower.wait(min_version, timeout=timeout))

    async def follow(self) -> int:
        return await self._run(self._follower.follow)

    async def wake(self, *, timeout: float | None = None) -> int:
        return await self._run(lambda: self._follower.wake(timeout=timeout))

    async def close(self) -> None:
        await asyncio.to_thread(self._follower.close)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    async def _run(self, call: Callable[[], T]) -> T:
        running = asyncio.get_running_loop().run_in_executor(None, call)
        try:
            return await asyncio.shield(running)
        except asyncio.CancelledError:
            self._follower.stop()
            await asyncio.gather(running, return_exceptions=True)
            self._follower._must_stop = False  # The call may have ended first.
            raise

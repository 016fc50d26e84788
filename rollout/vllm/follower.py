"""Drives a vLLM engine's swaps: wait, pause, reset the cache, load, resume."""

import asyncio
import math
import os
import secrets
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any, Literal, Self

import torch

from weightsync.archive.settings import ArchiveLike
from weightsync.channel.store import StoreDown, StoreLike
from weightsync.errors import WeightSyncError
from weightsync.rollout.following.follower import TORN, BaseFollower, checked_settings
from weightsync.rollout.following.messages import Mode
from weightsync.rollout.vllm import controls, messages
from weightsync.rollout.vllm.messages import Join, Load, Notice

if TYPE_CHECKING:
    from vllm import LLM
    from vllm.v1.engine.async_llm import AsyncLLM

Requests = Literal["continue", "finish", "abort"]

_PAUSE_MODES = {"continue": "keep", "finish": "wait", "abort": "abort"}
# Asking the workers holds up the engine's next step. So they are asked often only just after a sync has begun.
_FIRST_POLL_S, _LAST_POLL_S, _IDLE_POLL_S = 0.005, 0.1, 1.0


class Follower(BaseFollower):
    """Keeps `engine`, a `vllm.LLM` or a server's URL, up to date with `channel`. All its workers are one replica.

    The engine must have `weight_transfer_config={"backend": "weightsync"}`. A server's key is read from VLLM_API_KEY.
    A server that is still starting is awaited for up to `timeout` seconds. Call a follower from one thread at a time.

    `requests` says whether running requests "continue" across a swap, "finish" before it, or "abort". With
    `keep_cache`, keys and values that older weights computed stay in use. `mode` is "copy", or "inplace" to need no
    spare copy and pause for the transfer. `store` is "host:port", or None for the caller's Ray namespace. The other
    arguments are as for `Receiver`.
    """

    _served: Notice

    def __init__(
        self,
        engine: "LLM | str",
        channel: str = "default",
        *,
        replica: str | None = None,
        store: StoreLike = None,
        transport: str | Sequence[str] = "auto",
        mode: Mode = "copy",
        frozen: str | Iterable[str] = (),
        timeout: float = 60.0,
        archive: ArchiveLike | None = None,
        follow: bool = True,
        requests: Requests = "continue",
        keep_cache: bool = False,
    ) -> None:
        if requests not in _PAUSE_MODES:
            raise ValueError(f'requests must be "continue", "finish" or "abort", not {requests!r}')
        settings = checked_settings(
            replica or f"vllm-{secrets.token_hex(4)}",
            channel,
            store=store,
            transport=transport,
            mode=mode,
            frozen=frozen,
            timeout=timeout,
            archive=archive,
            follow=follow,
        )
        if not follow and mode == "inplace":
            raise ValueError('follow=False needs mode="copy", or a version that is not there would spoil the weights')
        self._control = _control(engine, replica, settings.timeout)
        if not (store is None or isinstance(store, str) or self._control.is_local()):
            raise TypeError('a store object cannot reach vLLM\'s other processes; give store="host:port"')
        super().__init__(settings, is_remote=isinstance(engine, str))
        self._requests, self._keep_cache = requests, keep_cache
        ray = _ray_place() if store is None else None
        self._join = Join(**vars(settings), ray=ray, world_size=self._control.world_size())
        self._served, self._calls, self._must_resume = Notice(), 0, False
        self._peek(None)

    def wake(self, *, timeout: float | None = None) -> int:
        """Wakes a sleeping engine with the next version, and returns its number. `timeout` is as for `swap`.

        The weights' memory comes back first, and all else after the load.
        """
        with self._turn():
            self._wake_weights()
            return self._wake_rest(timeout)

    @contextmanager
    def waking(self) -> Iterator[None]:
        """`wake`, on another thread, for a trainer on this one: `with follower.waking(): sender.sync()`."""
        with self._turn():
            self._wake_weights()
            device = torch.accelerator.current_device_index() if torch.accelerator.is_available() else None
            with ThreadPoolExecutor(1, "weightsync-wake") as pool:
                if device is not None:
                    pool.submit(torch.accelerator.set_device_index, device).result()
                woken = pool.submit(self._wake_rest, None)
                try:
                    yield
                except BaseException:
                    self._must_stop = True
                    raise
                woken.result()

    def _leave(self) -> None:
        with suppress(Exception):
            self._control.leave()

    def _is_torn(self) -> bool:
        return self._served.is_torn

    def _is_held(self) -> bool:
        return self._served.is_asleep or (not self._served.is_torn and self._control.is_sleeping())

    def _wake_weights(self) -> None:
        self._must_resume = False  # Not before the cache's memory is back.
        self._peek(None)  # If the weights have moved, the workers join again, before the trainer looks for them.
        if self._served.is_asleep:  # An engine that is only paused would resume.
            self._control.wake(["weights"])
            self._peek(None)

    def _wake_rest(self, timeout: float | None) -> int:
        self._load(self._await(self.version + 1, timeout), timeout, is_blank=True)
        return self.version

    def _poll(self, min_version: int) -> int:
        if not self._join.follow:
            return self._peek(None)
        return self._peek(min_version, is_content=True)

    def _wait_for(self, min_version: int, timeout: float | None) -> int:
        start = time.monotonic()
        delay_s, begun = _FIRST_POLL_S, 0
        while not (ready := self._peek(min_version, time.monotonic() - start, timeout)):
            rest_until = min(time.monotonic() + _IDLE_POLL_S, math.inf if timeout is None else start + timeout)
            while True:
                self._rest(delay_s)
                before, begun = begun, self._directory.roster().version
                delay_s = _FIRST_POLL_S if begun > before else min(1.2 * delay_s, _LAST_POLL_S)
                if begun >= max(min_version, self.version + 1) or time.monotonic() >= rest_until:
                    break
        return ready

    def _peek(
        self, min_version: int | None, waited_s: float = 0.0, timeout: float | None = None, *, is_content: bool = False
    ) -> int:
        question = {"min_version": min_version, "waited_s": waited_s, "patience_s": timeout}
        self._ask_join(**question)
        if self._served.needs_pause:
            self._join_paused()
            self._ask_join(**question)
        if self._served.is_open:  # Its follower paused the engine, and was cut off. vLLM would start no other.
            self._control.finish(vars(Load(is_void=True)))
            self._must_resume = True
        if self._must_resume and not self._served.is_torn:  # A load failed unanswered, but spoiled nothing.
            if self.version:
                self._control.label(str(self.version))
            self._control.resume()
            self._must_resume = False
        if not is_content:
            self._served.check()
        return self._served.ready

    def _ask_join(self, **question: Any) -> None:
        self._calls += 1
        self._ask(self._control.join, vars(replace(self._join, call=self._calls, **question)))

    def _join_paused(self) -> None:
        was_running = not self._control.is_sleeping()
        try:
            if was_running:
                self._control.pause("keep", clear_cache=False)
            self._ask_join(is_paused=True)
        finally:
            if was_running:
                self._control.resume()

    def _load(self, version: int, timeout: float | None, *, is_blank: bool = False) -> None:
        """`is_blank`: the old weights may be gone, so that only a new version can be served."""
        start, was_torn = time.monotonic(), self._served.is_torn
        try:
            self._control.pause(_PAUSE_MODES[self._requests], clear_cache=not self._keep_cache)
        except BaseException as error:
            if not (was_torn or is_blank):
                with suppress(Exception):
                    self._control.resume()
            if not isinstance(error, Exception):
                raise
            raise WeightSyncError(f"version {version} was not loaded, since vLLM failed to pause: {error}") from error
        self._calls += 1
        self._must_resume = False
        self._served = self._served.model_copy(update={"is_torn": True})  # Until the workers say otherwise.
        try:
            self._ask(self._control.load, vars(Load(version, timeout, self._calls)))
        except StoreDown:  # The load succeeded, or it would have raised. The next answer will tell the step.
            self._served = Notice(version=version)
        except WeightSyncError as error:
            if self._served.is_torn or is_blank:
                self._must_resume = not is_blank
                error.add_note(f"Meanwhile, {TORN}.")
            else:
                self._control.resume()
            raise
        self._control.label(str(self.version))
        if is_blank or was_torn:  # The load that failed may have been a wake's, with the KV cache still asleep.
            self._control.wake(None)
        else:
            self._control.resume()
        self._pause_s = time.monotonic() - start

    def _ask(self, call: Callable[[dict[str, Any]], None], info: dict[str, Any]) -> None:
        """Makes a call that the workers answer. If it fails, it raises their own error where there is one."""
        try:
            call(info)
        except Exception as error:
            with suppress(StoreDown):
                if self._read():
                    self._served.check()
            if isinstance(error, WeightSyncError):
                raise
            raise WeightSyncError(f"vLLM failed: {error}") from error
        if not self._read():
            raise StoreDown("vLLM's workers did not answer through the store; check that they all can reach it")

    def _read(self) -> bool:
        first = self._directory.get(messages.key(self.replica, 0), Notice)
        others = (
            self._directory.get(messages.key(self.replica, i), Notice) for i in range(1, first.groups if first else 0)
        )
        answers = [each for each in (first, *others) if each and each.call == self._calls]
        if is_whole := bool(answers) and len(answers) == answers[0].groups:
            self._served = Notice.merge(answers)
        return is_whole


class AsyncFollower:
    """A `Follower` for an `AsyncLLM`, with calls to await. Cancelling one ends its wait, but not a swap that has begun.

    Made by `AsyncFollower.join`.
    """

    def __init__(self, follower: Follower) -> None:
        self._follower = follower

    @classmethod
    async def join(
        cls,
        engine: "AsyncLLM | str",
        channel: str = "default",
        *,
        replica: str | None = None,
        store: str | None = None,
        transport: str | Sequence[str] = "auto",
        mode: Mode = "copy",
        frozen: str | Iterable[str] = (),
        timeout: float = 60.0,
        archive: ArchiveLike | None = None,
        follow: bool = True,
        requests: Requests = "continue",
        keep_cache: bool = False,
    ) -> Self:
        """`engine` is an `AsyncLLM` on the running loop, or a server's URL. The other arguments are `Follower`'s."""
        follower = await asyncio.to_thread(
            Follower,
            engine if isinstance(engine, str) else controls.Async(engine, asyncio.get_running_loop()),
            channel,
            replica=replica,
            store=store,
            transport=transport,
            mode=mode,
            frozen=frozen,
            timeout=timeout,
            archive=archive,
            follow=follow,
            requests=requests,
            keep_cache=keep_cache,
        )
        return cls(follower)

    @property
    def replica(self) -> str:
        """The name under which trainers report this engine."""
        return self._follower.replica

    @property
    def version(self) -> int:
        """The version being served. 0 is whatever the engine started with."""
        return self._follower.version

    @property
    def step(self) -> int | None:
        """The trainer's `step` for that version."""
        return self._follower.step

    @property
    def pause_seconds(self) -> float:
        """How long the last swap kept the engine paused."""
        return self._follower.pause_seconds

    async def swap(
        self, min_version: int | None = None, *, version: int | None = None, timeout: float | None = None
    ) -> int:
        """Serves the newest whole version, and returns its number. See `Follower.swap`."""
        return await self._run(partial(self._follower.swap, min_version, version=version, timeout=timeout))

    async def wait(self, min_version: int, *, timeout: float | None = None) -> int:
        """Returns the version once `swap` has `min_version` or a newer one to serve. See `Follower.wait`."""
        return await self._run(partial(self._follower.wait, min_version, timeout=timeout))

    async def follow(self) -> int:
        """Swaps in each version as it comes, until the trainer finishes, and returns the last."""
        return await self._run(self._follower.follow)

    async def wake(self, *, timeout: float | None = None) -> int:
        """Wakes a sleeping engine with the next version, and returns its number. See `Follower.wake`."""
        return await self._run(partial(self._follower.wake, timeout=timeout))

    async def close(self) -> None:
        """Leaves the channel, and frees the spare buffers. The engine keeps its weights."""
        await asyncio.to_thread(self._follower.close)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    async def _run(self, call: Callable[[], int]) -> int:
        running = asyncio.get_running_loop().run_in_executor(None, call)
        try:
            return await asyncio.shield(running)
        except asyncio.CancelledError:
            self._follower._must_stop = True
            await asyncio.gather(running, return_exceptions=True)
            self._follower._must_stop = False  # The call may have ended first.
            raise


def _control(engine: Any, replica: str | None, timeout_s: float) -> controls.Control:
    if isinstance(engine, controls.Async):
        return engine
    if isinstance(engine, str):
        return controls.Remote(engine, os.environ.get("VLLM_API_KEY"), timeout_s)
    if not hasattr(engine, "llm_engine"):
        raise TypeError(
            f"engine must be a vllm.LLM or a server's URL, not {type(engine).__name__}; AsyncLLM has AsyncFollower"
        )
    config = engine.llm_engine.vllm_config.parallel_config
    is_external = config.distributed_executor_backend == "external_launcher"
    if config.data_parallel_size > 1 and not is_external:
        raise WeightSyncError(
            "with one LLM for each data-parallel rank, no call reaches all workers; "
            'use AsyncLLM, a server, or distributed_executor_backend="external_launcher"'
        )
    if replica is None and is_external and config.world_size > 1:
        raise ValueError("this LLM is one of several that serve together; give all their Followers the same replica=")
    return controls.Offline(engine)


def _ray_place() -> list[str]:
    import ray

    context = ray.get_runtime_context()
    return [context.gcs_address, context.namespace]

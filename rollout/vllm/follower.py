"""Drives a vLLM engine's swaps: wait, pause, reset the cache, load, resume."""

import logging
import math
import os
import secrets
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import replace
from typing import Any, Literal, Self

import torch

from weightsync.archive.settings import Archive, ArchiveLike
from weightsync.channel import arguments
from weightsync.channel.directory import Directory
from weightsync.channel.store import StoreDown, StoreLike, open_store
from weightsync.engine import Transports
from weightsync.errors import ChannelClosed, SyncTimeout, TransportError, WeightSyncError
from weightsync.rollout.receiver import as_globs
from weightsync.rollout.vllm import controls, notice
from weightsync.rollout.vllm.notice import Join, Load, Mode, Notice

logger = logging.getLogger(__name__)

Requests = Literal["continue", "finish", "abort"]

_PAUSE_MODES = {"continue": "keep", "finish": "wait", "abort": "abort"}
# Asking the workers holds up the engine's next step. So they are asked often only just after a sync has begun.
_FIRST_POLL_S, _LAST_POLL_S, _IDLE_POLL_S = 0.005, 0.1, 1.0
_TORN = "a load failed halfway, so the engine stays paused; swap again when the trainer has sent another version"
_HELD = "the engine is asleep or paused, so version %d waits; if a follower died during a swap, resume the engine"


class _Stopped(WeightSyncError):
    """A wait was ended from outside."""


class Follower:
    """Keeps `engine`, a `vllm.LLM` or a server's URL, up to date with `channel`. All its workers are one replica.

    `requests` says what a swap does to those that are running. With `keep_cache`, keys and values that older weights
    computed stay in use. `mode` is "copy" or "inplace". The other arguments are as for `Receiver`.
    """

    def __init__(
        self,
        engine: Any,
        channel: str = "default",
        *,
        store: StoreLike = None,
        replica: str | None = None,
        transport: Transports = "auto",
        mode: Mode = "copy",
        frozen: str | Iterable[str] = (),
        requests: Requests = "continue",
        keep_cache: bool = False,
        timeout: float = 60.0,
        archive: ArchiveLike | None = None,
        follow: bool = True,
    ) -> None:
        if requests not in _PAUSE_MODES:
            raise ValueError(f'requests must be "continue", "finish" or "abort", not {requests!r}')
        if mode not in ("copy", "inplace"):
            raise ValueError(f'mode must be "copy" or "inplace", not {mode!r}')
        if not arguments.follows(follow) and mode == "inplace":
            raise ValueError('follow=False needs mode="copy", or a version that is not there would spoil the weights')
        timeout = arguments.silence_s(timeout)
        self._control = _control(engine, replica, timeout)
        if not (store is None or isinstance(store, str) or self._control.is_local()):
            raise TypeError('a store object cannot reach vLLM\'s other processes; give store="host:port"')
        self._requests, self._keep_cache = requests, keep_cache
        self._directory = Directory(open_store(store, timeout), channel)
        self._directory.roster()
        self.replica = replica or f"vllm-{secrets.token_hex(4)}"
        """The name under which trainers report this engine."""
        self.pause_seconds = 0.0
        """How long the last swap kept the engine paused."""
        self._join = Join(
            self.replica,
            channel,
            store,
            _ray_place() if store is None else None,
            transport,
            mode,
            list(as_globs(frozen)),
            timeout,
            self._control.world_size(),
            None if archive is None else Archive.of(archive).url,
            follow,
        )
        self._notice, self._calls = Notice(), 0
        self._lock = threading.RLock()
        self._is_closed = self._must_stop = self._must_resume = False
        self._peek(None)

    @property
    def version(self) -> int:
        """The version being served. 0 is whatever the engine started with."""
        return self._notice.version

    @property
    def step(self) -> int | None:
        """The trainer's `step` for that version."""
        return self._notice.step

    def swap(self, min_version: int | None = None, *, version: int | None = None, timeout: float | None = None) -> int:
        """Serves the newest whole version, and returns its number. The engine is paused only if there is a new one.

        It waits, as `Receiver.swap` does, only if the weights are older than `min_version`. If a load fails, the engine
        stays paused until a later one succeeds. With follow=False it takes `version`, and pauses for the whole load.
        """
        with self._turn():
            if version is None:
                wanted = self._await(min_version, timeout)
            else:
                version = arguments.exact_version(version, min_version, self._join.follow)
                timeout = arguments.patience_s(timeout)
                self._peek(None)
                wanted = version if version != self.version or self._notice.is_torn else 0
            if wanted and self._is_held():
                raise WeightSyncError(
                    "the engine is asleep or paused, so nothing was written; use wake() for a sleeper"
                )
            if wanted:
                self._load(wanted, timeout)
            elif self._notice.is_torn:
                raise WeightSyncError(f"no weights to serve: {_TORN}")
            return self.version

    def wait(self, min_version: int, *, timeout: float | None = None) -> int:
        """Returns once `swap` has `min_version` or a newer one to serve, and changes no weights."""
        with self._turn():
            return self._await(min_version, timeout) or self.version

    def follow(self, on_swap: Callable[[int], None] | None = None) -> int:
        """Swaps in each version as it comes, until the trainer finishes, and returns the last.

        It outlasts a trainer or a store that dies, and leaves the engine alone while that is asleep or paused.
        """
        with self._turn():
            reported = 0
            while not self._must_stop:
                try:
                    wanted = self._await(self.version + 1, None)
                    if wanted and not self._is_held():
                        self._load(wanted, None)
                        if on_swap:
                            on_swap(self.version)
                        continue
                    if wanted > reported:
                        logger.warning(_HELD, reported := wanted)
                except ChannelClosed:
                    if self._notice.is_torn:
                        raise
                    break
                except _Stopped:
                    break
                except (StoreDown, SyncTimeout, TransportError) as error:
                    logger.warning("%s", error)
                    time.sleep(_IDLE_POLL_S)
                time.sleep(_LAST_POLL_S)
            return self.version

    def wake(self, *, timeout: float | None = None) -> int:
        """Wakes a sleeping engine with the next version: first its weights' memory, and after the load all else."""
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
                    self.stop()
                    raise
                woken.result()

    def stop(self) -> None:
        """Ends `follow`, or a wait for a version, but not a swap that has begun. A signal handler may call it."""
        self._must_stop = True

    def close(self) -> None:
        """Stops, leaves the channel, and frees the spare buffers. The engine keeps its weights."""
        self.stop()
        with self._lock:
            if not self._is_closed:
                self._is_closed = True
                with suppress(Exception):  # The engine may have gone first.
                    self._control.leave()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @contextmanager
    def _turn(self) -> Iterator[None]:
        if not self._lock.acquire(blocking=False):
            raise WeightSyncError("another thread is using this Follower; call it from one thread at a time")
        try:
            if self._is_closed:
                raise WeightSyncError("this Follower has been closed")
            yield
        finally:
            self._must_stop = False
            self._lock.release()

    def _is_held(self) -> bool:
        """Whether the engine is asleep, or paused for another reason than a failed load."""
        return self._notice.is_asleep or (not self._notice.is_torn and self._control.is_sleeping())

    def _wake_weights(self) -> None:
        self._must_resume = False  # Not before the cache's memory is back.
        self._peek(None)  # If the weights have moved, the workers join again, before the trainer looks for them.
        if self._notice.is_asleep:  # An engine that is only paused would resume.
            self._control.wake(["weights"])
            self._peek(None)

    def _wake_rest(self, timeout: float | None) -> int:
        self._load(self._await(self.version + 1, timeout), timeout, is_blank=True)
        return self.version

    def _await(self, min_version: int | None, timeout: float | None) -> int:
        """The version to load, or 0 if there is none and the weights are new enough."""
        wanted = 0 if min_version is None else arguments.integer("min_version", min_version)
        timeout, start = arguments.patience_s(timeout), time.monotonic()
        if wanted <= self.version and not (min_version is not None and self._notice.is_torn):
            # As a Receiver does, it says nothing of the trainer's troubles to a caller who is content.
            return self._peek(wanted if self._join.follow else None, is_content=True)
        if not self._join.follow:
            raise ValueError("with follow=False, an engine changes its version only in swap(version=...)")
        delay_s, begun = _FIRST_POLL_S, 0
        while not (ready := self._peek(wanted, time.monotonic() - start, timeout)):
            rest_until = min(time.monotonic() + _IDLE_POLL_S, math.inf if timeout is None else start + timeout)
            while True:
                time.sleep(delay_s)
                if self._must_stop:
                    raise _Stopped("this Follower was stopped while the call was waiting")
                before, begun = begun, self._directory.roster().version
                delay_s = _FIRST_POLL_S if begun > before else min(1.2 * delay_s, _LAST_POLL_S)
                if begun >= max(wanted, self.version + 1) or time.monotonic() >= rest_until:
                    break
        return ready

    def _peek(
        self, min_version: int | None, waited_s: float = 0.0, timeout: float | None = None, *, is_content: bool = False
    ) -> int:
        question = {"min_version": min_version, "waited_s": waited_s, "patience_s": timeout}
        self._ask_join(**question)
        if self._notice.needs_pause:
            self._join_paused()
            self._ask_join(**question)
        if self._notice.is_open:  # Its follower paused the engine, and was cut off. vLLM would start no other.
            self._control.finish(vars(Load(is_void=True)))
            self._must_resume = True
        if self._must_resume and not self._notice.is_torn:  # A load failed unanswered, but spoiled nothing.
            if self.version:
                self._control.label(str(self.version))
            self._control.resume()
            self._must_resume = False
        if not is_content:
            self._notice.check()
        return self._notice.ready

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
        start, was_torn = time.monotonic(), self._notice.is_torn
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
        self._notice = self._notice.model_copy(update={"is_torn": True})  # Until the workers say otherwise.
        try:
            self._ask(self._control.load, vars(Load(version, timeout, self._calls)))
        except StoreDown:  # The load succeeded, or it would have raised. The next answer will tell the step.
            self._notice = Notice(version=version)
        except WeightSyncError as error:
            if self._notice.is_torn or is_blank:
                self._must_resume = not is_blank
                error.add_note(f"Meanwhile, {_TORN}.")
            else:
                self._control.resume()
            raise
        self._control.label(str(self.version))
        if is_blank or was_torn:  # The load that failed may have been a wake's, with the KV cache still asleep.
            self._control.wake(None)
        else:
            self._control.resume()
        self.pause_seconds = time.monotonic() - start

    def _ask(self, call: Callable[[dict[str, Any]], None], info: dict[str, Any]) -> None:
        """Makes a call that the workers answer. If it fails, it raises their own error where there is one."""
        try:
            call(info)
        except Exception as error:
            with suppress(StoreDown):
                if self._read():
                    self._notice.check()
            if isinstance(error, WeightSyncError):
                raise
            raise WeightSyncError(f"vLLM failed: {error}") from error
        if not self._read():
            raise StoreDown("vLLM's workers did not answer through the store; check that they all can reach it")

    def _read(self) -> bool:
        first = self._directory.get(notice.key(self.replica, 0), Notice)
        others = (
            self._directory.get(notice.key(self.replica, i), Notice) for i in range(1, first.groups if first else 0)
        )
        answers = [each for each in (first, *others) if each and each.call == self._calls]
        if is_whole := bool(answers) and len(answers) == answers[0].groups:
            self._notice = Notice.merge(answers)
        return is_whole


def _control(engine: Any, replica: str | None, timeout_s: float) -> controls.Control:
    if isinstance(engine, controls.Async):
        return engine
    if isinstance(engine, str):
        return controls.Server(engine, os.environ.get("VLLM_API_KEY"), timeout_s)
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

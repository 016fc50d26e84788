"""Drives an SGLang engine's swaps: wait, pause, load, flush the cache, resume."""

import json
import os
import secrets
import time
import urllib.error
import urllib.request
from collections.abc import Iterable
from concurrent.futures import wait
from contextlib import suppress
from functools import partial
from http.client import HTTPException
from importlib import import_module
from typing import Any, Literal, Self

from weightsync.archive.settings import Archive, ArchiveLike
from weightsync.channel import arguments
from weightsync.channel.directory import Directory
from weightsync.channel.store import open_store
from weightsync.channel.worker import Worker
from weightsync.engine import Transports
from weightsync.errors import SyncTimeout, WeightSyncError
from weightsync.rollout.receiver import as_globs
from weightsync.rollout.sglang import HANDLER, handler
from weightsync.rollout.sglang.handler import Notice

_POLL_S = 0.01
# SGLang's HTTP routes, which its tokenizer manager has as methods, and the class of each one's argument.
_REQUESTS = {
    "pause_generation": "PauseGenerationReqInput",
    "continue_generation": "ContinueGenerationReqInput",
    "begin_weight_update": "BeginWeightUpdateReqInput",
    "plugin_weight_update": "PluginWeightUpdateReqInput",
    "end_weight_update": "EndWeightUpdateReqInput",
}


class Follower:
    """Keeps `engine`, an `sglang.Engine` or a server's URL, up to date with `channel`. Its ranks are one replica.

    `requests` says what a swap does to those that are running. With `keep_cache`, keys and values that older weights
    computed stay in use. `checkpoint` is a path or hub id, by default the engine's own. `store` is "host:port".
    `api_key` is a server's admin key. The other arguments are as for `TracedReceiver`.
    """

    def __init__(
        self,
        engine: Any,
        channel: str = "default",
        *,
        store: str,
        replica: str | None = None,
        transport: Transports = "auto",
        mode: Literal["copy", "inplace"] = "copy",
        checkpoint: str | os.PathLike[str] | None = None,
        frozen: str | Iterable[str] = (),
        padded: str | Iterable[str] = (),
        requests: Literal["continue", "abort"] = "continue",
        keep_cache: bool = False,
        api_key: str | None = None,
        timeout: float = 60.0,
        archive: ArchiveLike | None = None,
        follow: bool = True,
    ) -> None:
        if requests not in ("continue", "abort"):
            raise ValueError(f'requests must be "continue" or "abort", not {requests!r}')
        if mode not in ("copy", "inplace"):
            raise ValueError(f'mode must be "copy" or "inplace", not {mode!r}')
        if not isinstance(store, str):
            raise TypeError(f'SGLang\'s processes must reach the store, so give it as "host:port", not {store!r}')
        self._timeout, self._follows = arguments.silence_s(timeout), arguments.follows(follow)
        self._engine = _Server(engine, api_key, self._timeout) if isinstance(engine, str) else _Engine(engine)
        self._directory = Directory(open_store(store, self._timeout), channel)
        self._directory.roster()
        self._pause = "abort" if requests == "abort" else "in_place" if keep_cache else "retract"
        self._flush = not keep_cache
        self._torn = 0  # The version whose load failed, if none has succeeded since.
        self._is_closed = False
        self.replica = replica or f"sglang-{secrets.token_hex(4)}"
        """The name under which trainers report this engine."""
        self.version = 0
        """The version being served. 0 is whatever the engine started with."""
        self.step: int | None = None
        """The trainer's `step` for that version."""
        names = {"channel": channel, "replica": self.replica, "checkpoint": checkpoint and os.fspath(checkpoint)}
        url = None if archive is None else Archive.of(archive).url
        link = {"store": store, "transport": transport, "timeout": self._timeout, "archive": url, "follow": follow}
        self._visit({"join": names | link | {"mode": mode, "frozen": as_globs(frozen), "padded": as_globs(padded)}})

    def wait(self, min_version: int, *, timeout: float | None = None) -> int:
        """Returns once `swap` has `min_version` or a newer one to serve. The engine goes on generating."""
        min_version, timeout = arguments.integer("min_version", min_version), arguments.patience_s(timeout)
        start, notice = time.monotonic(), self._notice()
        if not self._follows:
            if min_version > self.version:
                raise ValueError("with follow=False, an engine changes its version only in swap(version=...)")
            return self.version
        old_failures = notice.failures + 1  # The engine's current wait began before this one.
        while notice.ready < min_version:
            if notice.failures > old_failures and (timeout is None or notice.kind != "SyncTimeout"):
                raise notice.error()
            waited_s = time.monotonic() - start
            if timeout is not None and waited_s >= timeout:
                raise SyncTimeout(f"{self.replica} does not have version {min_version} after {timeout:g} s")
            if timeout is None and waited_s > self._timeout:  # A dead engine publishes no failure.
                self._engine.check_alive()
                start = time.monotonic()
            time.sleep(_POLL_S)
            notice = self._notice()
        return notice.ready

    def swap(self, min_version: int | None = None, *, version: int | None = None, timeout: float | None = None) -> int:
        """Serves the newest whole version, and returns its number. The engine is paused only if there is a new one.

        It waits, as `Receiver.swap` does, only if the weights are older than `min_version`. If a load fails, the engine
        stays paused until a later one succeeds. With follow=False it takes `version`, and pauses for the whole load.
        """
        if version is not None:
            version = arguments.exact_version(version, min_version, self._follows)
            if version != self.version or self._torn:
                self._load(version, {"version": version, "timeout": arguments.patience_s(timeout)})
            return self.version
        ready = self.wait(min_version or 0, timeout=timeout)
        if self._torn and (ready <= self._torn or not self._follows):
            remedy = f"swap({self._torn + 1})" if self._follows else "swap(version=...)"
            raise WeightSyncError(f"a load failed, so the engine stays paused; call {remedy}")
        if ready > self.version:
            self._load(ready, {"min_version": ready})
        return self.version

    def close(self) -> None:
        """Leaves the channel, and frees the spare buffer. The engine goes on serving its version."""
        if not self._is_closed:
            self._is_closed = True
            self._visit({"leave": True})

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _load(self, version: int, swap: dict[str, Any]) -> None:
        """`swap` has the arguments for each rank's receiver."""
        self._notice()  # It raises, before the pause, if this Follower is of no more use.
        self._engine.call("pause_generation", mode=self._pause)
        self._torn = version
        self._engine.call("begin_weight_update", selector="target")
        try:
            self._handle({"swap": swap})
            notice = self._notice()
            self._handle({}, weight_version=str(notice.version), flush_cache=self._flush)
        finally:
            self._engine.call("end_weight_update")
        self._torn, self.version, self.step = 0, notice.version, notice.step
        self._resume()

    def _visit(self, payload: dict[str, Any]) -> None:
        """A request that changes no weights. SGLang still unpacks and repacks them around it, so nothing may run."""
        self._engine.call("pause_generation", mode="in_place")
        try:
            self._engine.call("begin_weight_update", selector="target")
            try:
                self._handle(payload)
            finally:
                self._engine.call("end_weight_update")
        finally:
            if not self._torn:
                self._resume()

    def _handle(self, payload: dict[str, Any], **settings: Any) -> None:
        settings = {"handler": HANDLER, "payload": payload, "selector": "target", "flush_cache": False} | settings
        self._engine.call("plugin_weight_update", **settings)

    def _resume(self) -> None:
        self._engine.call("continue_generation", torch_empty_cache=False)

    def _notice(self) -> Notice:
        if self._is_closed:
            raise WeightSyncError("this Follower has been closed")
        if notice := self._directory.get(handler.key(self.replica), Notice):
            return notice
        raise WeightSyncError(f"the store has no word from {self.replica}; make a new Follower")


class _Engine:
    def __init__(self, engine: Any) -> None:
        manager = getattr(engine, "tokenizer_manager", None)
        if not all(hasattr(manager, route) for route in _REQUESTS):
            raise TypeError(f"give a server's URL, or an Engine of SGLang 1.0.1, not this {type(engine).__name__}")
        self._loop, self._manager = engine.loop, manager

    def call(self, route: str, **body: Any) -> None:
        request = getattr(import_module("sglang.srt.managers.io_struct"), _REQUESTS[route])(**body)
        if reply := self._loop.run_until_complete(getattr(self._manager, route)(request)):
            _check(route, *(reply if isinstance(reply, tuple) else (reply.success, reply.message)))

    def check_alive(self) -> None:
        """SGLang ends this process if one of its own dies."""


class _Server:
    def __init__(self, url: str, api_key: str | None, timeout_s: float) -> None:
        if not url.startswith(("http://", "https://")):
            raise ValueError(f"a server's address has the form http://127.0.0.1:30000, not {url!r}")
        self._url, self._timeout_s = url.rstrip("/").removesuffix("/v1"), timeout_s
        if not api_key:
            raise ValueError("start the server with --admin-api-key, and give that key as api_key=")
        self._headers = {"Content-Type": "application/json", "Authorization": f"Bearer {api_key}"}

    def call(self, route: str, **body: Any) -> None:
        """A load takes as long as it takes, for as long as the server answers other requests."""
        worker = Worker("http")
        try:
            answer = worker.submit(partial(self._ask, route, json.dumps(body).encode(), None))
            while not wait([answer], self._timeout_s).done:
                self.check_alive()
            answer.result()
        finally:
            worker.stop(0)

    def check_alive(self) -> None:
        self._ask("model_info", None, self._timeout_s)

    def _ask(self, route: str, body: bytes | None, timeout_s: float | None) -> None:
        request = urllib.request.Request(f"{self._url}/{route}", body, self._headers)
        try:
            urllib.request.urlopen(request, timeout=timeout_s).close()
        except urllib.error.HTTPError as error:
            text = error.read().decode(errors="replace")
            with suppress(ValueError, LookupError, TypeError):
                text = json.loads(text)["message"]
            _check(route, False, text)
        except (OSError, HTTPException) as error:
            raise WeightSyncError(f"no SGLang server answers at {self._url}: {error}") from None


def _check(route: str, success: bool, message: str) -> None:
    if not success:
        remedy = "; install weightsync in SGLang's environment" if "no weight-update handler" in message else ""
        raise WeightSyncError(f"SGLang refused {route}: {message}{remedy}")

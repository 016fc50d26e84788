"""Calls to an engine's HTTP server."""

import json
import logging
import time
import urllib.error
import urllib.request
from collections.abc import Callable
from concurrent.futures import wait
from contextlib import suppress
from functools import partial
from http.client import HTTPException
from typing import Any

from weightsync.channel.worker import Worker
from weightsync.errors import WeightSyncError

logger = logging.getLogger(__name__)

_MAX_ERROR_BYTES = 1 << 16
_START_POLL_S = 0.1


class _NotListening(WeightSyncError):
    """The connection was refused, so the request did not arrive."""


class Server:
    """`health` is a route that answers while the engine is busy. `explain` words a refusal's status and body."""

    def __init__(
        self,
        engine: str,
        url: str,
        api_key: str | None,
        timeout_s: float,
        *,
        health: str,
        explain: Callable[[int, str], str],
    ) -> None:
        if not url.startswith(("http://", "https://")):
            raise ValueError(f"a server's address has the form http://127.0.0.1:8000, not {url!r}")
        self._engine, self._url = engine, url.rstrip("/").removesuffix("/v1")
        self._timeout_s, self._health, self._explain = timeout_s, health, explain
        self._may_be_starting = True
        self._headers = {"Content-Type": "application/json"}
        if api_key:
            self._headers["Authorization"] = f"Bearer {api_key}"

    def call(self, route: str, body: dict[str, Any] | None = None) -> Any:
        """The first call also waits, for up to the timeout, for a server that is still starting."""
        if not self._may_be_starting:
            return self._call(route, body)
        self._may_be_starting, deadline = False, time.monotonic() + self._timeout_s
        with suppress(_NotListening):
            return self._call(route, body)
        logger.warning("waiting up to %g s for the %s server at %s to start", self._timeout_s, self._engine, self._url)
        while time.monotonic() < deadline:
            time.sleep(_START_POLL_S)
            with suppress(_NotListening):
                return self._call(route, body)
        raise WeightSyncError(
            f"no {self._engine} server answers at {self._url} after {self._timeout_s:g} s; "
            "check the address, or give a longer timeout if it is still starting"
        )

    def check_alive(self) -> None:
        self._ask(self._health, None, self._timeout_s / 2)

    def _call(self, route: str, body: dict[str, Any] | None) -> Any:
        """Draining requests and loading take as long as they take, for as long as the server says that it is well."""
        worker = Worker("http")
        try:
            answer = worker.submit(partial(self._ask, route, body, None))
            while not wait([answer], self._timeout_s / 2).done:
                self.check_alive()
            return answer.result()
        finally:
            worker.stop(0)

    def _ask(self, route: str, body: dict[str, Any] | None, timeout_s: float | None) -> Any:
        data = None if body is None else json.dumps(body).encode()
        request = urllib.request.Request(f"{self._url}/{route}", data, self._headers)
        try:
            with urllib.request.urlopen(request, timeout=timeout_s) as response:
                return json.loads(response.read() or b"null")
        except urllib.error.HTTPError as error:
            cause = self._explain(error.code, error.read(_MAX_ERROR_BYTES).decode(errors="replace"))
            raise WeightSyncError(f"{request.full_url} answered {error.code}: {cause}") from None
        except (OSError, ValueError, HTTPException) as error:
            reason = getattr(error, "reason", error)
            kind = _NotListening if isinstance(reason, ConnectionRefusedError) else WeightSyncError
            raise kind(f"no {self._engine} server answers at {self._url}: {reason}") from None

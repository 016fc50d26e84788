"""The default store: a named actor in the caller's Ray namespace, which outlives any one rank."""

import threading
from typing import Any

import ray
from ray.exceptions import RayActorError, RayError

from weightsync.channel.store import StoreDown

ACTOR_NAME = "weightsync-store"


def _table_class() -> type:
    # Defined in a function so that Ray ships it by value: the actor then imports neither weightsync nor torch.
    class WeightSyncStore:
        def __init__(self) -> None:
            self._values: dict[str, bytes] = {}

        def get(self, key: str) -> bytes | None:
            return self._values.get(key)

        def set(self, key: str, value: bytes) -> None:
            self._values[key] = value

        def delete(self, key: str) -> None:
            self._values.pop(key, None)

        def compare_set(self, key: str, expected: bytes, value: bytes) -> bytes:
            if self._values.get(key, b"") == expected:
                self._values[key] = value
            return self._values.get(key, expected)

    return WeightSyncStore


class RayStore:
    def __init__(self, timeout_s: float) -> None:
        self._timeout_s = timeout_s
        context = ray.get_runtime_context()
        self._namespace, self._is_worker = context.namespace, context.worker.mode == ray.WORKER_MODE
        self._actor: Any = None

    def local_host(self) -> str:
        return str(ray.util.get_node_ip_address())  # type: ignore[no-untyped-call]

    def get(self, key: str) -> bytes | None:
        value: bytes | None = self._call("get", key)
        return value

    def set(self, key: str, value: bytes) -> None:
        self._call("set", key, value)

    def delete(self, key: str) -> None:
        self._call("delete", key)

    def compare_set(self, key: str, expected: bytes, value: bytes) -> bytes:
        return bytes(self._call("compare_set", key, expected, value))

    def _call(self, method: str, *arguments: object) -> Any:
        # A call would start a new Ray. In a worker that is exiting, Ray still claims to be there, and would crash.
        if not ray.is_initialized() or (self._is_worker and not threading.main_thread().is_alive()):
            raise StoreDown("Ray has been shut down in this process")
        try:
            if self._actor is None and method == "get":  # Looking into a mistyped namespace must leave nothing there.
                try:
                    self._actor = ray.get_actor(ACTOR_NAME, self._namespace)
                except ValueError:
                    return None
            if self._actor is None:
                # Explicit scheduling keeps it out of the placement group of whoever happens to come first.
                options = {"lifetime": "detached", "num_cpus": 0, "scheduling_strategy": "DEFAULT"}
                table: Any = ray.remote(_table_class())
                self._actor = table.options(
                    name=ACTOR_NAME, namespace=self._namespace, get_if_exists=True, **options
                ).remote()
            return ray.get(getattr(self._actor, method).remote(*arguments), timeout=self._timeout_s)
        except (RayError, ValueError) as error:
            if isinstance(error, RayActorError):
                self._actor = None
            cause = str(error).splitlines()[0]
            raise StoreDown(f"the Ray actor {ACTOR_NAME!r} in namespace {self._namespace!r} failed: {cause}") from None

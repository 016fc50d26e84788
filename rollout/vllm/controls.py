"""The same few calls, made on an `LLM`, an `AsyncLLM` or a server."""

import asyncio
from collections.abc import Coroutine
from concurrent.futures import wait
from typing import Any, Protocol
from urllib.parse import urlencode

from weightsync.errors import WeightSyncError
from weightsync.rollout.following.server import Server


class Control(Protocol):
    """`mode` is one of vLLM's: "keep", "wait" or "abort"."""

    def world_size(self) -> int: ...
    def is_local(self) -> bool:
        """Whether the worker runs in this process."""
        return False

    def join(self, info: dict[str, Any]) -> None: ...
    def leave(self) -> None: ...
    def is_sleeping(self) -> bool:
        """Or paused."""

    def pause(self, mode: str, *, clear_cache: bool) -> None: ...
    def start(self) -> None: ...
    def finish(self, info: dict[str, Any]) -> None: ...
    def label(self, version: str) -> None: ...
    def wake(self, tags: list[str] | None) -> None: ...

    def load(self, info: dict[str, Any]) -> None:
        self.start()
        self.finish(info)

    def resume(self) -> None:
        """Unlike vLLM's own call of that name, it does nothing while any memory is asleep."""
        self.wake(["scheduling"])


class Offline(Control):
    def __init__(self, llm: Any) -> None:
        self._llm, self._engine = llm, llm.llm_engine
        self._is_core_here = hasattr(self._engine.engine_core, "engine_core")

    def world_size(self) -> int:
        return _world_size(self._engine.vllm_config)

    def is_local(self) -> bool:
        executor = self._engine.vllm_config.parallel_config.distributed_executor_backend
        return self._is_core_here and executor in ("uni", "external_launcher")

    def join(self, info: dict[str, Any]) -> None:
        self._llm.init_weight_transfer_engine({"init_info": info})

    def leave(self) -> None:
        self._llm.shutdown_weight_transfer_engine()

    def is_sleeping(self) -> bool:
        return bool(self._engine.is_sleeping())

    def pause(self, mode: str, *, clear_cache: bool) -> None:
        engine = self._engine
        if mode == "wait" and self._is_core_here:  # Then only the caller steps it.
            if engine.get_num_unfinished_requests():
                raise WeightSyncError(
                    'requests="finish", but this LLM has some that only its caller can finish; '
                    "call wait_for_completion() before swap()"
                )
            mode = "keep"
        if mode == "abort":  # Or `wait_for_completion` would wait for them.
            engine.abort_request(list(engine.output_processor.request_states), internal=True)
        engine.sleep(0, mode)
        if clear_cache:
            if not engine.reset_prefix_cache(reset_running_requests=True, reset_connector=True):
                raise WeightSyncError("it could not reset its prefix cache")
            engine.reset_encoder_cache()

    def start(self) -> None:
        self._llm.start_weight_update()

    def finish(self, info: dict[str, Any]) -> None:
        self._llm.update_weights({"update_info": info})
        self._llm.finish_weight_update()

    def label(self, version: str) -> None:
        self._llm.update_weight_version(version)

    def wake(self, tags: list[str] | None) -> None:
        self._llm.wake_up(tags)


class Async(Control):
    """Its calls are made from another thread than the loop's."""

    def __init__(self, engine: Any, loop: asyncio.AbstractEventLoop) -> None:
        self._engine, self._loop = engine, loop

    def world_size(self) -> int:
        return _world_size(self._engine.vllm_config)

    def join(self, info: dict[str, Any]) -> None:
        self._run(self._engine.collective_rpc("init_weight_transfer_engine", kwargs={"init_info": info}))

    def leave(self) -> None:
        self._run(self._engine.shutdown_weight_transfer_engine())

    def is_sleeping(self) -> bool:
        return bool(self._run(self._engine.is_sleeping()))

    def pause(self, mode: str, *, clear_cache: bool) -> None:
        self._run(self._engine.pause_generation(mode=mode, clear_cache=clear_cache))

    def start(self) -> None:
        self._run(self._engine.start_weight_update())

    def finish(self, info: dict[str, Any]) -> None:
        self._run(self._engine.collective_rpc("update_weights", kwargs={"update_info": info}))
        self._run(self._engine.finish_weight_update())

    def label(self, version: str) -> None:
        self._run(self._engine.update_weight_version(version))

    def wake(self, tags: list[str] | None) -> None:
        self._run(self._engine.wake_up(tags))

    def _run(self, call: Coroutine[Any, Any, Any]) -> Any:
        future = asyncio.run_coroutine_threadsafe(call, self._loop)
        while not wait([future], 1.0).done:
            if self._loop.is_closed():
                raise WeightSyncError("the engine's event loop has been closed")
        return future.result()


class Remote(Control):
    def __init__(self, url: str, api_key: str | None, timeout_s: float) -> None:
        self._call = Server("vLLM", url, api_key, timeout_s, health="health", explain=_explain).call

    def world_size(self) -> int:
        return int(self._call("get_world_size")["world_size"])

    def join(self, info: dict[str, Any]) -> None:
        self._call("init_weight_transfer_engine", {"init_info": info})

    def leave(self) -> None:
        self._call("shutdown_weight_transfer_engine", {})

    def is_sleeping(self) -> bool:
        return bool(self._call("is_sleeping")["is_sleeping"])

    def pause(self, mode: str, *, clear_cache: bool) -> None:
        self._call("pause?" + urlencode({"mode": mode, "clear_cache": clear_cache}), {})

    def start(self) -> None:
        self._call("start_weight_update", {})

    def finish(self, info: dict[str, Any]) -> None:
        self._call("update_weights", {"update_info": info})
        self._call("finish_weight_update", {})

    def label(self, version: str) -> None:
        self._call("update_weight_version", {"new_version": version})

    def wake(self, tags: list[str] | None) -> None:
        self._call("wake_up?" + urlencode({"tags": tags or []}, doseq=True), {})


def _explain(status: int, text: str) -> str:
    remedies = {401: "give the server's key in VLLM_API_KEY", 404: "start the server with VLLM_SERVER_DEV_MODE=1"}
    return remedies.get(status, text)


def _world_size(config: Any) -> int:
    transfer, parallel = config.weight_transfer_config, config.parallel_config
    if not transfer or transfer.backend != "weightsync":
        raise WeightSyncError('start the engine with weight_transfer_config={"backend": "weightsync"}')
    is_external = parallel.distributed_executor_backend == "external_launcher"  # Its world includes data parallelism.
    return int(parallel.world_size if is_external else parallel.world_size_across_dp)

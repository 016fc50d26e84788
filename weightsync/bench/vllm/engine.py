"""The engine's process. It updates one vLLM by every method, back and forth between two checkpoints."""

import os
import time
from collections import defaultdict
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from importlib.metadata import version
from pathlib import Path
from typing import Any

import torch
import transformers

from weightsync.bench.crew import Crew, Member, scratch
from weightsync.bench.errors import BenchError
from weightsync.bench.report import Report, say
from weightsync.bench.vllm.rank import TIMEOUT_S, Trainer
from weightsync.bench.vllm.report import FAR, FAR_INPLACE, NEAR, RELOAD, Settings, Update, report
from weightsync.channel.store import serve
from weightsync.rollout.following.messages import Mode
from weightsync.rollout.vllm import local
from weightsync.rollout.vllm.controls import Offline
from weightsync.rollout.vllm.follower import Follower

_WARM_UPS = 1


@dataclass(frozen=True, slots=True)
class _Checkpoint:
    folder: Path
    answers: list[dict[int, float]]
    """Of an engine started cold on it."""


def measure(settings: Settings) -> Report:
    with ExitStack() as stack:
        near = stack.enter_context(_trainer(None))
        trials: list[tuple[str, Crew[Trainer], Mode]] = [(NEAR, near, "copy")]
        if settings.far_host:
            far = stack.enter_context(_trainer(settings.far_host))
            trials += [(FAR, far, "copy"), (FAR_INPLACE, far, "inplace")]
        store = serve(settings.address, 0)
        folder = stack.enter_context(scratch())
        say("Starting vLLM")
        bench = _Bench(*_write_checkpoints(settings.folder, folder), f"{settings.address}:{store.port}")
        for method, source, mode in trials:
            say(f"Timing {method}, in turns with {RELOAD}")
            bench.time(method, source, mode, settings.rounds)
        return report(settings, version("vllm"), local.device(), bench.updates)


def _trainer(namespace: str | None) -> Crew[Trainer]:
    return Crew({Member("trainer", 0): partial(Trainer, namespace, torch.get_num_threads())})


def _write_checkpoints(model_folder: str, folder: Path) -> tuple[Path, Path]:
    """The model in bf16, and the same with all its tensors changed."""
    transformers.logging.disable_progress_bar()  # type: ignore[no-untyped-call]
    model = transformers.AutoModelForCausalLM.from_pretrained(model_folder, dtype=torch.bfloat16)
    model.save_pretrained(folder / "first")
    for parameter in model.parameters():
        parameter.data.mul_(1 + 2**-5)
    model.save_pretrained(folder / "second")
    os.sync()  # Or the disk would be written during the rounds.
    return folder / "first", folder / "second"


class _Bench:
    def __init__(self, first: Path, second: Path, store: str) -> None:
        self.updates: dict[str, list[Update]] = defaultdict(list)
        self._store = store
        cold = local.start(second, dtype="bfloat16")
        self._other = _Checkpoint(second, local.answers(cold))
        cold.llm_engine.engine_core.shutdown()
        del cold
        # With a weight-transfer backend, vLLM's own reload also takes the faster of its two ways.
        self._llm: Any = local.start(first, dtype="bfloat16", **local.FOLLOWING)
        self._served = _Checkpoint(first, local.answers(self._llm))
        if self._served.answers == self._other.answers:
            raise BenchError("this model's answers do not show which weights it has; choose a trained one")

    def time(self, method: str, source: Crew[Trainer], mode: Mode, rounds: int) -> None:
        source.call(Trainer.open, self._other.folder, local.device(), self._store, method)
        with Follower(self._llm, method, store=self._store, mode=mode, timeout=TIMEOUT_S) as follower:
            for index in range(-_WARM_UPS, rounds):
                self._check(method, self._sync(source, follower), is_timed=index >= 0)
                self._check(RELOAD, self._reload(), is_timed=index >= 0)

    def _sync(self, source: Crew[Trainer], follower: Follower) -> Update:
        source.tell(Trainer.sync)
        follower.swap(follower.version + 1, timeout=TIMEOUT_S)
        end = time.monotonic()
        [(start, nbytes, transport)] = source.answers().values()
        return Update(follower.pause_seconds, end - start, nbytes, transport)

    def _reload(self) -> Update:
        """Between the same calls as a `Follower` makes around its load."""
        control, folder = Offline(self._llm), self._other.folder
        start = time.monotonic()
        control.pause("keep", clear_cache=True)
        self._llm.collective_rpc("reload_weights", kwargs={"weights_path": str(folder)})
        control.label(folder.name)
        control.resume()
        seconds = time.monotonic() - start
        return Update(seconds, seconds, sum(path.stat().st_size for path in folder.glob("*.safetensors")), "disk cache")

    def _check(self, method: str, update: Update, *, is_timed: bool) -> None:
        self._served, self._other = self._other, self._served
        if local.answers(self._llm) != self._served.answers:
            who = "its own reload" if method == RELOAD else f"the update by weightsync ({method})"
            raise BenchError(f"after {who}, vLLM's log-probabilities are not those of a cold start on the same weights")
        if is_timed:
            self.updates[method].append(update)

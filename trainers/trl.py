"""TRL's trainers, syncing through a Sender in place of their own gather and broadcast.

It takes a subclass, not just a callback: in server mode TRL's constructor opens an NCCL group with vLLM. What is
replaced here is private to TRL, and tested with 1.20 and 1.21.
"""

import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, nullcontext
from functools import partial
from importlib import import_module
from typing import Any, Protocol, TypeVar, cast
from unittest.mock import DEFAULT, patch

from transformers import Trainer, TrainerCallback, TrainingArguments

from weightsync.archive.settings import ArchiveLike
from weightsync.channel.store import StoreLike
from weightsync.errors import PlanError, TransportError, WeightSyncError
from weightsync.trainers.deltas.scans import Delta
from weightsync.trainers.renaming import Rename
from weightsync.trainers.sender import Sender, SyncReport

__all__ = ["synced"]

TrainerT = TypeVar("TrainerT", bound=Trainer)


class Follower(Protocol):
    """What is used of `weightsync.rollout.vllm.Follower`, which the trainer's side may not import."""

    @property
    def replica(self) -> str: ...
    @property
    def version(self) -> int: ...
    def swap(self, min_version: int) -> int: ...
    def close(self) -> None: ...


def synced(
    trainer_class: type[TrainerT],
    channel: str = "default",
    *,
    follower: Callable[..., Follower] | None = None,
    store: StoreLike = None,
    transport: str | Sequence[str] = "auto",
    min_replicas: int = 1,
    timeout: float = 60.0,
    rename: Rename | None = None,
    verify: bool = False,
    delta: Delta = "auto",
    archive: ArchiveLike | None = None,
) -> type[TrainerT]:
    """A subclass of `trainer_class`, such as `GRPOTrainer`, that sends its weights on `channel`.

    `train()` syncs before the first generation, after each optimizer step and at its end, and then closes the channel.
    The trainer's `sync_report` is the last sync's `SyncReport`.

    If TRL generates with a vLLM server, `follower` is `weightsync.rollout.vllm.Follower` or a `partial` of it. The main
    process makes one for that server, and each sync ends only when the server has swapped. The other arguments are
    `Sender`'s.
    """
    if not (isinstance(trainer_class, type) and issubclass(trainer_class, Trainer)):
        raise TypeError(f"got {trainer_class!r}; give the trainer's class, as in synced(GRPOTrainer)(model, ...)")
    make_sender = partial(
        Sender,
        channel=channel,
        store=store,
        transport=transport,
        min_replicas=min_replicas,
        timeout=timeout,
        rename=rename,
        verify=verify,
        delta=delta,
        archive=archive,
    )
    members = {
        "_make_sender": staticmethod(make_sender),
        "_make_follower": follower and staticmethod(partial(follower, channel=channel, store=store)),
    }
    is_async = any(base.__name__ == "AsyncGRPOTrainer" for base in trainer_class.__mro__)
    if is_async:
        _require(trainer_class, "_sync_weight_merged", "_init_lora_sync")
    bases = (_AsyncSynced if is_async else _Synced, trainer_class)
    return cast(type[TrainerT], type(trainer_class.__name__, bases, members))


class _Synced(Trainer):
    """For a trainer that generates between its steps, or leaves that to others."""

    _make_sender: Callable[[Any], Sender]
    _make_follower: Callable[[str], Follower] | None
    _sender: Sender | None = None
    _follower: Follower | None = None
    _server_url: str | None = None  # Only the main process talks to vLLM.
    sync_report: SyncReport | None = None

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        config: Any = next((each for each in (*args, *kwargs.values()) if isinstance(each, TrainingArguments)), None)
        uses_vllm = getattr(config, "use_vllm", False)
        if uses_vllm and config.vllm_mode != "server":
            raise ValueError(
                f"with vllm_mode={config.vllm_mode!r} TRL loads the weights into its own engine, and nothing is sent; "
                'set vllm_mode="server", or use the trainer without weightsync'
            )
        if (uses_vllm or isinstance(self, _AsyncSynced)) != bool(self._make_follower):
            raise ValueError(
                "give synced() follower=weightsync.rollout.vllm.Follower if TRL generates with a vLLM server, which "
                "would otherwise never swap, and leave it out if not"
            )
        with _without_nccl() if uses_vllm else nullcontext():
            super().__init__(*args, **kwargs)
        self._ends = ExitStack()
        self._take_over()

    def train(self, *args: Any, **kwargs: Any) -> Any:
        self._sender = None  # One that `evaluate()` made may be from before the model is sharded.
        try:
            # A Sender that sees an error leaves the channel open, for the run that resumes this one.
            with self._ends:
                return super().train(*args, **kwargs)
        finally:
            self._sender = self._follower = None

    def _take_over(self) -> None:
        self.add_callback(_Throughout(self._sync))
        if getattr(self.args, "use_vllm", False):
            _require(self, "vllm_generation")
            generation = cast(Any, self).vllm_generation
            _require(generation, "sync_weights")
            generation.sync_weights = self._sync_unless_synced
            if self.accelerator.is_main_process:
                self._server_url = generation.vllm_client.base_url

    def _sync_unless_synced(self) -> None:
        """TRL is about to generate. Only an `evaluate()` before any `train()` has not synced yet."""
        if not self.sync_report:
            self._sync()

    def _sync(self) -> None:
        if self._server_url and self._make_follower and not self._follower:
            self._follower = self._make_follower(self._server_url)
            self._ends.callback(self._follower.close)
        if not self._sender:
            if any(hasattr(parameter, "ds_id") for parameter in cast(Any, self.model).parameters()):
                raise PlanError("ZeRO-3 flattens parameters, so a rank's piece of one is not a box; use FSDP2")
            self._sender = self._ends.enter_context(self._make_sender(self.model))
        sync = partial(self._sender.sync, self.state.global_step)
        self.sync_report = _sync_and_swap(sync, self._follower) if self._follower else sync()


class _AsyncSynced(_Synced):
    """`AsyncGRPOTrainer` has callbacks of its own for the first sync and the later ones, which end up here."""

    model_version: int
    rollout_worker: Any
    vllm_client: Any

    def _take_over(self) -> None:
        _require(self, "weight_transfer", "vllm_client", "model_version", "rollout_worker")
        self.weight_transfer = None
        self._server_url = self.vllm_client and self.vllm_client.server_url
        self.add_callback(_AtTheEnd(self._sync))

    def _init_lora_sync(self, model: object) -> bool:
        """Whether the adapter goes to the server as a file."""
        return False

    def _sync_weight_merged(self, began_at: float) -> tuple[float, float, float]:
        """Returns when TRL's pause, barrier and transfer ended. vLLM generates throughout, but for its swap."""
        if self.vllm_client and not self.sync_report:
            self.vllm_client.wait_for_server_ready()
        self._sync()
        if self.accelerator.is_main_process:
            # Only now, so that no sample is taken for fresher than it is.
            self.model_version += 1
            self.rollout_worker.update_model_version(self.model_version)
        return began_at, began_at, time.time()


class _AtTheEnd(TrainerCallback):
    def __init__(self, sync: Callable[[], None]) -> None:
        self._sync = sync

    def on_train_end(self, *_: Any, **__: Any) -> None:
        self._sync()  # `load_best_model_at_end` may have changed the weights since the last step.


class _Throughout(_AtTheEnd):
    def on_train_begin(self, *_: Any, **__: Any) -> None:
        self._sync()  # By now the model is sharded, and any checkpoint is loaded.

    def on_step_end(self, *_: Any, **__: Any) -> None:
        self._sync()


def _sync_and_swap(sync: Callable[[], SyncReport], follower: Follower) -> SyncReport:
    """The swap waits beside the sync, as mode="inplace" needs. Closing the follower ends the wait of either."""

    def swap(version: int) -> None:
        try:
            follower.swap(version)
        except BaseException:
            follower.close()
            raise

    with ThreadPoolExecutor(1, "weightsync-swap") as pool:
        swapped = pool.submit(swap, follower.version + 1)
        try:
            report = sync()
            # Other replicas can be enough for the sync, but TRL generates from this one.
            if follower.replica not in report.delivered:
                reason = report.failed.get(follower.replica, "it has left the channel")
                raise TransportError(f"version {report.version} did not reach TRL's vLLM server: {reason}")
            swapped.result()
        except BaseException as error:
            if swapped.done() and (cause := swapped.exception()) and cause is not error:
                error.add_note(f"The server's swap failed: {cause}")
            follower.close()
            raise
    return report


@contextmanager
def _without_nccl() -> Iterator[None]:
    client = import_module("trl.generation.vllm_client").VLLMClient
    _require(client, "init_communicator")
    # From 1.21 the constructor only checks that NCCL would work, and leaves the group to `sync_weights`.
    with patch.multiple(client, create=True, init_communicator=DEFAULT, _check_weight_transfer=DEFAULT):
        yield


def _require(owner: object, *names: str) -> None:
    if missing := [name for name in names if not hasattr(owner, name)]:
        raise WeightSyncError(f"this TRL has no `{missing[0]}`, which weightsync replaces; install trl 1.21")

"""The receiving side of a channel, for a model that knows how to load a checkpoint."""

import logging
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import nullcontext

import torch
from torch import nn

from weightsync.archive.settings import ArchiveLike
from weightsync.channel import arguments
from weightsync.channel.exclusive import ExclusiveCall
from weightsync.channel.store import StoreLike
from weightsync.errors import PlanError, WeightSyncError
from weightsync.rollout.modes import Mode
from weightsync.rollout.receiver import Receiver
from weightsync.rollout.traced import catalog, state
from weightsync.rollout.traced.check import Check
from weightsync.shard import Shard, check_tensor
from weightsync.weights import scales

logger = logging.getLogger(__name__)


class TracedReceiver(Receiver):
    """A `Receiver` for a model with `load_weights(pairs)`, which takes a checkpoint's names and whole tensors.

    The constructor learns from that method which boxes this rank keeps, and where. The model must not run meanwhile,
    and is left as it was. Tensors that the method does more than copy arrive whole, and `swap` hands them to it.

    `checkpoint` gives the names, shapes and dtypes: a folder, a safetensors file, a hub id, or anything that a `Sender`
    takes, which may be on the meta device. `swap` calls `after_load` on each module that has a written tensor in or
    under it, children first. With it, mode="auto" means "copy", and the weights are not lent.

    `frozen` has glob patterns of the checkpoint's names, and of parameters that nothing loads. `padded` has those of
    parameters that the loader fills only in part. The other arguments are `Receiver`'s.
    """

    def __init__(
        self,
        model: nn.Module,
        checkpoint: catalog.Checkpoint,
        channel: str = "default",
        *,
        after_load: Callable[[nn.Module], object] | None = None,
        padded: str | Iterable[str] = (),
        replica: str | None = None,
        rank: int = 0,
        world_size: int = 1,
        store: StoreLike = None,
        transport: str | Sequence[str] = "auto",
        mode: Mode = "auto",
        frozen: str | Iterable[str] = (),
        timeout: float = 60.0,
        archive: ArchiveLike | None = None,
        follow: bool = True,
        lend_weights: bool = True,
    ) -> None:
        _check_model(model)
        if after_load is not None and not callable(after_load):
            raise TypeError(f"after_load must be a function of a module, not {after_load!r}")
        specs = catalog.read(checkpoint)
        with torch.inference_mode(False), state.preserved(model):
            check = Check(model, specs, arguments.globs(frozen), arguments.globs(padded, "padded"))
            self._recipe = recipe = check.recipe()
        if after_load and (mixed := check.partly_frozen()):
            remedy = "so after_load would run on it again at every swap; freeze all of the module, or none"
            raise PlanError([f"{path}: frozen values share a module with written ones, {remedy}" for path in mixed])

        with torch.inference_mode(False):
            self._staged = {
                name: torch.empty(specs[name].shape, dtype=specs[name].dtype, device=check.device)
                for name in recipe.whole
            }
        slots = state.slots(model)
        self._targets = _targets(slots, recipe.direct)
        self._model, self._after_load = model, after_load
        self._layers = state.with_ancestors(model, {slot.module for slot in slots if slot.path in check.written})
        self._begun = self._finished = 0
        self._loading = ExclusiveCall("swap")

        # Scales are paired with values in the order of their boxes.
        shards = sorted(recipe.direct, key=lambda shard: (shard.name, shard.offset))
        shards = scales.attach([*shards, *(Shard(name, tensor) for name, tensor in self._staged.items())], model)
        scales.check_cuts(shards, model)
        if after_load:
            mode = "copy" if mode == "auto" else mode  # Deltas apply to its spare, whatever the step does to weights.
            lend_weights = False
        super().__init__(
            shards,
            channel,
            replica=replica,
            rank=rank,
            world_size=world_size,
            store=store,
            transport=transport,
            mode=mode,
            timeout=timeout,
            archive=archive,
            follow=follow,
            lend_weights=lend_weights,
        )
        nbytes = sum(tensor.nbytes for tensor in self._staged.values())
        logger.info("%d boxes are written directly, and %d bytes go through load_weights", len(recipe.direct), nbytes)

    @property
    def whole(self) -> Mapping[str, str]:
        """The checkpoint's names that arrive whole, and so take extra memory, each with the reason."""
        return dict(self._recipe.whole)

    def swap(self, min_version: int | None = None, *, version: int | None = None, timeout: float | None = None) -> int:
        """As `Receiver.swap`. If the engine's code fails in it, it raises until a newer version has been loaded."""
        with self._loading:
            try:
                version = super().swap(min_version, version=version, timeout=timeout)
            finally:  # Ctrl-C may come just as the bytes have changed.
                if self._swaps != self._begun:
                    self._begun = self._swaps
                    self._finish()
                    self._finished = self._begun
            if self._begun != self._finished:
                raise WeightSyncError(
                    f"loading version {version} broke off, so the model is unusable; call swap({version + 1})"
                )
            return version

    def _finish(self) -> None:
        if moved := [slot.path for slot in self._targets if slot.has_moved()]:
            remedy = "which this version has not reached; make a new TracedReceiver"
            raise PlanError([f"{path}: it has been given other memory, {remedy}" for path in moved])
        with state.addresses_kept(self._model) if self._after_load else nullcontext():
            # Copies, since a loader may change its argument or keep it.
            self._recipe.finish(self._model, lambda name: self._staged[name].clone())
            if self._after_load:
                for layer in self._layers:
                    with state.addresses_kept(layer, recurse=False):  # At once, to free what it allocated.
                        self._after_load(layer)


def _targets(slots: list[state.Slot], shards: list[Shard]) -> list[state.Slot]:
    """The slots that must stay where they are for the shards to reach them."""
    storages = {state.storage_key(shard.tensor) for shard in shards}
    written = [slot for slot in slots if state.storage_key(slot.memory) in storages]
    weights = {state.storage_key(slot.memory) for slot in written if slot.is_weight}  # Views of these come and go.
    return [slot for slot in written if slot.is_weight or state.storage_key(slot.memory) not in weights]


def _check_model(model: nn.Module) -> None:
    if not (isinstance(model, nn.Module) and callable(getattr(model, "load_weights", None))):
        raise TypeError(f"a {type(model).__name__} is not an nn.Module with load_weights(pairs); use Receiver for it")
    for name, parameter in model.named_parameters():
        check_tensor(name, parameter)
        if parameter.numel() and (parameter.is_meta or not parameter.untyped_storage().nbytes()):
            raise PlanError(f"{name}: it has no memory; use to_empty(), or load offloaded weights back first")
    if not any(parameter.numel() for parameter in model.parameters()):
        raise PlanError("there is nothing to receive: the model has no parameters")

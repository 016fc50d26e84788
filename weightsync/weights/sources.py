"""List the shards of a module, a mapping or an iterable of shards."""

import gc
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, TypeAlias

from torch import Tensor, nn

from weightsync.errors import PlanError
from weightsync.shard import Shard, check_tensor
from weightsync.weights import boxes, dtensor, megatron, modules, scales
from weightsync.weights.boxes import Held
from weightsync.weights.hf import conversion
from weightsync.weights.names import plain_names

Weights: TypeAlias = nn.Module | Mapping[str, Tensor] | Iterable[Shard] | Iterable[nn.Module]


def shards(weights: Weights) -> list[Shard]:
    """What a Sender or Receiver would see of `weights`: live views, found without a copy or a collective.

    A module gives its parameters and persistent buffers, a tied one under each of its names. A transformers model
    gives them under the names and shapes that `save_pretrained` writes, and so does a Megatron-Core model or a list of
    its chunks. A mapping's names are taken as given. From both, whatever torch.compile, activation checkpointing, DDP
    or PEFT added to a name is removed, and an FP8 `weight` takes its `weight_scale_inv` as its `quant`.
    """
    if not isinstance(weights, nn.Module | Mapping):
        given = read_iterable(weights)
        return given if isinstance(given, list) else shards(given)
    with _collector_paused():
        named = _module_tensors(weights) if isinstance(weights, nn.Module) else _mapping_tensors(weights)
        found = [Shard(name, view, held.shape, offset) for name, held in named for view, offset in held.boxes]
        return scales.attach(found, weights)


def read_iterable(weights: Iterable[Shard] | Iterable[nn.Module]) -> list[Shard] | nn.Module:
    """Its shards as a list, or Megatron's model chunks as one module, so that their tensors are followed."""
    remedy = "weights are an nn.Module, a mapping from names to tensors, or an iterable of Shards"
    if isinstance(weights, Tensor | str) or not isinstance(weights, Iterable):
        raise PlanError(f"got a {type(weights).__name__}, but {remedy}")
    given: list[Any] = list(weights)
    if given and all(map(megatron.is_model, given)):
        return megatron.join(given)
    for item in given:
        if not isinstance(item, Shard):
            hint = "; put (name, tensor) pairs in a dict()" if isinstance(item, tuple) else ""
            raise PlanError(f"got a {type(item).__name__} among the shards, but {remedy}{hint}")
    return given


def _module_tensors(root: nn.Module) -> list[tuple[str, Held]]:
    megatron_models, tree = megatron.separate(list(modules.walk(root)))
    tensors = _hold_all({name: slot.tensor() for name, slot in modules.slots(tree).items()})
    converted = []
    for prefix, chunks in megatron_models.items():
        converted += [(prefix + name, held) for name, held in megatron.to_checkpoint(chunks, _hold_all)]
    for prefix, model in conversion.outermost_models(tree).items():
        own = {name.removeprefix(prefix): tensors.pop(name) for name in list(tensors) if name.startswith(prefix)}
        converted += [(prefix + name, held) for name, held in conversion.to_checkpoint(model, own)]
    return [*converted, *tensors.items()]


def _mapping_tensors(mapping: Mapping[str, Tensor]) -> list[tuple[str, Held]]:
    names = plain_names(mapping)
    tensors = _hold_all({key: mapping[key] for key in names})
    first_keys: dict[str, str] = {}
    faults = [
        f"{name}: both {first!r} and {key!r} have this name once wrappers' prefixes are removed; leave one out"
        for key, name in names.items()
        if (first := first_keys.setdefault(name, key)) != key and not _same_memory(tensors[first], tensors[key])
    ]
    if faults:
        raise PlanError(faults)
    return [(name, tensors[key]) for name, key in first_keys.items()]


def _hold_all(tensors: dict[str, Tensor]) -> dict[str, Held]:
    held = {}
    faults: list[str] = []
    for name, tensor in tensors.items():
        try:
            held[name] = _hold(name, tensor)
        except PlanError as error:
            faults += error.faults
    if faults:
        raise PlanError(faults)
    return held


def _hold(name: str, tensor: Tensor) -> Held:
    local = dtensor.local_tensor(tensor)
    check_tensor(name, local)
    if local.numel() and not local.is_meta and not local.untyped_storage().nbytes():
        raise PlanError(f"{name}: its storage has been freed, as offloading does; load the weights back first")
    if dtensor.is_dtensor(tensor):
        return dtensor.place(name, tensor, local.detach())
    return boxes.whole(tensor.detach())


def _same_memory(left: Held, right: Held) -> bool:
    def describe(held: Held) -> list[object]:
        return [
            (view.untyped_storage()._cdata, view.storage_offset(), view.shape, view.stride(), view.dtype, offset)
            for view, offset in held.boxes
        ]

    return left.shape == right.shape and describe(left) == describe(right)


@contextmanager
def _collector_paused() -> Iterator[None]:
    """Collections that free nothing cost a quarter of the time to list Kimi K2's 70,000 shards."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()

"""Place a rank's tensors in those of Megatron's distributed checkpoint, as `sharded_state_dict()` declares."""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from weightsync.errors import PlanError
from weightsync.weights.boxes import Box, Held
from weightsync.weights.dtensor import is_dtensor
from weightsync.weights.tracing import trace

Hold = Callable[[dict[str, Tensor]], dict[str, Held]]


def read(model: Any, hold: Hold) -> dict[str, Held]:
    """By Megatron's key. Keys have global layer numbers, and a layer's experts are stacked along a first dimension."""
    parameters = dict(model.named_parameters())
    # `sharded_state_dict()` would gather some of them.
    if sharded := next((name for name, parameter in parameters.items() if is_dtensor(parameter)), None):
        raise PlanError(f"{sharded}: FSDP over a Megatron model is not supported; use its DistributedDataParallel")
    try:
        entries = _entries(model)
        _check_live(entries, parameters, list(model.buffers()))
        local = hold({name: entry.data for name, entry in entries.items()})
        placed: dict[str, Held] = {}
        for name, entry in entries.items():
            for piece, held in _pieces(name, entry, local[name]):
                placed.setdefault(piece.key, Held(tuple(piece.global_shape), [])).boxes.extend(_boxes(piece, held))
    except (AttributeError, AssertionError, KeyError, TypeError) as error:
        raise PlanError(
            f"this {type(model).__name__}'s sharded_state_dict() cannot be read ({error!r:.200}); "
            "the tested version is megatron-core 0.16.1"
        ) from error
    return placed


def _entries(model: Any) -> dict[str, Any]:
    metadata: dict[str, object] = {"non_homogeneous_layers": True}
    if (group := getattr(model.pg_collection, "dp_cp", None)) is not None:
        metadata["dp_cp_group"] = group  # Otherwise Megatron takes the global one, which need not exist.
    state = model.sharded_state_dict(metadata=metadata)
    return {name: entry for name, entry in state.items() if "_extra_state" not in name}


def _check_live(entries: dict[str, Any], parameters: dict[str, Tensor], buffers: list[Tensor]) -> None:
    """A subclass may save copies, which would go stale, or leave out what it trains."""
    own, listed = set(map(id, [*parameters.values(), *buffers])), {id(entry.data) for entry in entries.values()}
    remedy = "describe the model's tensors with Shards"
    faults = [
        f"{name}: sharded_state_dict() gives something other than the model's own tensor; {remedy}"
        for name, entry in entries.items()
        if id(entry.data) not in own
    ] or [
        f"{name}: sharded_state_dict() leaves this parameter out; {remedy}"
        for name, parameter in parameters.items()
        if id(parameter) not in listed
    ]
    if faults:
        raise PlanError(faults)


def _pieces(name: str, entry: Any, local: Held) -> Iterator[tuple[Any, Held]]:
    """Each ShardedTensor of an entry, and the views that hold its data."""
    if not hasattr(entry, "build_fn"):
        yield entry, local
        return
    # Factories may copy, as that of grouped experts does. Traced, they only tell where each element goes.
    with torch.inference_mode(False), torch.no_grad():
        built = entry.build_fn(entry.key, trace(local, entry.data.dtype, frozenset()), entry.replica_id, None)
    for piece in built if isinstance(built, list) else [built]:
        if (held := getattr(piece.data, "held", None)) is None:
            raise PlanError(f"{name}: its checkpoint is computed from it, so it has no views; give Shards instead")
        yield piece, held


def _boxes(piece: Any, held: Held) -> list[Box]:
    for _ in range(piece.prepend_axis_num):
        held = held.unsqueeze(0)
    return [
        Box(view, tuple(int(start + inner) for start, inner in zip(piece.global_offset, offset, strict=True)))
        for view, offset in held.boxes
    ]

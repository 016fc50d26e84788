"""Give a transformers model's tensors the names and shapes that `save_pretrained` writes.

transformers keeps a table of how checkpoints differ from memory: experts stacked, projections fused, prefixes moved.
Its own code applies that table in reverse here, to `Traced` tensors, so the result is views of this rank's memory.

A tensor whose conversion computes, and so has no views, is listed as it is in memory, with `UNCONVERTED` after its
name. It then syncs with the same model, and cannot be mistaken for the checkpoint's tensor.
"""

import sys
from collections import defaultdict
from collections.abc import Collection, Iterator
from copy import deepcopy
from typing import Any

import torch
from torch import nn

from weightsync.errors import PlanError
from weightsync.weights.boxes import Held
from weightsync.weights.libraries import is_instance
from weightsync.weights.modules import plain_copy, walk
from weightsync.weights.tracing import Traced, trace

UNCONVERTED = ":unconverted"


def outermost_models(modules: list[tuple[str, nn.Module]]) -> dict[str, nn.Module]:
    """The transformers models among `walk`'s modules that are not part of another, by prefix."""
    models: dict[str, nn.Module] = {}
    for prefix, module in modules:
        if _is_model(module) and not prefix.startswith(tuple(models)):
            models[prefix] = module
    return models


def to_checkpoint(model: nn.Module, tensors: dict[str, Held]) -> list[tuple[str, Held]]:
    """Convert `tensors`, which have the names that `model` has for them in memory."""
    tensors = tensors | {absent: tensors[present] for absent, present in absent_ties(model, tensors)}
    converted = _revert(model, tensors)
    computed = set().union(*(traced.sources for traced in converted.values() if traced.held is None))
    # What was joined with a computed tensor goes unconverted too, or its memory would be listed in part or twice.
    while joined := [t.sources for t in converted.values() if computed & t.sources and t.sources - computed]:
        computed.update(*joined)

    kept = {name: traced for name, traced in converted.items() if computed.isdisjoint(traced.sources)}
    listed = set().union(*(traced.sources for traced in kept.values()))
    return [
        *((name, traced.held) for name, traced in kept.items() if traced.held is not None),
        *((name + UNCONVERTED, held) for name, held in tensors.items() if name not in listed),
    ]


def _is_model(module: nn.Module) -> bool:
    return is_instance(module, "transformers.modeling_utils", "PreTrainedModel")


def absent_ties(model: Any, names: Collection[str]) -> Iterator[tuple[str, str]]:
    """Each name that the config ties to one of `names` but the model lacks, as a pipeline stage does, and that one."""
    configs = (module.config for module in model.modules() if _is_model(module))
    if not any(getattr(config, "tie_word_embeddings", False) for config in configs):
        return
    groups = defaultdict(list)
    for alias, source in getattr(model, "all_tied_weights_keys", {}).items():
        groups[source].append(alias)
    for source, aliases in groups.items():
        if present := next((name for name in (source, *aliases) if name in names), None):
            yield from ((name, present) for name in (source, *aliases) if name not in names)


def _revert(model: nn.Module, tensors: dict[str, Held]) -> dict[str, Traced]:
    # Inference mode would hand `Traced` composite operations, such as chunk, in place of the few that they are made of.
    with torch.inference_mode(False), torch.no_grad():
        state = {name: trace(held, _dtype(held), frozenset([name])) for name, held in tensors.items()}
        # Before version 5, a model's memory is its checkpoint.
        loading = sys.modules.get("transformers.core_model_loading")
        if loading is None:
            return state
        try:
            # The table is looked up by class name and module path, which wrappers change.
            plain: Any = plain_copy(list(walk(model)), {})
            # Reversing a conversion edits its patterns.
            plain._weight_conversions = deepcopy(getattr(model, "_weight_conversions", None))
            converted: dict[str, Traced] = loading.revert_weight_conversion(plain, state)
        except Exception as error:
            raise PlanError(
                f"transformers cannot convert this {type(model).__name__} to its checkpoint's layout ({error!r}); "
                "give model.state_dict() on both sides, whose names are taken as they are"
            ) from error
    return converted


def _dtype(held: Held) -> torch.dtype:
    return held.boxes[0].view.dtype if held.boxes else torch.float32

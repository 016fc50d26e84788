"""Find the Megatron-Core models in a tree of modules, whose own names for layers and experts are local to a rank."""

import sys
from collections.abc import Iterator
from typing import Any

from torch import nn

from weightsync.errors import PlanError
from weightsync.weights.libraries import is_instance

Tree = list[tuple[str, nn.Module]]

_PARALLEL_LAYERS = ("ColumnParallelLinear", "RowParallelLinear", "VocabParallelEmbedding")


def is_model(value: object) -> bool:
    """Whether `value` is a GPT model, or has one inside."""
    return isinstance(value, nn.Module) and any(map(_is_gpt, value.modules()))


def join(chunks: list[nn.Module]) -> nn.Module:
    if not _is_chunks(joined := nn.ModuleList(chunks)):
        raise PlanError("these Megatron models have the same vp_stage, so they are not one model's chunks; give one")
    return joined


def separate(tree: Tree) -> tuple[dict[str, list[nn.Module]], Tree]:
    """The chunks of each GPT model in `modules.walk`'s tree, and the modules outside them.

    Prefixes lose what Megatron's wrappers add.
    """
    if "megatron.core" not in sys.modules:
        return {}, tree
    models: dict[str, list[nn.Module]] = {}
    others: Tree = []
    parents: dict[str, tuple[str, bool]] = {}  # By walk's prefix: the true one, and whether children add to it.
    for walked, module in tree:
        head, dot, child = walked.removesuffix(".").rpartition(".")
        if walked and head + dot not in parents:
            continue  # Part of a GPT model.
        prefix, names_children = parents.get(head + dot, ("", False))
        prefix += f"{child}." if names_children else ""
        if _is_gpt(module):
            models.setdefault(prefix, []).append(module)
        else:
            _check_other(prefix.removesuffix(".") or "the model", module)
            others.append((prefix, module))
            parents[walked] = prefix, not (_is_wrapper(module) or _is_chunks(module))
    return models, others


def check_gathered(root: nn.Module) -> None:
    """Raises if the distributed optimizer has left its gather to the next forward pass. It is no collective."""
    for ddp in _data_parallels(root) if "megatron.core" in sys.modules else ():
        if not (ddp.ddp_config.use_distributed_optimizer and ddp.ddp_config.overlap_param_gather):
            continue
        # Reducing the gradients clears `param_gather_dispatched`, and it is clear before the first gather too.
        groups = (*ddp.bucket_groups, *ddp.expert_parallel_bucket_groups)
        if any(not group.param_gather_dispatched or group.param_gather_handle is not None for group in groups):
            raise PlanError(
                "with overlap_param_gather, Megatron's parameters lack the other ranks' updates until they are "
                "gathered; call start_param_sync(force_sync=True) on every model chunk before each sync"
            )


def _data_parallels(module: nn.Module) -> Iterator[Any]:
    if _is_ddp(module):
        yield module
    elif _is_gpt(module):
        # A model that was taken out of its wrapper still has the hook with which that one gathers.
        cells = (cell for hook in module._forward_pre_hooks.values() for cell in getattr(hook, "__closure__", ()) or ())
        yield from filter(_is_ddp, (cell.cell_contents for cell in cells))
    else:
        for child in module.children():
            yield from _data_parallels(child)


def _is_gpt(module: nn.Module) -> bool:
    return is_instance(module, "megatron.core.models.gpt.gpt_model", "GPTModel")


def _is_ddp(value: object) -> bool:
    return is_instance(value, "megatron.core.distributed", "DistributedDataParallel")


def _is_wrapper(module: nn.Module) -> bool:
    return _is_ddp(module) or is_instance(module, "megatron.core.transformer.module", "Float16Module")


def _is_chunks(module: nn.Module) -> bool:
    """Whether `module` lists the virtual stages of one model. Several whole models keep their numbers."""
    if not isinstance(module, nn.ModuleList) or not all(map(is_model, module)):
        return False
    models: list[Any] = [each for chunk in module for each in chunk.modules() if _is_gpt(each)]
    return len({model.vp_stage for model in models}) == len(models)


def _check_other(path: str, module: Any) -> None:
    kind = type(module).__name__
    if is_instance(module, "megatron.core.distributed.data_parallel_base", "_BaseDataParallel") and not _is_ddp(module):
        raise PlanError(f"{path}: Megatron's {kind} is not supported; use its DistributedDataParallel")
    is_megatrons = is_instance(module, "megatron.core.transformer.module", "MegatronModule") or any(
        is_instance(module, "megatron.core.tensor_parallel.layers", layer) for layer in _PARALLEL_LAYERS
    )
    if is_megatrons and not is_model(module):
        raise PlanError(
            f"{path}: a {kind} holds one rank's part of a Megatron model, and only a GPTModel's checkpoint is known; "
            "give the GPTModel, or describe the tensors with Shards"
        )

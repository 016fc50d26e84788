"""See through PEFT's wrappers, and tell which adapters their base weights lack."""

from typing import Any

from torch import nn

from weightsync.errors import PlanError
from weightsync.weights.libraries import is_instance


def is_adapted(module: nn.Module) -> bool:
    """Whether `module` is a layer whose adapters can be merged, disabled or switched while its tensors stay put."""
    return is_tuner_layer(module) or is_instance(module, "peft.utils.other", "AuxiliaryTrainingWrapper")


def applied_adapters(layer: Any) -> list[str]:
    """The adapters that an adapted layer's forward pass uses, and that its base weights do not contain."""
    if layer.disable_adapters:
        return []
    merged = getattr(layer, "merged_adapters", ())
    active = [adapter for adapter in layer.active_adapters if adapter not in merged]
    if not active:
        return []
    attributes = [getattr(layer, name, None) for name in layer.adapter_layer_names]
    tables = [table for table in attributes if isinstance(table, nn.ModuleDict | nn.ParameterDict)]
    return [adapter for adapter in active if any(adapter in table for table in tables)]


def adapted_module(module: Any, path: str) -> nn.Module | None:
    """The module that `module` stands for, if it is one of PEFT's wrappers."""
    inner: nn.Module | None = None
    if is_instance(module, "peft", "PeftModel") or is_instance(module, "peft", "PeftMixedModel"):
        if any(getattr(config, "is_prompt_learning", False) for config in module.peft_config.values()):
            raise PlanError(
                f"{path}: a learned prompt cannot be merged into the weights, so rollouts would run without it; "
                "to sync the base weights alone, give get_base_model()"
            )
        inner = module.base_model
    elif is_instance(module, "peft.tuners.tuners_utils", "BaseTuner"):
        inner = module.model
    elif is_tuner_layer(module):
        inner = module.base_layer
    elif is_instance(module, "peft.utils.other", "ModulesToSaveWrapper"):
        adapters = applied_adapters(module)
        inner = module.modules_to_save[adapters[0]] if adapters else module.original_module
    elif is_instance(module, "peft.utils.other", "TrainableTokensWrapper"):
        inner = module.token_adapter
    elif is_instance(module, "peft.tuners.adaption_prompt", "AdaptionPromptModel"):
        raise PlanError(f"{path}: adaption prompts cannot be merged into the weights; give a mapping of what to sync")
    return inner


def is_tuner_layer(module: nn.Module) -> bool:
    return is_instance(module, "peft.tuners.tuners_utils", "BaseTunerLayer")


def state(layer: Any) -> tuple[list[str], bool]:
    """What decides how an adapted layer is read: its applied adapters, and whether disabled ones are still merged."""
    return applied_adapters(layer), bool(layer.disable_adapters and getattr(layer, "merged_adapters", ()))


def refuse_unmerged(layer: nn.Module, path: str) -> None:
    """Raises unless the base weights of a tuner layer are all that it computes with."""
    applied, is_left_merged = state(layer)
    if is_left_merged:
        raise PlanError(
            f"{path}: adapters are disabled but still merged into the weights; call unmerge_adapter() first"
        )
    if applied:
        raise PlanError(
            f"{path}: the PEFT adapter {applied[0]!r} is active but not merged, so the base weights lack what it has "
            "learned; call merge_adapter() first, or work under disable_adapter() for the base weights alone, or use "
            "weightsync.adapter_shards() for the adapter alone. Only a Sender that is given the model itself merges"
        )

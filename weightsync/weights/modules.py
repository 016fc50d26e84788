"""Find a module's parameters and persistent buffers, under the names that they would have without wrappers.

This reads the modules' own tables. `state_dict()` would run hooks, which reshard or gather.
"""

import sys
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from torch import Tensor, nn

from weightsync.errors import PlanError
from weightsync.weights.adapters import adapted_module
from weightsync.weights.loaded import is_instance
from weightsync.weights.names import FSDP1_FAULT, FSDP1_WRAPPED, WRAPPED


class Slot(NamedTuple):
    """Where a module keeps a tensor. The tensor may be replaced, but its slot stays."""

    table: Mapping[str, Any]
    key: str
    fsdp: Any  # The FSDPParam that manages the tensor, or None.

    def tensor(self) -> Tensor:
        # Around a forward pass FSDP2 lends the module a gathered copy, which the optimizer does not update.
        lent = self.fsdp is not None and is_gathered(self.fsdp)
        tensor: Tensor = self.fsdp.sharded_param if lent else self.table[self.key]
        return tensor


def is_gathered(fsdp_param: Any) -> bool:
    return bool(fsdp_param.sharded_state._name_ != "SHARDED")


def walk(module: nn.Module, prefix: str = "") -> Iterator[tuple[str, nn.Module]]:
    """Each module that is not a wrapper, parents first, with the prefix of its tensors' names."""
    module = unwrap(module, prefix)
    yield prefix, module
    for name, child in module._modules.items():
        if child is not None:
            yield from walk(child, f"{prefix}{name}.")


def unwrap(module: nn.Module, prefix: str = "") -> nn.Module:
    """The module inside any number of wrappers."""
    path = prefix.removesuffix(".") or "the model"
    children = module._modules
    if FSDP1_WRAPPED in children or "_flat_param" in module._parameters:
        raise PlanError(f"{path}: {FSDP1_FAULT}")
    if isinstance(module, nn.parallel.DistributedDataParallel | nn.DataParallel):
        inner = children["module"]
    else:
        inner = next((children[name] for name in WRAPPED if name in children), None)
    if inner is None and "peft" in sys.modules:
        inner = adapted_module(module, path)
    return module if inner is None else unwrap(inner, prefix)


def slots(modules: list[tuple[str, nn.Module]]) -> dict[str, Slot]:
    """The slot of each parameter and persistent buffer of `walk`'s modules. A tied tensor is under all its names."""
    managed = _fsdp_params()
    found = {}
    for prefix, module in modules:
        for key, parameter in module._parameters.items():
            if parameter is not None:
                found[prefix + key] = Slot(module._parameters, key, managed.get((id(module), key)))
        for key, buffer in module._buffers.items():
            if buffer is not None and key not in module._non_persistent_buffers_set:
                found[prefix + key] = Slot(module._buffers, key, None)
    return found


def _fsdp_params() -> dict[tuple[int, str], Any]:
    """Every FSDP2 parameter of the process, by its module's id and its key: the owner may be above the given module."""
    registry = getattr(sys.modules.get("torch.distributed._composable_state"), "_module_state_mapping", ())
    managed = {}
    for owner in list(registry):
        if not is_instance(owner, "torch.distributed.fsdp", "FSDPModule"):
            continue
        state = owner._get_fsdp_state()
        groups = state._fsdp_param_groups if hasattr(state, "_fsdp_param_groups") else [state._fsdp_param_group]
        for param in (param for group in groups if group is not None for param in group.fsdp_params):
            info = param._module_info
            managed[id(info.module), info.param_name] = param
            for module, key in zip(info.shared_modules, info.shared_param_names, strict=True):
                managed[id(module), key] = param
    return managed

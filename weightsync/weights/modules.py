"""Find a module's parameters and persistent buffers, under the names that they would have without wrappers.

This reads the modules' own tables. `state_dict()` would run hooks, which reshard or gather.
"""

import sys
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from torch import Tensor, nn

from weightsync.errors import PlanError
from weightsync.weights.libraries import is_instance
from weightsync.weights.names import FSDP1_FAULT, FSDP1_WRAPPED, WRAPPED
from weightsync.weights.peft.wrappers import adapted_module, is_tuner_layer, refuse_unmerged

# PEFT's tuner layers, outermost first, each with the prefix of the module that it wraps.
Tuners = list[tuple[str, Any]]
Managed = dict[tuple[int, str], Any]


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


def walk(module: nn.Module, prefix: str = "", tuners: Tuners | None = None) -> Iterator[tuple[str, nn.Module]]:
    """Each module that is not a wrapper, parents first, with the prefix of its tensors' names.

    An adapter that is not merged is refused, unless the caller takes `tuners` and so answers for it.
    """
    module = unwrap(module, prefix, tuners)
    yield prefix, module
    for name, child in module._modules.items():
        if child is not None:
            yield from walk(child, f"{prefix}{name}.", tuners)


def unwrap(module: nn.Module, prefix: str = "", tuners: Tuners | None = None) -> nn.Module:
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
        if is_tuner_layer(module):
            if tuners is None:
                refuse_unmerged(module, path)
            else:
                tuners.append((prefix, module))
    return module if inner is None else unwrap(inner, prefix, tuners)


def plain_copy(modules: list[tuple[str, nn.Module]], parameters: Mapping[str, Tensor]) -> nn.Module:
    """`walk`'s modules as a tree with no wrappers. It shares their tensors, except where `parameters` names others."""
    copies: dict[str, nn.Module] = {}
    for prefix, module in reversed(modules):
        copies[prefix] = plain = object.__new__(own_class(module))
        vars(plain).update(
            vars(module),
            _modules={name: copies[f"{prefix}{name}."] for name, child in module._modules.items() if child is not None},
            _parameters={key: parameters.get(prefix + key, value) for key, value in module._parameters.items()},
        )
    return copies[""]


def own_class(module: nn.Module) -> type[nn.Module]:
    """FSDP2 makes a subclass: FSDPLlamaModel(FSDPModule, LlamaModel)."""
    kind = type(module)
    return kind.__bases__[-1] if is_instance(module, "torch.distributed.fsdp", "FSDPModule") else kind


def slots(modules: list[tuple[str, nn.Module]]) -> dict[str, Slot]:
    """The slot of each parameter and persistent buffer of `walk`'s modules. A tied tensor is under all its names."""
    managed = fsdp_params()
    found = {}
    for prefix, module in modules:
        for key, parameter in module._parameters.items():
            if parameter is not None:
                found[prefix + key] = slot(module, key, managed)
        for key, buffer in module._buffers.items():
            if buffer is not None and key not in module._non_persistent_buffers_set:
                found[prefix + key] = Slot(module._buffers, key, None)
    return found


def slot(module: nn.Module, key: str, managed: Managed) -> Slot:
    return Slot(module._parameters, key, managed.get((id(module), key)))


def fsdp_params() -> Managed:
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

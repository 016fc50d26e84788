"""Take out of a mapping's keys what wrappers put into a `state_dict()`."""

import re
from collections.abc import Collection, Iterable

from weightsync.errors import PlanError

# The attributes under which torch.compile and activation checkpointing keep the module that they wrap.
WRAPPED = ("_orig_mod", "_checkpoint_wrapped_module")
FSDP1_WRAPPED = "_fsdp_wrapped_module"
FSDP1_FAULT = (
    "FSDP1 flattens parameters, so a rank's piece of one is not a box; "
    "shard the model with torch.distributed.fsdp.fully_shard (FSDP2)"
)

_ANYWHERE = re.compile(rf"(?<![^.])(?:{'|'.join(WRAPPED)}|base_layer|modules_to_save\.[^.]+)\.")
_ROOT_PREFIXES = ("module.", "base_model.model.")  # DDP's and PEFT's.


def plain_names(keys: Iterable[str]) -> dict[str, str]:
    """The checkpoint name of each key, without the keys of modules that PEFT has replaced by trained copies."""
    keys = list(keys)
    for key in keys:
        if not isinstance(key, str):
            raise PlanError(f"the mapping has the key {key!r}; its keys must be checkpoint names, as strings")
        if FSDP1_WRAPPED in key or key.endswith("_flat_param"):
            raise PlanError(f"{key}: {FSDP1_FAULT}")
    _refuse_adapters(keys)

    copied = {key.partition("modules_to_save.")[0] for key in keys if "modules_to_save." in key}
    replaced = tuple(f"{prefix}original_module." for prefix in copied)
    names = {key: _ANYWHERE.sub("", key) for key in keys if not key.startswith(replaced)}
    # Models have children called "module" too, so only a prefix of every key is taken for a wrapper's.
    while names and (prefix := _shared_prefix(names.values())):
        names = {key: name.removeprefix(prefix) for key, name in names.items()}
    return names


def _shared_prefix(names: Collection[str]) -> str | None:
    return next((prefix for prefix in _ROOT_PREFIXES if all(name.startswith(prefix) for name in names)), None)


def _refuse_adapters(keys: list[str]) -> None:
    """Whatever lies beside a `base_layer` is an adapter, and keys do not tell whether it has been merged."""
    layers = {key.partition("base_layer.")[0] for key in keys if ".base_layer." in f".{key}"}
    if not layers:
        return
    for key in keys:
        parents = (key[: match.end()] for match in re.finditer(r"^|\.", key))
        if ".base_layer." not in f".{key}" and not layers.isdisjoint(parents):
            raise PlanError(
                f"{key}: a mapping does not tell whether this PEFT adapter is merged into its base weight; "
                "give the model itself, whose LoRA a Sender merges, or leave out the adapter's keys for the base alone"
            )

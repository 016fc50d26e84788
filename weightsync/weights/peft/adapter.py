"""A PEFT adapter by itself, under the names that it has in adapter_model.safetensors."""

import sys
from typing import Any

import torch
from torch import Tensor, nn

from weightsync.errors import PlanError
from weightsync.shard import Shard
from weightsync.weights import modules, sources
from weightsync.weights.libraries import is_instance
from weightsync.weights.peft.wrappers import is_tuner_layer


def adapter_shards(model: nn.Module, adapter: str | None = None) -> list[Shard]:
    """Live shards of one adapter of `model`, a `PeftModel`, for a Sender or a Receiver that syncs only the adapter.

    `adapter` is its name, by default the active one's. The shards have the names that `save_pretrained` writes, and
    include `modules_to_save`. Nothing is gathered.
    """
    peft_model: Any = next((each for each in model.modules() if is_instance(each, "peft", "PeftModel")), None)
    if peft_model is None:
        raise PlanError(f"a {type(model).__name__} is not a PeftModel; give what peft.get_peft_model() returned")
    chosen = list(peft_model.active_adapters) if adapter is None else [adapter]
    if len(chosen) != 1 or chosen[0] not in peft_model.peft_config:
        raise PlanError(f"{chosen} is not one of the model's adapters; name one of {list(peft_model.peft_config)}")
    if any(chosen[0] in layer.merged_adapters for layer in filter(is_tuner_layer, peft_model.modules())):
        raise PlanError(
            f"the adapter {chosen[0]!r} is merged into the base weights, so the model no longer computes with its "
            "tensors; call unmerge_adapter() first"
        )

    # PEFT chooses and names the tensors. It gets tokens in their place, since it would gather and copy DTensors.
    tensors = _state(peft_model)
    tokens = {key: torch.empty(0) for key in tensors}
    held = {id(token): tensors[key] for key, token in tokens.items()}
    saved = sys.modules["peft"].get_peft_model_state_dict(peft_model, tokens, chosen[0], save_embedding_layers=False)
    found = []
    for key, token in saved.items():
        name = key.replace("_orig_mod.", "")
        if id(token) not in held:
            raise PlanError(f"{name}: PEFT computes it when it saves, so it has no live view; merge the adapter")
        # A mapping's keys lose PEFT's prefix, which the file has. Its dots are what makes it one.
        for shard in sources.shards({name.replace(".", "/"): held[id(token)]}):
            found.append(Shard(name, shard.tensor, shard.shape, shard.offset))
    return found


def _state(root: nn.Module) -> dict[str, Tensor]:
    """What `state_dict()` gives, without running its hooks."""
    tree = [
        (f"{path}.".lstrip(".").replace("_checkpoint_wrapped_module.", ""), module)
        for path, module in root.named_modules(remove_duplicate=False)
    ]
    return {key: slot.tensor() for key, slot in modules.slots(tree).items()}

"""The names, shapes and dtypes of a model's checkpoint, without its values and without a trainer."""

import copy
from pathlib import Path
from typing import Any

import torch
import transformers
from safetensors import safe_open

from weightsync.errors import PlanError
from weightsync.fp8 import SCALE_SUFFIX
from weightsync.weights import shards

Shapes = dict[str, tuple[int, ...]]


def shapes(model_config: Any) -> Shapes:
    """As a transformers trainer names them. Only for a model that transformers lacks are the files asked."""
    config = model_config.hf_config
    kinds = (getattr(transformers, name, None) for name in config.architectures or ())
    if kind := next(filter(None, kinds), None):
        return _of_model(kind, config)
    if found := _of_files(model_config):
        return found
    raise PlanError(
        f"cannot list the tensors of {model_config.model}: transformers {transformers.__version__} has none of the "
        f"architectures {config.architectures}, and no safetensors files of the model are on this machine; "
        "give vLLM the folder of a checkpoint"
    )


def _of_model(kind: Any, config: Any) -> Shapes:
    # vLLM has config classes of its own for some models.
    config = copy.deepcopy(config) if type(config) is kind.config_class else kind.config_class(**config.to_dict())
    with torch.device("meta"):
        model = kind(config)
    # A tied weight is in a checkpoint once, under its first name.
    first = {}
    for shard in reversed(shards(model)):
        view = shard.tensor
        first[view.untyped_storage()._cdata, view.storage_offset(), view.shape, view.stride()] = shard
    return {shard.name: shard.shape for shard in reversed(first.values())}


def _of_files(model_config: Any) -> Shapes:
    folder = Path(model_config.model)
    if not folder.is_dir():
        from huggingface_hub import try_to_load_from_cache

        cached = try_to_load_from_cache(model_config.model, "config.json", revision=model_config.revision)
        if not isinstance(cached, str):
            return {}
        folder = Path(cached).parent
    found = {}
    for path in sorted(folder.glob("model*.safetensors")):
        with safe_open(path, "pt") as file:
            found.update({name: tuple(file.get_slice(name).get_shape()) for name in file.keys()})  # noqa: SIM118
    return {name: shape for name, shape in found.items() if not name.endswith(SCALE_SUFFIX)}

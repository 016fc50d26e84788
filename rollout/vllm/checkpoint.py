"""The names, shapes and dtypes of a model's checkpoint, without its values and without a trainer."""

import copy
from pathlib import Path
from typing import Any

import torch
import transformers

from weightsync.errors import PlanError
from weightsync.fp8 import SCALE_SUFFIX
from weightsync.models import cached
from weightsync.weights.hf.files import listing
from weightsync.weights.hf.meta import named_class, tied_shards

Shapes = dict[str, tuple[int, ...]]


def shapes(model_config: Any) -> Shapes:
    """As a transformers trainer names them. Only for a model that transformers lacks are the files asked."""
    config = model_config.hf_config
    if kind := named_class(config):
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
    return {first.name: first.shape for first, *_ in tied_shards(model)}


def _of_files(model_config: Any) -> Shapes:
    local = Path(model_config.model)
    folder = local if local.is_dir() else cached(model_config.model, model_config.revision)
    found = listing(folder) if folder else {}
    return {name: each.shape for name, each in found.items() if not name.endswith(SCALE_SUFFIX)}

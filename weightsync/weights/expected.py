"""What a transformers model expects of its checkpoint, found without memory for its weights."""

from pathlib import Path
from typing import Any

import torch
from torch import nn

from weightsync.models import meta_model, model_config
from weightsync.shard import Shard
from weightsync.weights import shards

CONFIG = "config.json"


def named_class(config: Any) -> Any:
    """The first of a config's architectures that transformers has, or None."""
    import transformers

    return next(filter(None, (getattr(transformers, name, None) for name in config.architectures or ())), None)


def model_of(folder: Path) -> Any:
    """A folder's, on the meta device. None without a config, or if transformers is missing or lacks the model."""
    if not (folder / CONFIG).is_file():
        return None
    try:
        config = model_config(folder)
        kind = named_class(config)
        with torch.device("meta"):
            return kind(config) if kind else meta_model(config)
    except Exception:  # Each model refuses a config in its own way.
        return None


def tied_shards(model: nn.Module) -> list[list[Shard]]:
    """The shards of each view, most of them alone. A checkpoint has a tied tensor only under the first's name."""
    groups: dict[object, list[Shard]] = {}
    for shard in shards(model):
        view = shard.tensor
        place = (view.untyped_storage()._cdata, view.storage_offset(), view.shape, view.stride())
        groups.setdefault(place, []).append(shard)
    return list(groups.values())

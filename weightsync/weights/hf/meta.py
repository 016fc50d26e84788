"""What a transformers model expects of its checkpoint, found without memory for its weights."""

from collections.abc import Collection, Mapping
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
    # These are names in memory, to which a checkpoint may add a prefix.
    aliases = tuple(getattr(model, "all_tied_weights_keys", ()))
    return [sorted(group, key=lambda shard: shard.name.endswith(aliases)) for group in groups.values()]


def tied_names(model: nn.Module | None, names: Collection[str], settings: Mapping[str, Any]) -> list[list[str]]:
    """Those of `tied_shards`. Without a model, only the usual tie that a config declares among a checkpoint's names."""
    if model is not None:
        return [[shard.name for shard in group] for group in tied_shards(model)]
    embeddings = [name for name in names if name.endswith(("embed_tokens.weight", "wte.weight"))]
    return [[*embeddings, "lm_head.weight"]] if settings.get("tie_word_embeddings") and len(embeddings) == 1 else []

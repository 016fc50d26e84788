"""The names, shapes and dtypes of a checkpoint's tensors. No values are read."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple, TypeAlias

import torch

from weightsync.archive.heads import STORED_DTYPES
from weightsync.errors import PlanError, UsageError
from weightsync.models import cached, locate, meta_model, model_config
from weightsync.shard import with_scales
from weightsync.weights import Weights, shards
from weightsync.weights.hf.files import listing

Checkpoint: TypeAlias = str | os.PathLike[str] | Weights

_DTYPES = {stored: name for name, (stored, _) in STORED_DTYPES.items() if name != "complex64"}  # It has no probe.


class Spec(NamedTuple):
    shape: tuple[int, ...]
    dtype: torch.dtype


Catalog: TypeAlias = Mapping[str, Spec]


def read(checkpoint: Checkpoint) -> dict[str, Spec]:
    if not isinstance(checkpoint, str | os.PathLike):
        return {shard.name: Spec(shard.shape, shard.tensor.dtype) for shard in with_scales(shards(checkpoint))}
    located = locate(os.fspath(checkpoint))
    path = Path(located)
    return (_from_files(path) if path.is_absolute() else _from_hub(located)) or _from_config(located)


def _from_files(path: Path) -> dict[str, Spec]:
    return {name: _spec(name, each.shape, each.dtype) for name, each in listing(path).items()}


def _from_hub(hub_id: str) -> dict[str, Spec]:
    from huggingface_hub import get_safetensors_metadata
    from huggingface_hub.errors import NotASafetensorsRepoError

    if (folder := cached(hub_id)) and any(folder.glob("*.safetensors")):
        return _from_files(folder)
    try:
        files = get_safetensors_metadata(hub_id).files_metadata.values()
    except NotASafetensorsRepoError:
        return {}
    except Exception as error:  # The hub's client lets its HTTP library's errors through.
        raise PlanError(
            f"{hub_id} is not a local path, and its safetensors headers could not be fetched from the Hugging Face hub "
            f"({error!r}); check the name, or give a local copy's path"
        ) from None
    return {name: _spec(name, each.shape, each.dtype) for file in files for name, each in file.tensors.items()}


def _from_config(located: str) -> dict[str, Spec]:
    try:
        config = model_config(located)
        if getattr(config, "quantization_config", None):
            raise UsageError(
                f"{located}: a config does not tell which tensors are quantised; add its safetensors files"
            )
        return read(meta_model(config))
    except UsageError as error:
        raise PlanError(str(error)) from None


def _spec(name: str, shape: Sequence[int], dtype: str) -> Spec:
    if not hasattr(torch, _DTYPES.get(dtype, "")):
        raise PlanError(f"{name}: the checkpoint has it as {dtype}, which cannot be synced; use one of {list(_DTYPES)}")
    return Spec(tuple(shape), getattr(torch, _DTYPES[dtype]))

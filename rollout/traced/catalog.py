"""The names, shapes and dtypes of a checkpoint's tensors. No values are read."""

import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias

import torch

from weightsync.errors import PlanError, UsageError
from weightsync.models import locate, meta_model, model_config
from weightsync.shard import with_scales
from weightsync.weights import Weights, shards

Checkpoint: TypeAlias = str | os.PathLike[str] | Weights

_INDEX = "model.safetensors.index.json"
_MAX_HEADER_BYTES = 100_000_000  # As in the safetensors library.
_DTYPES = {
    "BOOL": "bool",
    "BF16": "bfloat16",
    "F8_E4M3": "float8_e4m3fn",
    "F8_E5M2": "float8_e5m2",
    "F8_E8M0": "float8_e8m0fnu",
    **{f"F{bits}": f"float{bits}" for bits in (16, 32, 64)},
    **{f"I{bits}": f"int{bits}" for bits in (8, 16, 32, 64)},
    "U8": "uint8",
}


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
    try:
        if (path / _INDEX).is_file():  # Beside an index there may be a second copy of the model, under other names.
            files = [
                path / name for name in sorted(set(json.loads((path / _INDEX).read_bytes())["weight_map"].values()))
            ]
        else:
            files = [path] if path.suffix == ".safetensors" else sorted(path.glob("*.safetensors"))
        headers = [_header(file) for file in files]
        return {
            name: _spec(name, entry["shape"], entry["dtype"])
            for header in headers
            for name, entry in header.items()
            if name != "__metadata__"
        }
    except (OSError, ValueError, LookupError, TypeError, AttributeError) as error:
        raise PlanError(f"{path}: cannot read its safetensors headers ({error!r}); download it again") from None


def _header(file: Path) -> Any:
    with file.open("rb") as stream:
        nbytes = int.from_bytes(stream.read(8), "little")
        if nbytes > _MAX_HEADER_BYTES:
            raise ValueError(f"{file.name} does not start with a header")
        return json.loads(stream.read(nbytes))


def _from_hub(hub_id: str) -> dict[str, Spec]:
    from huggingface_hub import get_safetensors_metadata, try_to_load_from_cache
    from huggingface_hub.errors import NotASafetensorsRepoError

    if isinstance(config := try_to_load_from_cache(hub_id, "config.json"), str):
        folder = Path(config).parent
        if any(folder.glob("*.safetensors")):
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


def _spec(name: str, shape: list[int], dtype: str) -> Spec:
    if not hasattr(torch, _DTYPES.get(dtype, "")):
        raise PlanError(f"{name}: the checkpoint has it as {dtype}, which cannot be synced; use one of {list(_DTYPES)}")
    return Spec(tuple(shape), getattr(torch, _DTYPES[dtype]))

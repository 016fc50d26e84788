"""A Hugging Face checkpoint as shards of its mapped files, under the names that a model loaded from it has."""

import json
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from fnmatch import fnmatch
from pathlib import Path
from typing import Any, Self

import torch
from torch import Tensor

from weightsync.archive.configs import scrubbed
from weightsync.archive.format import FILE_NAME, MAX_EXTRA_BYTES
from weightsync.errors import PlanError, UsageError
from weightsync.fp8 import SCALE_SUFFIX
from weightsync.models import download, locate
from weightsync.shard import BlockFP8, Shard
from weightsync.weights.hf.files import INDEX, listing
from weightsync.weights.hf.meta import model_of, tied_names
from weightsync.weights.scales import declared_format

# No code: a model's own is never run, nor passed on.
_EXTRAS = (
    *("config.json", "generation_config.json", "*processor_config.json", "chat_template.*", "tokenizer*.json"),
    *("special_tokens_map.json", "added_tokens.json", "vocab.*", "merges.txt", "*.model", "*.tiktoken"),
)
_HUB_FILES = ("model*.safetensors", INDEX, *_EXTRAS)


@dataclass(frozen=True)
class Pretrained:
    shards: list[Shard]
    extras: dict[str, bytes]
    """Its configs and its tokenizer, by file name."""

    @classmethod
    def open(cls, model: str) -> Self:
        """`model` is a folder, or an id on the hub. Raises `UsageError` if it is no checkpoint."""
        folder = _folder(model, _HUB_FILES)
        try:
            tensors, extras = _tensors(folder), _extras(folder)
            settings = json.loads(extras.get("config.json", "{}"))
            return cls(_with_scales(_as_loaded(tensors, folder, settings), settings), extras)
        except PlanError as error:
            raise UsageError(str(error)) from None
        except OSError as error:
            raise UsageError(f"cannot read the checkpoint in {folder}: {error}") from None


def extras_at(model: str) -> dict[str, bytes]:
    """Only the configs and the tokenizer of a folder or an id. Raises `UsageError` if it has none."""
    folder = _folder(model, _EXTRAS)
    try:
        extras = _extras(folder)
    except OSError as error:
        raise UsageError(f"cannot read the checkpoint in {folder}: {error}") from None
    if not extras:
        raise UsageError(f"{folder} has no config and no tokenizer; give a folder that save_pretrained() wrote")
    return extras


def _folder(model: str, hub_files: Sequence[str]) -> Path:
    located = locate(model)
    folder = Path(located) if Path(located).is_absolute() else download(located, hub_files)
    if not folder.is_dir():
        raise UsageError(f"no checkpoint at {folder}; give a model's folder, or an id on the Hugging Face hub")
    return folder


def _tensors(folder: Path) -> dict[str, Tensor]:
    from safetensors import SafetensorError, safe_open

    names: dict[Path, list[str]] = {}
    for name, listed in listing(folder).items():
        names.setdefault(listed.file, []).append(name)
    if not names:
        raise UsageError(f"{folder} has no safetensors weights; save the model there with save_pretrained()")
    tensors: dict[str, Tensor] = {}
    for path, wanted in names.items():
        try:
            with safe_open(path, "pt") as file:
                tensors |= {name: file.get_tensor(name) for name in wanted}
        except SafetensorError as error:
            raise UsageError(f"{path} is damaged ({error}); download or save the model again") from None
    return tensors


def _extras(folder: Path) -> dict[str, bytes]:
    extras = {}
    for path in sorted(folder.iterdir()):
        is_extra = any(fnmatch(path.name, pattern) for pattern in _EXTRAS) and path.suffix != ".py"
        if not (is_extra and path.is_file() and re.fullmatch(FILE_NAME, path.name)):
            continue
        if path.stat().st_size > MAX_EXTRA_BYTES:
            raise UsageError(f"{path} has more than {MAX_EXTRA_BYTES} bytes; move it out of the folder")
        try:
            extras[path.name] = scrubbed(path.read_bytes()) if path.name.endswith("config.json") else path.read_bytes()
        except ValueError as error:
            raise UsageError(f"{path} is not a config ({error}); download or save the model again") from None
    return extras


def _as_loaded(tensors: dict[str, Tensor], folder: Path, settings: dict[str, Any]) -> dict[str, Tensor]:
    """A file has a tied tensor under only one name, and an old one may lack the prefix of the base model."""
    model = model_of(folder)
    groups = tied_names(model, tensors, settings)
    if model is None:
        return _tied(tensors, groups)
    wanted, prefix = {name for group in groups for name in group}, f"{model.base_model_prefix}."
    absent = wanted - tensors.keys()

    def renamed(name: str) -> str:
        weight = name.removesuffix(SCALE_SUFFIX)
        return prefix + name if weight not in wanted and prefix + weight in absent else name

    return _tied({renamed(name): tensor for name, tensor in tensors.items()}, groups)


def _tied(tensors: dict[str, Tensor], groups: Iterable[list[str]]) -> dict[str, Tensor]:
    for names in groups:
        if present := next((name for name in names if name in tensors), None):
            tensors.update({name: tensors[present] for name in names if name not in tensors})
    return tensors


def _with_scales(tensors: dict[str, Tensor], settings: dict[str, Any]) -> list[Shard]:
    """Scales that do not fit the config's block stay plain tensors, which only a like replica can take."""
    declared = settings.get("quantization_config")
    form = declared_format(declared if isinstance(declared, dict) else {})
    quants = {
        name: BlockFP8(scale.float(), (form.rows, form.columns), form.pow2)
        for name, values in tensors.items()
        if (scale := tensors.get(name + SCALE_SUFFIX)) is not None
        and values.dtype is torch.float8_e4m3fn
        and scale.dtype in (torch.float32, torch.bfloat16, torch.float16)  # Widening changes no value.
        and values.ndim > 1
        and tuple(scale.shape) == form.blocks(values.shape)
    }
    absorbed = {name + SCALE_SUFFIX for name in quants}
    return [Shard(name, tensor, quant=quants.get(name)) for name, tensor in tensors.items() if name not in absorbed]

"""Finds the model to train, and proves it usable, before anything is started."""

from dataclasses import dataclass
from pathlib import Path

from transformers import MODEL_FOR_CAUSAL_LM_MAPPING, AutoTokenizer, PreTrainedConfig, PreTrainedTokenizerBase

from weightsync.errors import UsageError
from weightsync.job.config import JobConfig
from weightsync.job.tasks import Count, Sums, Task
from weightsync.models import download, meta_model, model_config

# Hub repositories often hold the same weights in several other formats.
_HUB_FILES = ["*.safetensors", "*.json", "*.txt", "*.model", "*.jinja"]
_TOKENIZER_FILES = ["tokenizer.json", "tokenizer.model", "tokenizer_config.json", "vocab.json"]


@dataclass(frozen=True, slots=True)
class Policy:
    config: PreTrainedConfig
    checkpoint: str | None
    """The hub id or folder with the first weights. Without one they are random."""
    tokenizer: PreTrainedTokenizerBase | None
    task: Task


def prepare(job: JobConfig) -> Policy:
    """Downloads the model if it is on the hub."""
    config = model_config(job.model)
    if type(config) not in MODEL_FOR_CAUSAL_LM_MAPPING:
        raise UsageError(f"model: {config.model_type} is not a causal language model, so it cannot generate replies")
    try:
        meta_model(config)
    except UsageError as error:
        raise UsageError(f"model: {error}") from None
    checkpoint, folder = _find_checkpoint(job.model) if isinstance(job.model, str) else (None, None)
    tokenizer = None
    if folder and any((folder / name).exists() for name in _TOKENIZER_FILES):
        tokenizer = AutoTokenizer.from_pretrained(folder)
    if job.task == "count":
        return Policy(config, checkpoint, tokenizer, Count(config.get_text_config().vocab_size))
    if tokenizer is None:
        raise UsageError("task: sums needs a tokenizer, and this model has none; set `task: count`")
    return Policy(config, checkpoint, tokenizer, Sums(tokenizer))


def _find_checkpoint(model: str) -> tuple[str, Path] | tuple[None, None]:
    """The name by which any node can load the weights, and their folder on this one."""
    path = Path(model)
    if path.is_file():
        beside_weights = path.name == "config.json" and any(path.parent.glob("*.safetensors"))
        return (str(path.parent), path.parent) if beside_weights else (None, None)
    folder = path if path.is_absolute() else download(model, _HUB_FILES)
    if not any(folder.glob("*.safetensors")):
        raise UsageError(
            f"model: {folder} has no safetensors weights; download them (`weightsync run --prepare` does, for a "
            "hub id), or give the path of its config.json to start from random weights"
        )
    return model, folder

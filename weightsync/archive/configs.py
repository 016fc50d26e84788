"""The files that `from_pretrained` needs beside the weights."""

import json
import re
from copy import deepcopy
from typing import Any

from torch import nn

from weightsync.weights import modules
from weightsync.weights.hf import conversion

# Keywords of `from_pretrained` have been known to end up in a config.
_SECRET_KEY = re.compile(r"token|.*((auth|access|api|hf|hub)_?(token|key)|secret(_key)?|password)|_?name_or_path", re.I)
_HUB_TOKEN = re.compile(r"\bhf_[A-Za-z0-9]{30,}")


def configs_of(weights: object) -> dict[str, bytes]:
    """The configs of a transformers model, inside any wrappers, as `save_pretrained` writes them. Else nothing."""
    models = (
        conversion.outermost_models(list(modules.walk(weights, tuners=[]))) if isinstance(weights, nn.Module) else {}
    )
    if len(models) != 1:
        return {}
    model: Any = next(iter(models.values()))
    config = deepcopy(model.config)
    config.architectures, config.dtype = [modules.own_class(model).__name__], model.dtype
    configs = {"config.json": config, "generation_config.json": getattr(model, "generation_config", None)}
    return {name: scrubbed(each.to_json_string().encode()) for name, each in configs.items() if each is not None}


def scrubbed(config: bytes) -> bytes:
    """JSON without credentials, or the paths and addresses that it was loaded from. Raises ValueError if not JSON."""

    def public(settings: dict[str, Any]) -> dict[str, Any]:
        return {
            key: value
            for key, value in settings.items()
            if not (isinstance(value, str) and (_SECRET_KEY.fullmatch(key) or _HUB_TOKEN.search(value)))
        }

    kept = json.loads(config, object_hook=public)
    if not isinstance(kept, dict):
        raise ValueError("it is no JSON object")
    return config if kept == json.loads(config) else json.dumps(kept, indent=2).encode() + b"\n"

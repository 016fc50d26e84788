"""Join the two tensors in which checkpoints keep a block-FP8 weight."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import torch
from torch import nn

from weightsync.errors import PlanError
from weightsync.fp8 import BLOCK, SCALE_SUFFIX, SCALE_SUFFIXES, Format
from weightsync.shard import BlockFP8, Shard


def attach(shards: list[Shard], weights: object) -> list[Shard]:
    """Makes each `weight_scale_inv` the `quant` of its `weight`, where this rank holds just the scales of its boxes.

    Any other pair, such as one that FSDP has cut through a block, stays two plain tensors.
    """
    scales = _by_name([shard for shard in shards if shard.name.endswith(SCALE_SUFFIX)])
    if not scales:
        return shards
    form = _format(weights)
    joined: dict[Shard, Shard | None] = {}
    for name, values in _by_name([shard for shard in shards if shard.name + SCALE_SUFFIX in scales]).items():
        if len(values) == len(scales[name + SCALE_SUFFIX]):
            pairs = [_join(*pair, form) for pair in zip(values, scales[name + SCALE_SUFFIX], strict=True)]
            if all(pairs):
                joined.update(zip(values, pairs, strict=True))
    absorbed = {shard.name + SCALE_SUFFIX for shard in joined}
    return [joined.get(shard) or shard for shard in shards if shard.name not in absorbed]


def owners(shards: Sequence[Shard]) -> dict[str, str]:
    """For each name under which scales may be listed by themselves, the name of their weight."""
    return {each.name + end: each.name for each in shards if each.tensor.itemsize == 1 for end in SCALE_SUFFIXES}


def check_cuts(shards: Sequence[Shard], weights: object) -> None:
    """Raises if a rollout's pair could not be joined because its box splits a block."""
    scales, form = _by_name([shard for shard in shards if shard.name.endswith(SCALE_SUFFIX)]), _format(weights)
    for shard in shards if scales else ():
        if shard.tensor.ndim > 1 and any(
            each.shape == form.blocks(shard.shape) for each in scales.get(shard.name + SCALE_SUFFIX, ())
        ):
            form.check_cut(shard.name, shard.shape, shard.offset, shard.tensor.shape)


def _by_name(shards: Sequence[Shard]) -> dict[str, list[Shard]]:
    named = defaultdict(list)
    for shard in shards:
        named[shard.name].append(shard)
    return named


def _join(values: Shard, scale: Shard, form: Format) -> Shard | None:
    if values.tensor.dtype is not torch.float8_e4m3fn or values.tensor.ndim < 2:
        return None
    if (scale.shape, scale.offset) != (form.blocks(values.shape), form.blocks(values.offset)):
        return None
    try:
        quant = BlockFP8(scale.tensor, (form.rows, form.columns), form.pow2)
        return Shard(values.name, values.tensor, values.shape, values.offset, quant=quant)
    except PlanError:
        return None


def _format(weights: object) -> Format:
    """As a transformers config declares it, if there is one."""
    modules = weights.modules() if isinstance(weights, nn.Module) else ()
    declared = (getattr(getattr(module, "config", None), "quantization_config", None) for module in modules)
    return declared_format(next(filter(None, declared), {}))


def declared_format(settings: Any) -> Format:
    """Of a `quantization_config`, or of its dict."""
    settings = settings if isinstance(settings, dict) else vars(settings)
    return Format.of(settings.get("weight_block_size") or BLOCK, settings.get("scale_fmt") == "ue8m0")

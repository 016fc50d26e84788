"""Compares models bit for bit, with torch's own gathers and casts and none of weightsync's code."""

from collections.abc import Mapping
from dataclasses import dataclass
from hashlib import sha256

import torch
from torch import nn
from torch.distributed.tensor import DTensor


@dataclass(frozen=True, slots=True)
class Digest:
    dtype: torch.dtype
    shape: tuple[int, ...]
    sha256: str


def digests(model: nn.Module, like: Mapping[str, Digest] | None = None) -> dict[str, Digest]:
    """Of each whole tensor, cast first to its dtype in `like`. Every rank of a sharded model must call this."""
    return _digests(model.state_dict(), like)


def parameter_digests(model: nn.Module) -> dict[str, Digest]:
    """For an engine's own model, whose buffers are its working state. An engine may also leave parameters empty."""
    return _digests({name: tensor.detach() for name, tensor in model.named_parameters() if tensor.numel()}, None)


def _digests(tensors: Mapping[str, torch.Tensor], like: Mapping[str, Digest] | None) -> dict[str, Digest]:
    result = {}
    for name, tensor in tensors.items():
        if isinstance(tensor, DTensor):
            tensor = tensor.full_tensor()
        if like and name in like:
            tensor = tensor.to(like[name].dtype)
        content = tensor.cpu().contiguous().view(-1).view(torch.uint8).numpy()
        result[name] = Digest(tensor.dtype, tuple(tensor.shape), sha256(content.data).hexdigest())
    return result


def differences(expected: Mapping[str, Digest], actual: Mapping[str, Digest]) -> list[str]:
    """The names of the tensors that differ, or that only one side has."""
    return [name for name in {**expected, **actual} if expected.get(name) != actual.get(name)]

"""The final check of the replicas' bits, with torch's own gathers and casts and none of weightsync's code."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from hashlib import sha256
from pathlib import Path
from typing import TYPE_CHECKING

import torch
from torch import nn
from torch.distributed.tensor import DTensor

from weightsync.job.errors import JobError

if TYPE_CHECKING:
    from weightsync.job.supervisor import Supervisor


@dataclass(frozen=True, slots=True)
class Digest:
    dtype: torch.dtype
    shape: tuple[int, ...]
    sha256: str


def against_trainer(actors: "Supervisor") -> int:
    """Raises unless every replica's tensors are the trainer's. Returns their number."""
    served = actors.call(actors.rollouts, "inspect", digests)
    trained = actors.call(actors.trainers, "inspect", partial(digests, like=served["rollout-0"]))["trainer-0"]
    faults = [
        f"{replica} differs from the trainer in {len(names)} of {len(trained)} tensors, such as {names[0]}"
        for replica, actual in served.items()
        if (names := differences(trained, actual))
    ]
    if faults:
        raise JobError("\n".join(faults))
    return len(trained)


def against_vllm(actors: "Supervisor", saved: Path) -> int:
    """vLLM fuses and repacks its weights, so the reference is a vLLM that has read the trainer's from `saved`.

    Equal parameters are not enough, since its kernels may use copies that they have packed for themselves.
    """
    observed, faults = actors.call(actors.rollouts, "beside_cold", saved, parameter_digests), []
    for replica, ((cold, cold_answers), (served, answers)) in observed.items():
        fault = f"{replica} differs from a vLLM started on the trainer's weights in"
        if names := differences(cold, served):
            faults.append(f"{fault} {len(names)} of {len(cold)} tensors, such as {names[0]}")
        if answers != cold_answers:
            faults.append(f"{fault} its log-probabilities")
    if faults:
        raise JobError("\n".join(faults))
    return len(cold)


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

"""GRPO's loss, for replies that were sampled with older weights than those being trained."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

# A token that has become far likelier since it was drawn would otherwise dominate its batch.
MAX_RATIO = 2.0


@dataclass(frozen=True, slots=True)
class Sample:
    prompt: list[int]
    reply: list[int]
    behaviour_logprobs: list[float]
    """What the rollout recorded for each token of the reply."""
    advantage: float


def advantages(rewards: Sequence[float]) -> list[float]:
    """How much better each reply did than the others to the same prompt."""
    group = torch.tensor(rewards, dtype=torch.float64)
    return ((group - group.mean()) / (group.std() + 1e-6)).tolist()


def reply_logprobs(model: nn.Module, samples: Sequence[Sample], device: torch.device) -> Tensor:
    """The log-probability of each reply token under `model`, with the replies end to end."""
    # Causal attention never looks at padding on the right, so it needs no mask.
    tokens = pad_sequence([torch.tensor(sample.prompt + sample.reply) for sample in samples], batch_first=True).to(
        device
    )
    is_reply = torch.zeros_like(tokens, dtype=torch.bool)
    for row, sample in zip(is_reply, samples, strict=True):
        row[len(sample.prompt) : len(sample.prompt) + len(sample.reply)] = True
    logits = model(input_ids=tokens[:, :-1], use_cache=False).logits[is_reply[:, 1:]]
    return -nn.functional.cross_entropy(logits.float(), tokens[is_reply], reduction="none")


def loss(logprobs: Tensor, samples: Sequence[Sample]) -> Tensor:
    """The policy gradient's loss, summed over tokens.

    Each token is weighted by how much likelier it is now than when it was drawn. That truncated importance
    ratio corrects for the rollout's lag, and for its lower precision.
    """
    behaviour = torch.tensor([logprob for sample in samples for logprob in sample.behaviour_logprobs]).to(logprobs)
    advantage = torch.tensor([sample.advantage for sample in samples for _ in sample.reply]).to(logprobs)
    ratio = (logprobs.detach() - behaviour).exp().clamp(max=MAX_RATIO)
    return -(ratio * advantage * logprobs).sum()

"""Sampling from a causal language model whose weights may change between any two tokens."""

import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn


@dataclass(frozen=True, slots=True)
class Replies:
    """Several replies to one prompt. Each tensor has a row for a reply and a column for a token."""

    tokens: Tensor
    logprobs: Tensor
    """Of the distribution that each token was really drawn from."""
    versions: Tensor
    """Of the weights that drew each token."""


@torch.no_grad()
def decode(
    model: nn.Module, prompt: Sequence[int], *, num_replies: int, num_tokens: int, swap: Callable[[], int]
) -> Replies:
    """`swap` runs before each step. It may change the model's weights, and returns their version."""
    inputs = torch.tensor([prompt] * num_replies, device=next(model.parameters()).device)
    # The cache outlives a swap. Keys from older weights are one more way in which the
    # sampler lags the trainer, and the recorded log-probabilities account for it.
    cache = None
    # transformers renamed this argument, and the output's field with it.
    cache_name = "cache" if "cache" in inspect.signature(model.forward).parameters else "past_key_values"
    tokens, logprobs, versions = [], [], []
    for _ in range(num_tokens):
        versions.append(swap())
        output = model(input_ids=inputs, use_cache=True, **{cache_name: cache})
        cache = output[cache_name]
        distribution = output.logits[:, -1].float().log_softmax(-1)
        inputs = torch.multinomial(distribution.exp(), 1)
        # On a GPU these copies also wait for the step's kernels, so none still reads the weights at the next swap.
        tokens.append(inputs.cpu())
        logprobs.append(distribution.gather(-1, inputs).cpu())
    return Replies(torch.cat(tokens, 1), torch.cat(logprobs, 1), torch.tensor([versions] * num_replies))

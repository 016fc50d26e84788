"""Real AdamW steps on real text, with fp32 masters, at the learning rate of RL."""

import random
from pydoc_data.topics import topics

import torch

LEARNING_RATE = 1e-6
TEXT = "\n".join(topics.values())
"""Python's manual, which needs no download."""


class Learner:
    def __init__(self, model, tokens, batch, seed):
        """`batch` is the number of sequences in a step, and their length."""
        self._model, self._tokens, self._batch = model.train(), torch.tensor(tokens), batch
        self._optimizer = torch.optim.AdamW(model.parameters(), lr=LEARNING_RATE, fused=True)
        self._random = random.Random(seed)

    def step(self):
        count, length = self._batch
        starts = [self._random.randrange(len(self._tokens) - length) for _ in range(count)]
        ids = torch.stack([self._tokens[start : start + length] for start in starts])
        self._model(input_ids=ids, labels=ids, use_cache=False).loss.backward()
        self._optimizer.step()
        self._optimizer.zero_grad()


def small_llama(seed):
    """It reads bytes. With 0.85 million parameters, a route has several pieces."""
    from transformers import LlamaConfig, LlamaForCausalLM  # Not at the top: every player imports this module.

    torch.manual_seed(seed)
    sizes = {"hidden_size": 192, "intermediate_size": 400, "num_hidden_layers": 2, "num_attention_heads": 3}
    return LlamaForCausalLM(LlamaConfig(vocab_size=256, **sizes))

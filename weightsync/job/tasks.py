"""Tasks whose replies a program can score."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import pairwise
from random import Random
from typing import Protocol

from transformers import PreTrainedTokenizerBase


@dataclass(frozen=True, slots=True)
class Problem:
    prompt: list[int]
    reward: Callable[[Sequence[int]], float]
    """Scores a reply's tokens, from 0 to 1."""


class Task(Protocol):
    reply_tokens: int

    def draw(self, random: Random) -> Problem: ...


class Sums:
    """Complete "Answer: 7 + 5 =" with the sum, and end the line. A small pretrained model tends to ramble on."""

    reply_tokens = 4  # A space, two digits and a newline.

    def __init__(self, tokenizer: PreTrainedTokenizerBase) -> None:
        self._tokenizer = tokenizer

    def draw(self, random: Random) -> Problem:
        left, right = random.randint(1, 9), random.randint(1, 9)
        return Problem(self._tokenizer.encode(f"Answer: {left} + {right} ="), partial(self._reward, left + right))

    def _reward(self, total: int, reply: Sequence[int]) -> float:
        return float(str(self._tokenizer.decode(list(reply))).lstrip(" ").startswith(f"{total}\n"))


class Count:
    """Follow each token with the next in the vocabulary. It needs no tokenizer, and a tiny model learns it."""

    reply_tokens = 4

    def __init__(self, vocab_size: int) -> None:
        self._vocab_size = vocab_size

    def draw(self, random: Random) -> Problem:
        first = random.randrange(self._vocab_size)
        return Problem([first], partial(self._reward, first))

    def _reward(self, first: int, reply: Sequence[int]) -> float:
        return sum(after == (before + 1) % self._vocab_size for before, after in pairwise([first, *reply])) / len(reply)

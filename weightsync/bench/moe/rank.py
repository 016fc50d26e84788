"""One process, which plays both methods on the same tokens and the same routing."""

import os
import time
from typing import NamedTuple

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from weightsync.bench.errors import BenchError
from weightsync.bench.moe.gloo import GlooExchange
from weightsync.rollout.moe import ExpertExchange

EXPERTS, TOP_K, HIDDEN_SIZE = 256, 8, 7168
"""Those of DeepSeek-V3."""
METHODS = ("weightsync", "gloo")

_WINDOWS = 61  # A round's tokens are a window on one pool, so that a row that an earlier round left behind is wrong.
_CHECK_TOKENS = 16  # At a time, so that the temporaries stay in the cache.
_NOTICE_S = 0.0005  # For every rank to hear when a step starts.


class Seconds(NamedTuple):
    dispatch: float
    combine: float


class Rank:
    """Tokens, factors and weights have so few bits that nothing is ever rounded, so both methods must be exact."""

    def __init__(self, rank: int, ranks: int, tokens: int, transport: str, path: str) -> None:
        store = dist.FileStore(path)
        dist.init_process_group("gloo", store=store, rank=rank, world_size=ranks)
        sizes = {"num_experts": EXPERTS, "top_k": TOP_K, "hidden_size": HIDDEN_SIZE, "max_tokens": tokens}
        self.ours = ExpertExchange(rank=rank, world_size=ranks, store=store, transport=transport, **sizes)  # type: ignore[arg-type]
        self.gloo = GlooExchange(EXPERTS, TOP_K, HIDDEN_SIZE, tokens)
        self._rank, self._tokens = rank, tokens
        shape, random = (tokens + _WINDOWS, HIDDEN_SIZE), np.random.default_rng(rank)
        pool = (1 - 2 * random.integers(0, 2, shape, np.int8)) << random.integers(0, 7, shape, np.int8)
        self._pool = torch.from_numpy(pool).bfloat16()
        self._factors = torch.arange(EXPERTS) % 7 + 1
        """All that an expert does is to multiply by its own."""

    def transport(self) -> str:
        return ", ".join(sorted(set(self.ours.transports.values())))

    def play(self, method: str, seed: int) -> Seconds:
        exchange = self.gloo if method == "gloo" else self.ours
        random = np.random.default_rng([seed, self._rank])
        tokens = self._pool[seed % _WINDOWS :][: self._tokens]
        scores = random.random((self._tokens, EXPERTS), np.float32)
        experts = torch.from_numpy(scores.argpartition(TOP_K)[:, :TOP_K].copy())
        weights = torch.from_numpy(random.integers(1, 5, experts.shape) / 16).bfloat16()

        start_s = _start_together()
        got = exchange.dispatch(tokens, experts)
        dispatch_s = _last(time.monotonic()) - start_s

        outputs, groups = self.gloo.outputs[: len(got.tokens)], got.counts.tolist()
        parts = (torch.split(each, groups) for each in (got.tokens, outputs))
        for expert, group, output in zip(self.ours.local_experts, *parts, strict=True):
            torch.mul(group, self._factors[expert].item(), out=output)

        start_s = _start_together()
        sums = exchange.combine(outputs, weights)
        combine_s = _last(time.monotonic()) - start_s

        if not _are_multiples(sums, tokens, (self._factors[experts] * weights.float()).sum(1, keepdim=True)):
            raise BenchError(f"{method}: the sums are wrong")
        return Seconds(dispatch_s, combine_s)

    def close(self) -> None:
        self.ours.close()
        dist.destroy_process_group()


def _last(moment_s: float) -> float:
    """The latest of all ranks' moments. The processes of a host share the clock."""
    dist.all_reduce(moments := torch.tensor(moment_s, dtype=torch.float64), dist.ReduceOp.MAX)
    return moments.item()


def _start_together() -> float:
    """Ranks leave a barrier at different times. So they agree on a time, and spin until then."""
    start_s = _last(time.monotonic()) + _NOTICE_S
    while time.monotonic() < start_s:
        os.sched_yield()
    return start_s


def _are_multiples(sums: Tensor, tokens: Tensor, factors: Tensor) -> bool:
    parts = zip(*(torch.split(each, _CHECK_TOKENS) for each in (sums, tokens, factors)), strict=True)
    return all(np.array_equal(_bits(got), _bits((token * factor).bfloat16())) for got, token, factor in parts)


def _bits(tensor: Tensor) -> np.ndarray:
    return tensor.view(torch.int16).numpy()

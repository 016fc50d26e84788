"""Ranks as threads, rounds that any process can draw from a seed, and an oracle that knows nothing of offsets."""

from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial

import torch
import torch.distributed as dist

from tests.channels import PATIENCE_S, Ranks, assert_same_bits, together
from weightsync.rollout.moe import ExpertExchange

FP8 = torch.float8_e4m3fn
SMALL = {"num_experts": 12, "top_k": 3, "hidden_size": 160, "max_tokens": 20, "private_tokens": 4}
ROUTINGS = ("random", "full", "nobody", "one sender", "one expert", "one rank", "stay home", "repeats")


@contextmanager
def exchanges(world_size, **options):
    options = SMALL | {"store": dist.HashStore(), "timeout": PATIENCE_S, "world_size": world_size} | options
    ranks = Ranks(results(partial(ExpertExchange, rank=rank, **options) for rank in range(world_size)))
    try:
        yield ranks
    finally:
        ranks.close()


def results(calls):
    return [future.result() for future in together(calls)]


@dataclass
class Batch:
    """One rank's part of a round."""

    tokens: torch.Tensor
    experts: torch.Tensor
    weights: torch.Tensor
    scales: torch.Tensor | None


class Round:
    def __init__(self, world_size, seed, routing=None, dtype=torch.bfloat16, **options):
        self.sizes = sizes = SMALL | options
        self.local = sizes["num_experts"] // world_size
        self._generator = torch.Generator().manual_seed(seed)
        routing, lucky = routing or ROUTINGS[self._below(len(ROUTINGS))], self._below(sizes["num_experts"])
        self.batches = [self._draw(rank, routing, lucky, dtype) for rank in range(world_size)]

    def _below(self, bound, shape=None):
        drawn = torch.randint(bound, shape or (), generator=self._generator)
        return drawn if shape else drawn.item()

    def _draw(self, rank, routing, lucky, dtype):
        most, top_k, width = (self.sizes[key] for key in ("max_tokens", "top_k", "hidden_size"))
        counts = {"nobody": 0, "one sender": most * (rank == lucky // self.local)}
        count = counts.get(routing, self._below(most + 1) if routing in ("random", "repeats") else most)
        rand = partial(torch.rand, generator=self._generator)
        experts = {
            "one expert": torch.full((count, top_k), lucky),
            "one rank": self._below(self.local, (count, top_k)) + lucky // self.local * self.local,
            "stay home": self._below(self.local, (count, top_k)) + rank * self.local,
            "repeats": self._below(2, (count, top_k)) * lucky,
        }.get(routing, rand(count, self.sizes["num_experts"]).topk(top_k).indices)
        scales = rand(count, -(-width // 128)) if dtype == FP8 else None
        return Batch((rand(count, width) * 8 - 4).to(dtype), experts, rand(count, top_k), scales)

    def rows_of(self, rank):
        """The tokens, the scales and the counts that its experts must get."""
        chosen = torch.cat([batch.experts for batch in self.batches])
        by_expert = [(chosen == rank * self.local + expert).nonzero()[:, 0] for expert in range(self.local)]
        order = torch.cat(by_expert)
        tokens = torch.cat([batch.tokens.float() for batch in self.batches])[order].to(self.batches[0].tokens.dtype)
        scales = None if self.batches[0].scales is None else torch.cat([each.scales for each in self.batches])[order]
        return tokens, scales, [len(each) for each in by_expert]

    def sums_of(self, rank):
        """What one process computes, with no exchange."""
        batch = self.batches[rank]
        total = torch.zeros(batch.tokens.shape)
        for experts, weights in zip(batch.experts.T, batch.weights.T, strict=True):
            total += compute(batch.tokens, batch.scales, experts).float() * weights[:, None]
        return total.bfloat16()

    def play(self, exchange, *, halves=False, pause=lambda: None, put=lambda x: x, get=lambda x: x):
        """One rank's round, which is checked bit for bit."""
        batch = self.batches[rank := exchange.local_experts.start // self.local]
        inputs = put(batch.tokens), put(batch.experts), None if batch.scales is None else put(batch.scales)
        pause()
        if halves:
            exchange.dispatch_send(*inputs)
            pause()
        got = exchange.dispatch_recv() if halves else exchange.dispatch(*inputs)
        pause()
        tokens, scales, counts = self.rows_of(rank)
        assert got.counts.tolist() == counts
        assert_same_bits(get(got.tokens), tokens, "the dispatched tokens")
        assert got.scales is None if scales is None else torch.equal(get(got.scales), scales)
        outputs = put(compute(tokens, scales, torch.tensor(exchange.local_experts).repeat_interleave(got.counts)))
        if halves:
            exchange.combine_send(outputs)
            pause()
        sums = exchange.combine_recv(put(batch.weights)) if halves else exchange.combine(outputs, put(batch.weights))
        assert_same_bits(get(sums), self.sums_of(rank), "the sums")

    def play_all(self, ranks, **options):
        results(partial(self.play, exchange, **options) for exchange in ranks)


def compute(tokens, scales, experts):
    """Each expert is another function, so an output that takes a wrong way shows."""
    values = tokens.float() * (1 if scales is None else scales.repeat_interleave(128, 1)[:, : tokens.shape[1]])
    return (values * (experts[:, None] + 1) - experts[:, None]).bfloat16()

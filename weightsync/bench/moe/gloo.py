"""What `ExpertExchange` does, with gloo and torch's own kernels, as fast as we could make it.

It sends the same rows: a token once to each rank that needs it, and nothing to its own rank. Its buffers are allocated
once, it packs while the choices travel, and one fused kernel gathers and sums.
"""

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn.functional import embedding_bag

from weightsync.rollout.moe import Dispatched
from weightsync.rollout.moe.buffers import host_rows

_SUM_TOKENS = 32  # `embedding_bag` allocates its result. One this small is reused, and stays in the cache.


class GlooExchange:
    """Every rank has exactly `tokens` tokens, which spares it some work."""

    def __init__(self, num_experts: int, top_k: int, hidden_size: int, tokens: int) -> None:
        self._rank, self._ranks = dist.get_rank(), dist.get_world_size()
        self._local, self._top_k = num_experts // self._ranks, top_k
        most_rows = self._ranks * tokens * top_k
        self._packed, self._inbox, self._grouped, self._table, self._sums = (
            host_rows(rows, hidden_size, torch.bfloat16)
            for rows in (most_rows, self._ranks * tokens, most_rows, most_rows + tokens * top_k, tokens)
        )
        self.outputs = self._table[tokens * top_k :]
        """Where the experts must write. With those that return before them, they are one table."""
        self._ours, self._choices = (np.zeros((self._ranks, tokens, top_k), np.int16) for _ in range(2))

    def dispatch(self, tokens: Tensor, experts: Tensor) -> Dispatched:
        self._ours[:] = experts.numpy()
        choices, ours = (torch.from_numpy(each.view(np.uint8)) for each in (self._choices, self._ours))
        arriving = dist.all_to_all_single(choices, ours, async_op=True)
        self._owners = self._ours[0] // self._local
        goes = (self._owners == np.arange(self._ranks)[:, None, None]).any(2)
        goes[self._rank] = False
        packed = _select(tokens, goes.nonzero()[1], self._packed)
        self._inbox[: len(tokens)] = tokens
        arriving.wait()

        is_ours = self._choices // self._local == self._rank
        comes = is_ours.any(2)
        comes[self._rank] = False
        landing = self._inbox[len(tokens) : len(tokens) + comes.sum()]
        arriving = dist.all_to_all_single(landing, packed, comes.sum(1).tolist(), goes.sum(1).tolist(), async_op=True)
        slots = comes.cumsum().reshape(comes.shape) + (len(tokens) - 1)
        slots[self._rank] = np.arange(len(tokens))
        chosen, self._rows = self._choices[is_ours] % self._local, is_ours.sum((1, 2))
        order = chosen.argsort(kind="stable")
        self._places = np.empty_like(order)
        self._places[order] = np.arange(len(order))
        sources = slots.ravel()[np.flatnonzero(is_ours)[order] // self._top_k]
        counts = torch.from_numpy(np.bincount(chosen, minlength=self._local))
        arriving.wait()
        return Dispatched(_select(self._inbox, sources, self._grouped), counts, None)

    def combine(self, outputs: Tensor, weights: Tensor) -> Tensor:
        owners, going = self._owners.ravel(), self._rows.copy()
        own = np.s_[going[: self._rank].sum() : going[: self._rank + 1].sum()]
        coming = np.bincount(owners, minlength=self._ranks)
        going[self._rank] = coming[self._rank] = 0
        packed = _select(outputs, np.delete(self._places, own), self._packed)
        landing = self._table[: coming.sum()]
        arriving = dist.all_to_all_single(landing, packed, coming.tolist(), going.tolist(), async_op=True)
        order = np.where(owners == self._rank, self._ranks, owners).argsort(kind="stable")
        sources = np.empty_like(order)
        sources[order] = np.concatenate([np.arange(len(landing)), len(owners) + self._places[own]])
        indices = torch.from_numpy(sources).view_as(weights)
        parts = (torch.split(each, _SUM_TOKENS) for each in (indices, weights, self._sums))
        arriving.wait()
        for rows, factors, sums in zip(*parts, strict=True):
            sums.copy_(embedding_bag(rows, self._table, per_sample_weights=factors, mode="sum"))
        return self._sums


def _select(source: Tensor, rows: np.ndarray, room: Tensor) -> Tensor:
    return torch.index_select(source, 0, torch.from_numpy(rows), out=room[: len(rows)])

"""What a benchmark moves: bf16 weights, cut by rows over two trainers and by tensor parallelism over two rollouts.

The geometry and the values are worked out here, without weightsync's planner, so that they can judge it.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

import weightsync as ws

Side = Literal["trainer", "rollout"]
Bits = NDArray[np.int16]
Tensors = dict[str, torch.Tensor]

RANKS = 2
"""On each side."""
DTYPE = torch.bfloat16
FEW, MANY = 100, 20_000


@dataclass(frozen=True, slots=True)
class Weight:
    name: str
    shape: tuple[int, ...]
    tp_dim: int | None
    """The dimension that the rollouts split. With None, each holds the whole tensor."""
    ranks: int = RANKS

    def box(self, side: Side, rank: int) -> tuple[slice, ...]:
        split = 0 if side == "trainer" else self.tp_dim
        return tuple(
            slice(size * rank // self.ranks, size * (rank + 1) // self.ranks) if dim == split else slice(0, size)
            for dim, size in enumerate(self.shape)
        )


class Piece(NamedTuple):
    """What one trainer holds and one rollout wants of a weight, as an index into each one's own tensor."""

    name: str
    source: tuple[slice, ...]
    target: tuple[slice, ...]


@dataclass(frozen=True, slots=True)
class Workload:
    weights: tuple[Weight, ...]
    device: str = "cpu"

    @property
    def nbytes(self) -> int:
        return DTYPE.itemsize * sum(math.prod(weight.shape) for weight in self.weights)

    @property
    def ranks(self) -> int:
        return self.weights[0].ranks

    def allocate(self, side: Side, rank: int) -> Tensors:
        """A storage for each tensor, as in a model, with every page faulted in."""
        return {
            weight.name: torch.zeros(
                [cut.stop - cut.start for cut in weight.box(side, rank)], dtype=DTYPE, device=self.device
            )
            for weight in self.weights
        }

    def shards(self, tensors: Tensors, side: Side, rank: int) -> "list[ws.Shard]":
        return [
            ws.Shard(weight.name, tensors[weight.name], weight.shape, [cut.start for cut in weight.box(side, rank)])
            for weight in self.weights
        ]

    def synchronize(self) -> None:
        """Waits for all that this process has asked of the device."""
        if self.device != "cpu":
            torch.cuda.synchronize(self.device)

    def pieces(self, trainer: int, rollout: int) -> Iterator[Piece]:
        """Since trainers hold whole rows, a piece is contiguous at its target, though not always at its source."""
        for weight in self.weights:
            held, wanted = weight.box("trainer", trainer), weight.box("rollout", rollout)
            shared = [slice(max(a.start, b.start), min(a.stop, b.stop)) for a, b in zip(held, wanted, strict=True)]
            if all(cut.start < cut.stop for cut in shared):
                yield Piece(weight.name, _within(held, shared), _within(wanted, shared))

    def fill(self, tensors: Tensors, side: Side, rank: int, seed: int) -> None:
        for name, rows, columns in self._codes(side, rank, seed):
            torch.add(rows, columns, out=tensors[name].view(torch.int16).view(len(rows), -1))

    def wrong(self, tensors: Tensors, side: Side, rank: int, seed: int) -> list[str]:
        """The names of the tensors in which any bit differs from what `fill` writes."""
        return [
            name
            for name, rows, columns in self._codes(side, rank, seed)
            if not torch.equal(rows + columns, tensors[name].view(torch.int16).view(len(rows), -1))
        ]

    def _codes(self, side: Side, rank: int, seed: int) -> Iterator[tuple[str, torch.Tensor, torch.Tensor]]:
        """An element's bits are the sum of two random numbers, its row's and its column's.

        So any rank can make any box at memory speed, and a stale or misplaced box shows.
        """
        random = np.random.default_rng(seed)
        for weight in self.weights:
            rows, *columns = (
                torch.from_numpy(random.integers(-(2**15), 2**15, size, np.int16)[cut]).to(self.device)
                for size, cut in zip(weight.shape, weight.box(side, rank), strict=True)
            )
            yield weight.name, rows[:, None], columns[0] if columns else rows.new_zeros(1)


def llama(nbytes: int) -> Workload:
    """Twelve layers of about `nbytes` in all. At 1 GiB: hidden size 2048, FFN 5632, KV 512."""
    hidden = 8 * round(256 * math.sqrt(nbytes / 2**30))
    ffn, kv = hidden * 11 // 4, hidden // 4
    layer = [
        ("input_layernorm", (hidden,), None),
        ("self_attn.q_proj", (hidden, hidden), 0),
        ("self_attn.k_proj", (kv, hidden), 0),
        ("self_attn.v_proj", (kv, hidden), 0),
        ("self_attn.o_proj", (hidden, hidden), 1),
        ("post_attention_layernorm", (hidden,), None),
        ("mlp.gate_proj", (ffn, hidden), 0),
        ("mlp.up_proj", (ffn, hidden), 0),
        ("mlp.down_proj", (hidden, ffn), 1),
    ]
    return Workload(
        tuple(Weight(f"model.layers.{i}.{name}.weight", shape, dim) for i in range(12) for name, shape, dim in layer)
    )


def uniform(nbytes: int, count: int) -> Workload:
    """`count` equal tensors, every fourth split by columns. The bytes and a row's length do not depend on `count`."""
    rows = 16 * MANY
    columns = RANKS * max(1, round(nbytes / (DTYPE.itemsize * rows * RANKS)))
    return Workload(tuple(Weight(f"w{i}", (rows // count, columns), int(i % 4 == 0)) for i in range(count)))


def bits(tensor: torch.Tensor) -> Bits:
    """The same memory as integers, since numpy has no bf16, and a NaN would not equal itself."""
    return tensor.view(torch.int16).numpy()


def _within(box: tuple[slice, ...], part: list[slice]) -> tuple[slice, ...]:
    return tuple(slice(cut.start - at.start, cut.stop - at.start) for at, cut in zip(box, part, strict=True))

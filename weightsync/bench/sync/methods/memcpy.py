"""The limit: each rollout copies as many bytes as it holds, in one call, while the trainers rest."""

import ctypes

import torch

from weightsync.bench.sync.end import End, Seat
from weightsync.bench.workload import DTYPE, Tensors
from weightsync.engine import SharedMemory

Trainer = End


class Rollout(End):
    def __init__(self, seat: Seat) -> None:
        super().__init__(seat)
        self._source, self._source_tensors = _flat_like(seat.tensors)
        self._target, self.tensors = _flat_like(seat.tensors)

    def prepare(self, seed: int) -> None:
        self.seat.workload.fill(self._source_tensors, "rollout", self.seat.rank, seed)

    def run(self) -> None:
        ctypes.memmove(self._target.data_ptr(), self._source.data_ptr(), self._source.nbytes)


def _flat_like(tensors: Tensors) -> tuple[torch.Tensor, Tensors]:
    """One buffer with pages like a receiver's, and views of it with the shapes of `tensors`."""
    sizes = [tensor.numel() for tensor in tensors.values()]
    flat = torch.frombuffer(SharedMemory(sum(sizes) * DTYPE.itemsize).mapping, dtype=DTYPE).zero_()
    parts = torch.split(flat, sizes)
    return flat, {name: part.view_as(tensor) for (name, tensor), part in zip(tensors.items(), parts, strict=True)}

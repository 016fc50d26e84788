"""The pattern of most RL frameworks: gather each tensor on one trainer, and broadcast it to every rollout rank."""

import math

import torch
import torch.distributed as dist

from weightsync.bench.sync.end import End, Seat
from weightsync.bench.workload import DTYPE, RANKS


class _Member(End):
    def __init__(self, seat: Seat) -> None:
        super().__init__(seat)
        rank = seat.rank + RANKS * (seat.side == "rollout")
        dist.init_process_group("gloo", store=seat.store, rank=rank, world_size=2 * RANKS)
        self.trainers = dist.new_group(list(range(RANKS)))
        self.audience = dist.new_group([0, *range(RANKS, 2 * RANKS)])
        sizes = {weight: math.prod(weight.shape) for weight in seat.workload.weights}
        buffer = torch.zeros(max(sizes.values()), dtype=DTYPE)
        self.wholes = [(weight, buffer[:size].view(weight.shape)) for weight, size in sizes.items()]

    def close(self) -> None:
        dist.destroy_process_group()


class Trainer(_Member):
    def run(self) -> None:
        for weight, whole in self.wholes:
            if self.seat.rank == 0:
                dist.gather(self.tensors[weight.name], list(whole.chunk(RANKS)), dst=0, group=self.trainers)
                dist.broadcast(whole, src=0, group=self.audience)
            else:
                dist.gather(self.tensors[weight.name], dst=0, group=self.trainers)


class Rollout(_Member):
    def run(self) -> None:
        for weight, whole in self.wholes:
            dist.broadcast(whole, src=0, group=self.audience)
            self.tensors[weight.name].copy_(whole[weight.box("rollout", self.seat.rank)])

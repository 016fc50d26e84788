"""The limit of a device: one call copies what both rollouts hold. One process, since several take a GPU in turns."""

import math

import torch

from weightsync.bench.sync.end import End, Seat
from weightsync.bench.workload import RANKS


class Trainer(End):
    is_timed = False


class Rollout(End):
    def __init__(self, seat: Seat) -> None:
        super().__init__(seat)
        self.is_timed = seat.rank == 0
        boxes = [weight.box("rollout", rank) for weight in seat.workload.weights for rank in range(RANKS)]
        count = sum(math.prod(cut.stop - cut.start for cut in box) for box in boxes) if self.is_timed else 0
        self._source, self._target = torch.zeros(2, count, dtype=torch.int16, device=seat.workload.device)

    def prepare(self, seed: int) -> None:
        self._source.random_(generator=torch.Generator(self._source.device).manual_seed(seed))

    def run(self) -> None:
        self._target.copy_(self._source)

    def wrong(self, seed: int) -> list[str]:
        return [] if torch.equal(self._source, self._target) else ["the copy"]

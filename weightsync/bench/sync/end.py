"""What a method of moving weights implements: a `Trainer` and a `Rollout`, which are both `End`s."""

from dataclasses import dataclass

import numpy as np
from torch.distributed import Store

from weightsync.bench.workload import RANKS, Bits, Side, Tensors, Workload, bits


@dataclass(frozen=True, slots=True)
class Seat:
    """One rank's place in one trial."""

    side: Side
    rank: int
    workload: Workload
    tensors: Tensors
    """Shared by the trials of one workload, to spare memory."""
    store: Store
    """This trial's own, for set-up."""
    transport: str

    @property
    def peers(self) -> list[int]:
        """The other side's ranks, in an order in which no two ranks of this side want the same peer at once."""
        return [(self.rank + turn) % RANKS for turn in range(RANKS)]

    def sources(self, rollout: int) -> list[Bits]:
        """A trainer's views of what `rollout` wants."""
        return [bits(self.tensors[piece.name])[piece.source] for piece in self.workload.pieces(self.rank, rollout)]

    def targets(self, trainer: int) -> list[Bits]:
        """A rollout's views of what `trainer` holds, in the same order."""
        return [bits(self.tensors[piece.name])[piece.target] for piece in self.workload.pieces(trainer, self.rank)]


class End:
    """All four ranks construct theirs together. Then each round is `prepare`, `run`, and a check of `tensors`."""

    is_timed = True
    """False for a rank with no part in the method, whose early start would only lengthen the round."""

    def __init__(self, seat: Seat) -> None:
        self.seat = seat
        self.tensors = seat.tensors

    def prepare(self, seed: int) -> None:
        """Not timed. The trainers' tensors already hold this seed's values."""

    def run(self) -> None:
        """Timed. When a rollout's returns, its `tensors` hold the trainers' values."""

    def wrong(self, seed: int) -> list[str]:
        """The names of a rollout's tensors that do not hold this seed's values."""
        return self.seat.workload.wrong(self.tensors, self.seat.side, self.seat.rank, seed)

    def close(self) -> None:
        """Called on all four ranks together."""


class Packed:
    """Views as contiguous arrays, for a method that cannot send strided ones. The others are not copied."""

    def __init__(self, views: list[Bits]) -> None:
        self.arrays = [view if view.flags.c_contiguous else view.copy() for view in views]
        self._copies = [(array, view) for array, view in zip(self.arrays, views, strict=True) if array is not view]

    def refresh(self) -> None:
        for array, view in self._copies:
            np.copyto(array, view)

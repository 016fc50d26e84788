"""weightsync, through its public interface."""

import weightsync as ws
from weightsync.bench.end import End, Seat
from weightsync.bench.workload import RANKS, Side, Tensors, Workload


class Trainer(End):
    verify = False

    def __init__(self, seat: Seat) -> None:
        super().__init__(seat)
        self.sender = ws.Sender(
            shards_of(seat.workload, self.tensors, seat.side, seat.rank),
            rank=seat.rank,
            world_size=RANKS,
            store=seat.store,
            transport=seat.transport,
            verify=self.verify,
            delta=False,
        )

    def run(self) -> None:
        self.sender.sync()

    def close(self) -> None:
        self.sender.close()


class Rollout(End):
    def __init__(self, seat: Seat) -> None:
        super().__init__(seat)
        self.tensors = seat.workload.allocate("rollout", seat.rank)  # Its own, since a flip takes the storages over.
        self.receiver = ws.Receiver(
            shards_of(seat.workload, self.tensors, seat.side, seat.rank),
            replica="replica",
            rank=seat.rank,
            world_size=RANKS,
            store=seat.store,
            transport=seat.transport,
            mode="flip" if seat.workload.device == "cpu" else "auto",
        )

    def run(self) -> None:
        self.receiver.swap(min_version=self.receiver.version + 1)

    def close(self) -> None:
        self.receiver.close()


def shards_of(workload: Workload, tensors: Tensors, side: Side, rank: int) -> list[ws.Shard]:
    return [
        ws.Shard(weight.name, tensors[weight.name], weight.shape, [cut.start for cut in weight.box(side, rank)])
        for weight in workload.weights
    ]

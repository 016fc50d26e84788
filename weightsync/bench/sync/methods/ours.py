"""weightsync, through its public interface."""

import weightsync as ws
from weightsync.bench.sync.end import End, Seat
from weightsync.bench.workload import RANKS


class Trainer(End):
    verify = False

    def __init__(self, seat: Seat) -> None:
        super().__init__(seat)
        self.sender = ws.Sender(
            seat.workload.shards(self.tensors, seat.side, seat.rank),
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
            seat.workload.shards(self.tensors, seat.side, seat.rank),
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


class VerifyingTrainer(Trainer):
    """Both sides also digest every byte."""

    verify = True


class EarlyTrainer(Trainer):
    """Syncs before the clock starts. That leaves the pause that a rollout sees: `swap()` of a whole version."""

    def prepare(self, seed: int) -> None:
        self.sender.sync()

    def run(self) -> None:
        pass


class LateRollout(Rollout):
    """Swaps when the clock has stopped. That leaves the transfer alone, until `sync()` returns."""

    is_timed = False

    def wrong(self, seed: int) -> list[str]:
        self.run()
        return super().wrong(seed)

"""The pause that a rollout sees: `swap()` alone, once the version is whole on the replica."""

from weightsync.bench.methods import ours

Rollout = ours.Rollout


class Trainer(ours.Trainer):
    def prepare(self, seed: int) -> None:
        self.sender.sync()

    def run(self) -> None:
        pass

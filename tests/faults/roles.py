"""What players do: train, roll out, or host the store.

Every element of the model is its own position plus a mark of the step. So no element is the same in two steps, and a
rollout can tell from `receiver.step` alone what each must be. With `period`, all but one column in 64 keep their mark
for that many steps, so that the steps between can travel as patches.
"""

from concurrent.futures import ThreadPoolExecutor
from contextlib import redirect_stdout
from typing import NamedTuple

import numpy as np
import torch

from tests.faults.tripwire import Tripwire
from weightsync import Receiver, Sender, Shard, WeightSyncError, cli

ROWS = 2048
# A row of `cast` fills a page on the trainer, so a tripwire there holds up every rank that wants some columns.
COLUMNS = 512
# Rollouts hold int32. One tensor passes through the kernels, and the other can leave as it lies.
TRAINER_DTYPES = {"cast": torch.int64, "plain": torch.int32}


class Synced(NamedTuple):
    """The part of a report that all ranks share."""

    version: int
    step: int
    delivered: tuple[str, ...]
    failed: dict[str, str]


class Served(NamedTuple):
    version: int
    step: int | None


class Torn(AssertionError):
    """The weights are not those of the version that is being served."""


class Part:
    """One rank's share of the model, which is split along `dim`."""

    def __init__(self, rank, world_size, rows, dim, dtypes, period=1):
        shape, offset = (rows, COLUMNS), [0, 0]
        shares = np.array_split(np.arange(rows * COLUMNS, dtype=np.int32).reshape(shape), world_size, dim)
        offset[dim] = sum(share.shape[dim] for share in shares[:rank])
        self._positions = shares[rank].copy()
        self._period = period
        self.shards = [
            Shard(name, torch.empty(self._positions.shape, dtype=dtype), shape, offset)
            for name, dtype in dtypes.items()
        ]
        self.fill(0)

    def fill(self, step):
        for shard in self.shards:
            shard.tensor.copy_(self._values(shard.name, step))

    def check(self, step):
        for shard in self.shards:
            if not torch.equal(shard.tensor, expected := self._values(shard.name, step)):
                wrong = (shard.tensor != expected).nonzero()
                raise Torn(f"{shard}: {len(wrong)} elements are not step {step}'s, the first at {wrong[0].tolist()}")

    def _values(self, name, step):
        values = self._positions + _mark(name, step - step % self._period)
        if step % self._period:
            np.add(self._positions, _mark(name, step), out=values, where=self._positions % 64 == 0)
        return torch.from_numpy(values)


def _mark(name, step):
    return np.int32((2 * step + (name == "cast")) * 0x9E3779B1 % (1 << 30))  # An odd factor keeps them distinct.


class Trainer:
    def __init__(self, rank=0, world_size=1, rows=ROWS, period=1, **options):
        self._part = Part(rank, world_size, rows, 0, TRAINER_DTYPES, period)
        self._sender = Sender(self._part.shards, rank=rank, world_size=world_size, **options)
        self._background = ThreadPoolExecutor(1)
        self._report = None

    def sync(self, step):
        self._part.fill(step)
        return self._send(step)

    def sync_halfway(self, step):
        """Starts a sync, and returns once this rank is held in the middle of a write."""
        self._part.fill(step)
        cast = self._part.shards[0].tensor
        self._tripwire = Tripwire(cast[len(cast) // 2].data_ptr())
        self._syncing = self._background.submit(self._send, step)
        while not self._tripwire.wait(0.05):
            assert not self._syncing.done(), f"the sync ended before it wrote: {self._syncing.result()}"

    def finish_sync(self):
        self._tripwire.release()
        return self._syncing.result()

    def report(self):
        """This rank's own, of the last sync."""
        return self._report

    def close(self):
        self._sender.close()

    def _send(self, step):
        report = self._report = self._sender.sync(step)
        return Synced(report.version, report.step, report.delivered, report.failed)


class Rollout:
    """It checks every element before and after each swap."""

    def __init__(self, rank=0, world_size=1, rows=ROWS, dim=1, period=1, **options):
        self._part = Part(rank, world_size, rows, dim, dict.fromkeys(TRAINER_DTYPES, torch.int32), period)
        self._receiver = Receiver(self._part.shards, rank=rank, world_size=world_size, **options)
        self._may_serve = True

    def swap(self, min_version=None, timeout=None):
        self.serve()
        try:
            self._receiver.swap(min_version, timeout=timeout)
        except WeightSyncError:
            self._may_serve = self._receiver.mode != "inplace"
            self.serve()
            raise
        self._may_serve = True
        return self.serve()

    def serve(self):
        if self._may_serve:
            self._part.check(self._receiver.step or 0)
        return Served(self._receiver.version, self._receiver.step)

    def close(self):
        self._receiver.close()


def serve_store(port):
    with redirect_stdout(None):
        cli.main(["serve", f"--port={port}"])

"""Ray's object store: each trainer puts its shards, and the rollouts read them in place and copy their part."""

import logging
import os
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import ray
from ray.util.queue import Queue

from weightsync.bench.sync.end import End, Seat
from weightsync.bench.workload import RANKS, bits
from weightsync.job import cluster


@contextmanager
def local_cluster() -> Iterator[None]:
    """A private Ray on loopback, which the processes started meanwhile will join."""
    environment = dict(os.environ)
    os.environ["RAY_ADDRESS"] = "local"
    try:
        with cluster.connect():
            os.environ["RAY_ADDRESS"] = ray.get_runtime_context().gcs_address
            yield
    finally:
        os.environ.clear()
        os.environ.update(environment)


class _Driver(End):
    def __init__(self, seat: Seat) -> None:
        super().__init__(seat)
        ray.init(namespace="bench", log_to_driver=False, logging_level=logging.ERROR)
        # References travel through Ray, which could never free an object whose reference had left it.
        options = {"num_cpus": 0, "get_if_exists": True}
        self.inboxes = [Queue(actor_options={"name": f"inbox {rank}", **options}) for rank in range(RANKS)]

    def close(self) -> None:
        ray.shutdown()


class Trainer(_Driver):
    def __init__(self, seat: Seat) -> None:
        super().__init__(seat)
        self._arrays = {name: bits(tensor) for name, tensor in self.tensors.items()}

    def run(self) -> None:
        reference = ray.put(self._arrays)
        for inbox in self.inboxes:
            inbox.put((self.seat.rank, reference))


class Rollout(_Driver):
    def __init__(self, seat: Seat) -> None:
        super().__init__(seat)
        self._copies = {
            trainer: list(zip(seat.workload.pieces(trainer, seat.rank), seat.targets(trainer), strict=True))
            for trainer in seat.peers
        }

    def run(self) -> None:
        for _ in range(RANKS):
            trainer, reference = self.inboxes[self.seat.rank].get()
            arrays = ray.get(reference)
            for piece, target in self._copies[trainer]:
                np.copyto(target, arrays[piece.name][piece.source])

"""How long a sync takes: what each route carries, when it starts, and what follows its last byte."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

from weightsync.dryrun.links import Flows, Seconds, simulate
from weightsync.manifest import Ints, Manifest, Mask
from weightsync.plan import Traffic
from weightsync.plan.order import write_order
from weightsync.plan.pieces import piece_bytes

# Assumed, and not measured: a write's cost beyond its bytes on RDMA, the grant and acknowledgement, and a GPU kernel's
# pass over memory, at about a third of an H100's bandwidth.
WRITE_SECONDS = 2e-6
HANDSHAKE_SECONDS = 1e-3
MEMORY_BYTES_PER_SECOND = 1e12
# A rank's Python for one piece of a delta, or of a route that is relayed. For a patch on a 2.6 GHz Xeon, the sender
# took 28 us of CPU and the receiver 15.
PIECE_SECONDS = 20e-6
# What a changed value costs beyond the logarithm of the gap before it, which makes 11 bits at 1%.
DELTA_BITS = 11 - math.log2(100)
# What the engine sends on one link before the next has its turn.
TURN_BYTES = 512 << 10


@dataclass(frozen=True, eq=False)
class Cargo:
    """What one sync brings to one replica, indexed `[trainer rank, rollout rank]`."""

    nbytes: Ints
    writes: Ints
    pieces: Ints
    """In which it travels if it is a delta, or is relayed."""
    scanned_bytes: Ints
    """By trainer rank: the weights and the baseline, once for rollout ranks that are alike. 0 unless it is a delta."""
    digested_bytes: Ints
    """By rollout rank."""

    @classmethod
    def of(cls, dense: Traffic, replica: Sequence[Manifest], changed: float | None) -> Self:
        sizes, size_of = np.unique(dense.nbytes, return_inverse=True)
        counts = np.array([-(-size // piece_bytes(size)) for size in sizes.tolist()], np.int64)
        pieces = counts[size_of].reshape(dense.nbytes.shape)
        if changed is None:
            senders, receivers = dense.nbytes.shape
            return cls(dense.nbytes, dense.writes, pieces, np.zeros(senders, np.int64), np.zeros(receivers, np.int64))
        bits = changed * (DELTA_BITS - math.log2(changed)) if changed else 0
        nbytes = np.minimum(np.ceil(dense.values * bits / 8).astype(np.int64), dense.nbytes)
        distinct = list({wanted: rank for rank, wanted in enumerate(replica)}.values())
        scanned = (dense.read_bytes + dense.nbytes)[:, distinct].sum(axis=1)
        return cls(nbytes, pieces, pieces, scanned, dense.nbytes.sum(axis=0))

    @property
    def has_route(self) -> Mask:
        return self.writes > 0


@dataclass(frozen=True, eq=False)
class Sync:
    """The trainer ranks are numbered first, and then the ranks of each replica of each chain."""

    chains: Sequence[tuple[Cargo, int]]
    """With its number of replicas. Those of one layout share a cargo."""
    quantised_bytes: Ints
    """What each trainer rank reads and stores to make FP8."""

    def seconds(self, link_gbps: float) -> float:
        digested = [0 * self.quantised_bytes, *(np.tile(cargo.digested_bytes, count) for cargo, count in self.chains)]
        checks = np.concatenate(digested) / MEMORY_BYTES_PER_SECOND
        ends = simulate(Flows.join(*self._flows(link_gbps * 1e9 / 8)), len(checks))
        return HANDSHAKE_SECONDS + float((ends + checks).max())

    def _flows(self, bytes_per_second: float) -> Iterator[Flows]:
        """Each replica's. A trainer rank first quantises and scans, and then gives each route its first turn."""
        scanned = sum(cargo.scanned_bytes for cargo in {cargo for cargo, _ in self.chains})
        free_at = (self.quantised_bytes + scanned) / MEMORY_BYTES_PER_SECOND
        first_rank, first_flow = len(free_at), 0
        for cargo, length in self.chains:
            orders = write_order(cargo.has_route)
            senders, targets = np.repeat(np.arange(len(orders)), list(map(len, orders))), np.concatenate(orders)
            nbytes, pieces = cargo.nbytes[senders, targets], cargo.pieces[senders, targets]
            seconds = nbytes / bytes_per_second + cargo.writes[senders, targets] * WRITE_SECONDS
            if length > 1 or cargo.scanned_bytes.any():
                seconds = np.maximum(seconds, pieces * PIECE_SECONDS)

            turns = np.minimum(nbytes, TURN_BYTES) / bytes_per_second
            starts, feeders = free_at[senders] + _waits(senders, turns), np.full(len(senders), -1)
            free_at = free_at + np.bincount(senders, turns, len(free_at))
            for _ in range(length):
                yield Flows(senders, first_rank + targets, seconds, starts, feeders, seconds / pieces)
                senders, feeders = first_rank + targets, first_flow + np.arange(len(targets))
                first_rank, first_flow = first_rank + cargo.nbytes.shape[1], first_flow + len(targets)


def _waits(senders: Ints, turns: Seconds) -> Seconds:
    """For each turn, the length of its sender's earlier ones. `senders` is sorted."""
    before = np.cumsum(turns) - turns
    return np.asarray(before - before[senders.searchsorted(senders)])

"""How long a sync takes: what each route carries, when it starts, and what follows its last byte."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

from weightsync.dryrun.links import Flows, Seconds, simulate
from weightsync.engine import MAX_MESSAGE_BYTES
from weightsync.manifest import Ints, Manifest, Mask
from weightsync.plan import Traffic
from weightsync.plan.order import write_order
from weightsync.plan.pieces import piece_bytes

# Assumed, and not measured: a write's cost beyond its bytes on RDMA, the grant and acknowledgement, and a GPU kernel's
# pass over memory, at about a third of an H100's bandwidth.
WRITE_SECONDS = 2e-6
HANDSHAKE_SECONDS = 1e-3
MEMORY_BYTES_PER_SECOND = 1e12
# A rank's Python for one note of a delta, or for a piece of a route that is relayed. On a 2.6 GHz Xeon, the sender
# took 28 us of CPU and the receiver 15.
PIECE_SECONDS = 20e-6
# The host codes the bits of each changed value, on one core, also for a GPU. Measured on that Xeon.
ENCODE_SECONDS, DECODE_SECONDS = 4.8e-9, 2.8e-9
# What a GPU scans at a time. Its patches share notes.
SCAN_BYTES = 32 << 20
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
    encoded: Ints
    decoded: Ints
    """The changed values, by trainer rank and by rollout rank."""

    @classmethod
    def of(cls, dense: Traffic, replica: Sequence[Manifest], changed: float | None) -> Self:
        sizes, size_of = np.unique(dense.nbytes, return_inverse=True)
        counts = np.array([-(-size // piece_bytes(size)) for size in sizes.tolist()], np.int64)
        pieces = counts[size_of].reshape(dense.nbytes.shape)
        if changed is None:
            senders, receivers = (np.zeros(count, np.int64) for count in dense.nbytes.shape)
            return cls(dense.nbytes, dense.writes, pieces, senders, receivers, senders, receivers)
        bits = changed * (DELTA_BITS - math.log2(changed)) if changed else 0
        nbytes = np.minimum(np.ceil(dense.values * bits / 8).astype(np.int64), dense.nbytes)
        distinct = list({wanted: rank for rank, wanted in enumerate(replica)}.values())
        scanned = (dense.read_bytes + dense.nbytes)[:, distinct].sum(axis=1)
        notes = np.maximum(-(-nbytes // MAX_MESSAGE_BYTES), -(-dense.nbytes // SCAN_BYTES))
        values = np.ceil(dense.values * changed).astype(np.int64) * (nbytes < dense.nbytes)
        coded = values[:, distinct].sum(axis=1), values.sum(axis=0)
        return cls(nbytes, notes, notes, scanned, dense.nbytes.sum(axis=0), *coded)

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
        """A rollout rank decodes while it receives, but ends no sooner than if all had come at the start."""
        cargoes, idle = [cargo for cargo, count in self.chains for _ in range(count)], 0 * self.quantised_bytes
        checks = np.concatenate([idle, *(each.digested_bytes for each in cargoes)]) / MEMORY_BYTES_PER_SECOND
        decoding = np.concatenate([idle, *(each.decoded for each in cargoes)]) * DECODE_SECONDS
        flows = Flows.join(*self._flows(link_gbps * 1e9 / 8))
        ends = np.maximum(simulate(flows, len(checks)), self._ready_at().min() + decoding)
        return HANDSHAKE_SECONDS + float((ends + checks).max())

    def _ready_at(self) -> Seconds:
        """When each trainer rank has quantised, scanned and encoded."""
        cargoes = {cargo for cargo, _ in self.chains}
        read_s = (self.quantised_bytes + sum(cargo.scanned_bytes for cargo in cargoes)) / MEMORY_BYTES_PER_SECOND
        return np.asarray(read_s + sum(cargo.encoded for cargo in cargoes) * ENCODE_SECONDS)

    def _flows(self, bytes_per_second: float) -> Iterator[Flows]:
        """Each replica's. Once it is ready, a trainer rank gives each route its first turn."""
        free_at = self._ready_at()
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

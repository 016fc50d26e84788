"""What the planner's traffic means for each rank's link, and the time that it predicts."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from functools import cached_property
from typing import Self

import numpy as np

from weightsync._native.copies import ITEMSIZES
from weightsync.errors import PlanError
from weightsync.manifest import Ints, Manifest
from weightsync.plan import Sources, Traffic, traffic
from weightsync.plan.arrays import row_products
from weightsync.plan.quantised import Recipe, following, recipe_for

# Round figures for RDMA, assumed and not measured: a write's cost beyond its bytes, and the grant and acknowledgement.
WRITE_SECONDS = 2e-6
HANDSHAKE_SECONDS = 1e-3


@dataclass(frozen=True)
class Load:
    """One rank in one sync. A trainer has no replica, and sends; a rollout rank receives."""

    replica: str | None
    rank: int
    bytes: int
    writes: int
    weights_bytes: int
    memory_bytes: int  # With a rollout's spare buffer, or a trainer's FP8 copies.


@dataclass(frozen=True)
class Forecast:
    """One sync from a trainer group to every replica, where each rank has a link of its own."""

    parameters: int
    link_gbps: float
    trainers: tuple[Load, ...]
    rollouts: tuple[Load, ...]
    traffic: Mapping[str, Traffic]  # By replica.

    @classmethod
    def of(
        cls, sources: Sources, replicas: Mapping[str, Sequence[Manifest]], parameters: int, link_gbps: float
    ) -> Self:
        by_replica, fp8_bytes = _plan(sources, replicas)
        weights = {manifest: _weights_bytes(manifest) for manifest in {*sources.manifests}.union(*replicas.values())}

        def loads(replica: str | None, manifests: Sequence[Manifest], nbytes: Ints, writes: Ints) -> list[Load]:
            held = [weights[manifest] for manifest in manifests]
            extra = fp8_bytes.tolist() if replica is None else held
            return [
                Load(replica, rank, int(nbytes[rank]), int(writes[rank]), held[rank], held[rank] + extra[rank])
                for rank in range(len(manifests))
            ]

        sent = np.sum([each.nbytes.sum(axis=1) for each in by_replica.values()], axis=0)
        posted = np.sum([each.writes.sum(axis=1) for each in by_replica.values()], axis=0)
        rollouts = []
        for name, each in by_replica.items():
            rollouts += loads(name, replicas[name], each.nbytes.sum(axis=0), each.writes.sum(axis=0))
        trainers = loads(None, sources.manifests, sent, posted)
        return cls(parameters, link_gbps, tuple(trainers), tuple(rollouts), by_replica)

    @property
    def bytes_total(self) -> int:
        return sum(load.bytes for load in self.trainers)

    @property
    def writes(self) -> int:
        return sum(load.writes for load in self.trainers)

    @cached_property
    def busiest(self) -> Load:
        return max(self.trainers + self.rollouts, key=lambda load: load.bytes)

    @property
    def bound_seconds(self) -> float:
        """No order of these writes beats the time that the busiest link needs for its bytes."""
        return self._wire_seconds(self.busiest)

    @property
    def predicted_seconds(self) -> float:
        """All links work at once, and the slowest ends the sync."""
        loads = self.trainers + self.rollouts
        return HANDSHAKE_SECONDS + max(self._wire_seconds(load) + load.writes * WRITE_SECONDS for load in loads)

    def as_json(self) -> dict[str, object]:
        totals = ("parameters", "bytes_total", "writes", "link_gbps", "predicted_seconds", "bound_seconds")
        return {key: getattr(self, key) for key in totals} | {
            "busiest_link": asdict(self.busiest),
            "trainers": [asdict(load) for load in self.trainers],
            "rollouts": [asdict(load) for load in self.rollouts],
        }

    def _wire_seconds(self, load: Load) -> float:
        return load.bytes * 8 / (self.link_gbps * 1e9)


def _plan(sources: Sources, replicas: Mapping[str, Sequence[Manifest]]) -> tuple[dict[str, Traffic], Ints]:
    """Equal replicas are planned once. Also gives each trainer rank's bytes of FP8, a copy for each recipe."""
    alike: dict[tuple[Manifest, ...], list[str]] = {}
    for name, manifests in replicas.items():
        alike.setdefault(tuple(manifests), []).append(name)
    planned: dict[str, Traffic] = {}
    supplies: dict[Recipe, Sources] = {}
    faults = []
    for manifests, names in alike.items():
        if (recipe := recipe_for(sources, manifests)) not in supplies:
            supplies[recipe] = following(sources, recipe)
        try:
            planned |= dict.fromkeys(names, traffic(supplies[recipe], manifests))
        except PlanError as error:
            faults += [f"replica {', '.join(names)}: {fault}" for fault in error.faults]
    if faults:
        raise PlanError(faults)
    buffers = np.array([[manifest.nbytes for manifest in each.manifests] for each in (sources, *supplies.values())])
    return {name: planned[name] for name in replicas}, (buffers - buffers[0]).sum(axis=0)


def _weights_bytes(manifest: Manifest) -> int:
    distinct = manifest.ties == np.arange(len(manifest))
    return int((row_products(manifest.sizes) * ITEMSIZES[manifest.dtypes])[distinct].sum())

"""What the planner's traffic means for each rank's link, and the time that it predicts."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from functools import cached_property
from typing import Self

import numpy as np

from weightsync._native.copies import ITEMSIZES
from weightsync.dryrun.timing import Cargo, Sync
from weightsync.errors import PlanError
from weightsync.manifest import Ints, Manifest
from weightsync.plan import Planner, Traffic, traffic
from weightsync.plan.arrays import row_products
from weightsync.protocol.relays import Site, chains

Layout = tuple[Manifest, ...]


@dataclass(frozen=True)
class RankCost:
    """One rank in one sync. A trainer has no replica, and sends; a rollout rank receives."""

    replica: str | None
    rank: int
    nbytes: int  # On its link.
    writes: int
    weights_bytes: int
    memory_bytes: int  # With a rollout's spare buffer, or a trainer's FP8 copies.


@dataclass(frozen=True)
class Forecast:
    """One sync from a trainer group to every replica, where each rank has a link of its own."""

    parameters: int
    link_gbps: float
    trainers: tuple[RankCost, ...]
    rollouts: tuple[RankCost, ...]
    traffic: Mapping[str, Cargo]  # By replica: what each of its ranks gets of each trainer rank's values.
    changed: float | None  # The fraction of the values that a delta carries. None for a dense sync.
    chains: list[list[str]]  # The trainers write to the first replica of each.
    predicted_seconds: float

    @classmethod
    def of(
        cls,
        planner: Planner,
        replicas: Mapping[str, Sequence[Manifest]],
        parameters: int,
        link_gbps: float,
        changed: float | None = None,
    ) -> Self:
        trainers, alike = planner.sources.manifests, _alike(replicas)
        by_layout, fp8_bytes = _plan(planner, alike)
        weights = {manifest: _weights_bytes(manifest) for manifest in {*trainers}.union(*alike)}
        held = np.array([weights[manifest] for manifest in trainers])

        cargoes: dict[str, Cargo] = {}
        all_chains = []
        for manifests, names in alike.items():
            cargoes |= dict.fromkeys(names, Cargo.of(by_layout[manifests], manifests, changed))
            all_chains += chains(dict.fromkeys(names, Site("", "", len(manifests) * link_gbps, len(held) * link_gbps)))
        cargoes = {name: cargoes[name] for name in replicas}
        sync = Sync([(cargoes[chain[0]], len(chain)) for chain in all_chains], (held + fp8_bytes) * (fp8_bytes > 0))

        def costs(replica: str | None, nbytes: Ints, writes: Ints, held: Ints, extra: Ints) -> list[RankCost]:
            rows = np.column_stack([nbytes, writes, held, held + extra]).tolist()
            return [RankCost(replica, rank, *row) for rank, row in enumerate(rows)]

        sent = np.sum([cargo.nbytes.sum(axis=1) for cargo, _ in sync.chains], axis=0)
        posted = np.sum([cargo.writes.sum(axis=1) for cargo, _ in sync.chains], axis=0)
        senders, receivers = costs(None, sent, posted, held, fp8_bytes), []
        for name, cargo in cargoes.items():
            kept = np.array([weights[manifest] for manifest in replicas[name]])
            receivers += costs(name, cargo.nbytes.sum(axis=0), cargo.writes.sum(axis=0), kept, kept)
        seconds = sync.seconds(link_gbps)
        return cls(parameters, link_gbps, tuple(senders), tuple(receivers), cargoes, changed, all_chains, seconds)

    @property
    def delivery(self) -> str:
        return "relayed" if any(len(chain) > 1 for chain in self.chains) else "direct"

    @property
    def bytes_total(self) -> int:
        return sum(cost.nbytes for cost in self.rollouts)

    @property
    def writes(self) -> int:
        return sum(cost.writes for cost in self.rollouts)

    @cached_property
    def busiest(self) -> RankCost:
        return max(self.trainers + self.rollouts, key=lambda cost: cost.nbytes)

    @property
    def bound_seconds(self) -> float:
        """No order of these writes beats the time that the busiest link needs for its bytes."""
        return self.busiest.nbytes * 8 / (self.link_gbps * 1e9)

    def as_json(self) -> dict[str, object]:
        totals = ("parameters", "bytes_total", "writes", "link_gbps", "predicted_seconds", "bound_seconds")
        return {key: getattr(self, key) for key in (*totals, "changed", "delivery", "chains")} | {
            "busiest_link": asdict(self.busiest),
            "trainers": [asdict(cost) for cost in self.trainers],
            "rollouts": [asdict(cost) for cost in self.rollouts],
        }


def _alike(replicas: Mapping[str, Sequence[Manifest]]) -> dict[Layout, list[str]]:
    alike: dict[Layout, list[str]] = {}
    for name, manifests in replicas.items():
        alike.setdefault(tuple(manifests), []).append(name)
    return alike


def _plan(planner: Planner, alike: Mapping[Layout, list[str]]) -> tuple[dict[Layout, Traffic], Ints]:
    """Also gives each trainer rank's bytes of FP8, a copy for each recipe."""
    planned, buffers, faults = {}, {}, []
    plain = np.array([manifest.nbytes for manifest in planner.sources.manifests])
    for manifests, names in alike.items():
        stock = planner.stock(manifests)
        buffers[stock.digest] = np.array([manifest.nbytes for manifest in stock.sources.manifests]) - plain
        try:
            planned[manifests] = traffic(stock.sources, manifests)
        except PlanError as error:
            faults += [f"replica {', '.join(names)}: {fault}" for fault in error.faults]
    if faults:
        raise PlanError(faults)
    return planned, np.sum(list(buffers.values()), axis=0)


def _weights_bytes(manifest: Manifest) -> int:
    distinct = manifest.ties == np.arange(len(manifest))
    return int((row_products(manifest.sizes) * ITEMSIZES[manifest.dtypes])[distinct].sum())

"""FP8 blocks that the trainers' cuts run through: who tells whom the maximum of which part."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from weightsync.manifest import Ints
from weightsync.plan.arrays import Table, changes, widen
from weightsync.plan.boxes import Boxes
from weightsync.plan.quantised import Quantised
from weightsync.plan.sources import Sources


@dataclass(frozen=True)
class Strips(Table):
    """Parts of cut blocks. Each has a rank that needs its maxima, and one that holds it, which may be the same."""

    askers: Ints
    asked: Ints  # The shard that it is for, in the asker's manifest.
    tellers: Ints
    told: Ints  # The shard that holds it, in the teller's.
    offsets: Ints
    sizes: Ints

    @classmethod
    def of(cls, plain: Sources, ranks: list[Quantised]) -> Self:
        starts = plain.ranks.searchsorted(np.arange(plain.world_size))
        shards = np.concatenate([start + each.rows for start, each in zip(starts, ranks, strict=True)])
        units = np.concatenate([widen(each.units, plain.width, 1) for each in ranks])
        usable = plain.usable[shards]
        pieces = plain.partition.split(_cut_blocks(plain.boxes(shards[usable]), units[usable], plain.shapes))
        pieces = pieces[plain.team_sizes[pieces.cells] > 0]  # The proof reports a hole that anybody wants.

        askers = plain.ranks[pieces.shards]
        own = plain.holder_on(askers, pieces.cells)
        holders = np.where(own >= 0, own, plain.holder(pieces.cells, askers % plain.team_sizes[pieces.cells]))
        ends = askers, plain.rows(pieces.shards), plain.ranks[holders], plain.rows(holders)
        return cls(*ends, pieces.offsets, pieces.sizes)[np.isin(holders, shards)]

    def involving(self, rank: int) -> Self:
        return self[np.asarray((self.askers == rank) | (self.tellers == rank))]


@dataclass(frozen=True, eq=False)
class Trade:
    """One rank's part in finding the maxima of blocks that have been cut."""

    edges: Boxes
    """What it measures, for itself and for others."""
    sends: dict[int, Ints]
    receives: dict[int, Ints]
    """By rank, the entries of this rank's table. Both ends list them in the same order."""

    @classmethod
    def of(cls, strips: Strips, rank: int, own: Quantised) -> Self:
        def in_own(shards: Ints, chosen: Ints) -> Boxes:
            rows, width = own.rows.searchsorted(shards[chosen]), own.plain.width
            return Boxes(rows, rows, widen(strips.offsets[chosen], width, 0), widen(strips.sizes[chosen], width, 1))

        def by_rank(shards: Ints, mine: Ints, others: Ints) -> dict[int, Ints]:
            chosen = np.flatnonzero((mine == rank) & (others != rank))
            chosen = chosen[np.argsort(others[chosen], kind="stable")]
            owners, entries = own.entries(in_own(shards, chosen))
            peers = others[chosen][owners]
            starts = np.flatnonzero(changes(peers))
            return dict(zip(peers[starts].tolist(), np.split(entries, starts[1:]), strict=False))

        edges = in_own(strips.told, np.flatnonzero(strips.tellers == rank))
        _, distinct = np.unique(np.column_stack([edges.shards, edges.offsets, edges.sizes]), axis=0, return_index=True)
        sends = by_rank(strips.told, strips.tellers, strips.askers)
        return cls(edges[distinct], sends, by_rank(strips.asked, strips.askers, strips.tellers))


def _cut_blocks(boxes: Boxes, units: Ints, shapes: Ints) -> Boxes:
    """For each side of each box that runs through blocks, the strip of those whole blocks."""
    shapes, stops = shapes[boxes.cells], boxes.offsets + boxes.sizes
    lows, highs = boxes.offsets // units * units, np.minimum(-(-stops // units) * units, shapes)
    hulls, strips = replace(boxes, offsets=lows, sizes=highs - lows), []
    for dim in range(units.shape[1]):
        firsts, lasts = lows[:, dim], (stops[:, dim] - 1) // units[:, dim] * units[:, dim]
        starts_within = boxes.offsets[:, dim] > firsts
        ends_within = (stops[:, dim] < highs[:, dim]) & ~(starts_within & (firsts == lasts))
        for is_cut, starts in ((starts_within, firsts), (ends_within, lasts)):
            strip = hulls[is_cut]
            strip.offsets[:, dim] = starts[is_cut]
            strip.sizes[:, dim] = np.minimum(units[:, dim], shapes[:, dim] - starts)[is_cut]
            strips.append(strip)
    return Boxes.join(*strips)

"""Parts: all that one trainer rank needs of a proven plan, and nothing of the other ranks' manifests."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from weightsync._native.copies import CASTABLE, DTYPES, MAX_DIMS, Copies
from weightsync.manifest import Ints, Manifest
from weightsync.plan.arrays import Table, widen
from weightsync.plan.boxes import Boxes
from weightsync.plan.moves import Moves
from weightsync.plan.order import write_order
from weightsync.plan.proof import proven_pieces
from weightsync.plan.readings import reading
from weightsync.plan.sources import Sources
from weightsync.plan.views import Views


@dataclass(frozen=True)
class Pieces(Table):
    """Boxes that trainer ranks hold and rollout ranks want, with the views that they land in."""

    targets: Ints  # The first rollout rank that has the manifest.
    wanted: Ints  # The shard, in that manifest.
    held: Ints  # The shard on the trainers' side.
    writers: Ints  # The trainer rank.
    dtypes: Ints
    islands: Ints
    addresses: Ints
    offsets: Ints
    sizes: Ints
    strides: Ints

    @classmethod
    def of(cls, sources: Sources, target: int, wanted: Manifest, held: Ints, boxes: Boxes) -> Self:
        views = Views.of(wanted, sources.width).narrow(boxes.shards, boxes)
        ends = np.full(len(boxes), target), boxes.shards, held, sources.ranks[held]
        return cls(*ends, views.dtypes, views.islands, views.addresses, boxes.offsets, boxes.sizes, views.strides)

    @property
    def boxes(self) -> Boxes:
        return Boxes(self.wanted, self.wanted, self.offsets, self.sizes)

    @property
    def destinations(self) -> Views:
        return Views(self.dtypes, self.islands, self.addresses, self.offsets, self.strides)

    def moves(self, held: Views, ranks: Ints) -> Moves:
        """The fewest copies from the shards in `held`. Pieces of different `ranks` stay apart."""
        return Moves.between(ranks, held.narrow(self.held, self.boxes), self.destinations, self.sizes).merged()


@dataclass(frozen=True, eq=False)
class Part:
    """One trainer rank's pieces for one replica. They name its shards by row, so they hold wherever those move."""

    rank: int
    likes: Ints
    """For each rollout rank, the first one with an equal manifest."""
    widths: Ints
    """Of each rollout rank's manifest."""
    order: Ints
    """The rollout ranks that it writes to, in turn."""
    pieces: Pieces

    def routes(self, own: Manifest) -> dict[int, Copies]:
        """By rollout rank, in the order of writing: the copies from this rank's buffer, sorted by `dst`.

        Each copy's dims are ordered by falling destination stride, and collapsed where both sides allow. Rollout ranks
        with equal manifests share one array.
        """
        pieces = self.pieces[self.pieces.writers == self.rank]
        moves = pieces.moves(Views.of(own, pieces.sizes.shape[1]), pieces.targets)
        copies = moves.copies()
        copies.flags.writeable = False
        by_target = np.split(copies, moves.ranks.searchsorted(np.arange(1, len(self.likes))))
        return {rank: by_target[self.likes[rank]] for rank in self.order.tolist()}

    def readings(self, own: Manifest) -> list[tuple[Boxes, Copies]]:
        """For each rollout rank: the pieces, whoever writes them, and their reading in this rank's buffer."""
        held, by_target = Views.of(own, self.pieces.sizes.shape[1]), {}
        for target in np.unique(self.likes).tolist():
            pieces, width = self.pieces[self.pieces.targets == target], self.widths[target]
            boxes = replace(pieces.boxes, offsets=widen(pieces.offsets, width, 0), sizes=widen(pieces.sizes, width, 1))
            by_target[target] = (
                boxes,
                reading(held.narrow(pieces.held, pieces.boxes), pieces.destinations, pieces.sizes),
            )
        return [by_target[target] for target in self.likes.tolist()]

    def fits(self, own: Manifest) -> bool:
        """For a part from a peer: whether it reads only within this rank's shards. A link checks what it writes."""
        pieces, ranks = self.pieces, np.r_[self.likes, self.order, self.pieces.targets]
        return bool(
            ((self.widths >= 1) & (self.widths <= MAX_DIMS)).all()
            and ((ranks >= 0) & (ranks < len(self.likes))).all()
            and lie_within(own.offsets, own.sizes, pieces.held, pieces.offsets, pieces.sizes)
            and ((pieces.dtypes >= 0) & (pieces.dtypes < len(DTYPES))).all()
            and CASTABLE[own.dtypes[pieces.held], pieces.dtypes].all()
        )


class Assignment:
    """The proven plan for one replica, and for any with the same manifests: each piece, with its one writer."""

    def __init__(self, sources: Sources, replica: Sequence[Manifest]) -> None:
        """Raises `PlanError` with every fault."""
        self._sources = sources
        firsts = {wanted: rank for rank, wanted in reversed(list(enumerate(replica)))}
        self._likes = np.array([firsts[wanted] for wanted in replica], np.int64)
        self._widths = np.array([wanted.width for wanted in replica], np.int64)

        tables, cells = [], []
        for wanted, held, boxes in proven_pieces(sources, replica):
            tables.append(Pieces.of(sources, firsts[wanted], wanted, held, boxes))
            cells.append(boxes.cells)
        self._pieces, self._cells = Pieces.join(*tables), np.concatenate(cells)
        self._by_writer = np.argsort(self._pieces.writers, kind="stable")
        self._starts = np.r_[0, np.cumsum(np.bincount(self._pieces.writers, minlength=sources.world_size))]

        has_route = np.zeros((sources.world_size, len(replica)), np.bool_)
        has_route[self._pieces.writers, self._pieces.targets] = True
        has_route = has_route[:, self._likes]
        self._orders = write_order(has_route)
        self.counts: tuple[int, ...] = tuple(has_route.sum(axis=0).tolist())
        """How many trainer ranks write to each rollout rank."""

    def part(self, rank: int, *, verify: bool = False) -> Part:
        """The pieces that a trainer rank writes, or with `verify` all that it holds."""
        sources = self._sources
        if verify:
            holders = sources.holders_on(rank)[self._cells]
            pieces, held = self._pieces[holders >= 0], holders[holders >= 0]
        else:
            pieces = self._pieces[self._by_writer[self._starts[rank] : self._starts[rank + 1]]]
            held = pieces.held
        pieces = replace(pieces, held=sources.rows(held))
        return Part(rank, self._likes, self._widths, self._orders[rank], pieces)


def lie_within(outer_offsets: Ints, outer_sizes: Ints, rows: Ints, offsets: Ints, sizes: Ints) -> bool:
    """Whether each box is part of that row of the outer ones. Its numbers may be a peer's, so none are added up."""
    count, width = len(outer_sizes), offsets.shape[1]
    if width < outer_sizes.shape[1] or not ((rows >= 0) & (rows < count)).all():
        return False
    starts = widen(outer_offsets, width, 0)[rows]
    stops = starts + widen(outer_sizes, width, 1)[rows]
    return bool(((offsets >= starts) & (sizes > 0) & (sizes <= stops - offsets)).all())

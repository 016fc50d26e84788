"""Briefs: what the trainers' rank 0 tells each rank of the plan for one layout of replica.

The encoding is i64 throughout, little-endian:

    header   the rank, the recipe, dims, and the number of the rank's shards, rollout ranks, routes, pieces and strips
    arrays   formats, likes, widths, order, the columns of the pieces, and those of the strips
"""

from collections.abc import Sequence
from dataclasses import dataclass, fields
from functools import lru_cache, partial
from math import prod
from typing import Self

import numpy as np

from weightsync._native.copies import MAX_DIMS
from weightsync.errors import WeightSyncError
from weightsync.manifest import Manifest
from weightsync.plan.parts import Assignment, Part, Pieces
from weightsync.plan.recipes import Duty, Stock, recipe_for
from weightsync.plan.sources import Sources
from weightsync.plan.trades import Strips

_HEADER_WORDS = 8
_BY_DIM = ("offsets", "sizes", "strides")


@dataclass(frozen=True, eq=False)
class Brief:
    """What one rank quantises, and what it writes. The part speaks of its shards as they are after quantising."""

    duty: Duty
    part: Part

    def held(self, plain: Manifest) -> Manifest:
        """The rank's manifest after quantising."""
        return self.duty.quantised(plain).manifest if self.duty.recipe else plain

    def encode(self) -> bytes:
        duty, part = self.duty, self.part
        counts = len(duty.formats), len(part.likes), len(part.order), len(part.pieces), len(duty.strips)
        header = np.array([part.rank, duty.recipe, part.pieces.sizes.shape[1], *counts])
        columns = *vars(part.pieces).values(), *vars(duty.strips).values()
        arrays = header, duty.formats, part.likes, part.widths, part.order, *columns
        return b"".join(array.astype("<i8", copy=False).tobytes() for array in arrays)

    @classmethod
    def decode(cls, data: bytes, plain: Manifest, rank: int, world_size: int) -> Self:
        """For bytes from a peer: unless they are a brief for that rank's shards, it raises `WeightSyncError`."""
        if len(data) % 8 or len(data) < 8 * _HEADER_WORDS:
            raise _malformed(f"it has {len(data)} bytes")
        header, body = np.split(np.frombuffer(data, "<i8"), [_HEADER_WORDS])
        addressee, recipe, width, shards, ranks, routes, pieces, strips = header.tolist()
        shapes: list[tuple[int, ...]] = [(shards,), (ranks,), (ranks,), (routes,)]
        for table, rows in ((Pieces, pieces), (Strips, strips)):
            shapes += [(rows, width) if column.name in _BY_DIM else (rows,) for column in fields(table)]
        if header.min() < 0 or not 1 <= width <= MAX_DIMS or sum(map(prod, shapes)) != len(body):
            raise _malformed(f"its header does not describe its {len(data)} bytes")

        flat = np.split(body, np.cumsum([prod(shape) for shape in shapes[:-1]]))
        formats, likes, widths, order, *columns = (
            each.reshape(shape) for each, shape in zip(flat, shapes, strict=True)
        )
        cut = len(fields(Pieces))
        brief = cls(
            Duty(recipe, formats, Strips(*columns[cut:])), Part(rank, likes, widths, order, Pieces(*columns[:cut]))
        )
        if addressee != rank or not brief.duty.fits(plain, rank, world_size) or not brief.part.fits(brief.held(plain)):
            raise _malformed(f"it does not fit the shards of trainer rank {rank}")
        return brief


@dataclass(frozen=True, eq=False)
class Plan:
    """The whole group's, for one layout of replica."""

    stock: Stock
    assignment: Assignment

    def brief(self, rank: int, *, verify: bool = False) -> Brief:
        return Brief(self.stock.duty(rank), self.assignment.part(rank, verify=verify))


class Planner:
    """Plans for one trainer group. In a live job, only its rank 0 has one."""

    def __init__(self, manifests: Sequence[Manifest]) -> None:
        self.sources = Sources(manifests)
        self._stocks = lru_cache(2)(partial(Stock, self.sources))

    def stock(self, replica: Sequence[Manifest]) -> Stock:
        return self._stocks(recipe_for(self.sources, replica))

    def plan(self, replica: Sequence[Manifest]) -> Plan:
        """Raises `PlanError` with every fault."""
        stock = self.stock(replica)
        return Plan(stock, Assignment(stock.sources, replica))


def _malformed(reason: str) -> WeightSyncError:
    return WeightSyncError(f"cannot read a brief: {reason}; run one release of weightsync on all ranks")

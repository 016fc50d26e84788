"""Which tensors a replica needs quantised, what the trainers then have to send, and each rank's share of the work."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from weightsync import fp8
from weightsync.manifest import Ints, Manifest
from weightsync.plan.parts import lie_within
from weightsync.plan.quantised import Quantised
from weightsync.plan.sources import Sources
from weightsync.plan.trades import Strips

Recipe = tuple[tuple[str, int], ...]
"""The names that the trainers must quantise, in order, each with the code of its format."""


def recipe_for(sources: Sources, replica: Sequence[Manifest]) -> Recipe:
    """What the replica wants quantised, and the trainers hold without scales in a dtype that can be."""
    wanted = {
        each.names[row]: int(each.formats[row]) for each in dict.fromkeys(replica) for row in each.formats.nonzero()[0]
    }
    names = sorted(wanted)
    tensors, scales = sources.find(names), sources.find([name + fp8.SCALE_SUFFIX for name in names])
    rows = np.flatnonzero((tensors >= 0) & (scales < 0))
    firsts = sources.first_shards[tensors[rows]]
    rows = rows[np.isin(sources.views.dtypes[firsts], fp8.SOURCE_DTYPES) & (sources.ndims[tensors[rows]] > 1)]
    return tuple((names[row], wanted[names[row]]) for row in rows)


@dataclass(frozen=True, eq=False)
class Duty:
    """One rank's share of a recipe."""

    recipe: int
    """Its digest, or 0 if no rank quantises anything."""
    formats: Ints
    """For each of the rank's shards, the code of the format that it quantises it to, or 0."""
    strips: Strips

    def quantised(self, plain: Manifest) -> Quantised:
        return Quantised.of(plain, dict(zip(plain.names, self.formats.tolist(), strict=True)))

    def fits(self, plain: Manifest, rank: int, world_size: int) -> bool:
        """For a duty from a peer: whether it reads and fills only what the rank quantises."""
        if len(self.formats) != len(plain) or not ((self.formats == 0) | fp8.are_codes(self.formats)).all():
            return False
        strips, own = self.strips, self.quantised(plain)
        ranks, told, asked = np.r_[strips.askers, strips.tellers], strips.tellers == rank, strips.askers == rank
        return bool(
            ((ranks >= 0) & (ranks < world_size)).all()
            and np.isin(np.r_[strips.told[told], strips.asked[asked]], own.rows).all()
            and lie_within(plain.offsets, plain.sizes, strips.told[told], strips.offsets[told], strips.sizes[told])
            and lie_within(
                0 * plain.shapes, plain.shapes, strips.asked[asked], strips.offsets[asked], strips.sizes[asked]
            )
        )


class Stock:
    """What a trainer group holds once it has followed a recipe. It serves all the replicas that have that recipe."""

    def __init__(self, plain: Sources, recipe: Recipe) -> None:
        formats = dict(recipe)
        quantised = {each: Quantised.of(each, formats) for each in set(plain.manifests)}
        self._plain, self._ranks = plain, [quantised[each] for each in plain.manifests]
        self.digest = int.from_bytes(hashlib.sha256(repr(recipe).encode()).digest()[:7]) + 1 if recipe else 0
        self.sources = plain
        """What routes are planned from."""
        if recipe:
            manifests = {each: its.manifest for each, its in quantised.items()}
            self.sources = Sources([manifests[each] for each in plain.manifests])

    def duty(self, rank: int) -> Duty:
        own = self._ranks[rank]
        formats = np.zeros(len(own.plain), np.int64)
        formats[own.rows] = own.formats
        return Duty(self.digest, formats, self._strips.involving(rank))

    @cached_property
    def _strips(self) -> Strips:
        return Strips.of(self._plain, self._ranks)

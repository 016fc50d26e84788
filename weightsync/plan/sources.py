"""The index over a trainer group's manifests."""

from collections.abc import Sequence
from functools import cached_property
from itertools import chain, repeat

import numpy as np

from weightsync.errors import PlanError
from weightsync.manifest import Ints, Manifest, Mask
from weightsync.plan.arrays import changes, rows_equal, widen
from weightsync.plan.boxes import Boxes, Partition
from weightsync.plan.views import Views


class Sources:
    """Who holds what in one trainer group. Build it once, and use it for any replica.

    Tensors are numbered in the order in which their names first appear, and shards through all the ranks in turn.
    Building it raises no fault: a tensor's faults count only once a rollout wants it.
    """

    def __init__(self, manifests: Sequence[Manifest]) -> None:
        if not manifests:
            raise PlanError("a trainer group needs at least one rank; pass one manifest for each")
        self.manifests = tuple(manifests)
        self.world_size = len(manifests)
        self.width = max(manifest.width for manifest in manifests)
        name_lists = dict.fromkeys(manifest.names for manifest in manifests)
        self.names = tuple(dict.fromkeys(chain.from_iterable(name_lists)))
        self._numbers = {name: number for number, name in enumerate(self.names)}

        # For each shard.
        numbered = {names: self.find(names) for names in name_lists}
        self.tensors = np.concatenate([numbered[manifest.names] for manifest in manifests])
        self.ranks = np.repeat(np.arange(self.world_size), [len(manifest) for manifest in manifests])
        self.views = Views.join(*(Views.of(manifest, self.width) for manifest in manifests))
        self.formats = np.concatenate([manifest.formats for manifest in manifests])
        self._rank_starts = self.ranks.searchsorted(np.arange(self.world_size + 1))
        self._sizes = np.concatenate([widen(manifest.sizes, self.width, 1) for manifest in manifests])
        ndims = np.concatenate([manifest.ndims for manifest in manifests])
        shapes = np.concatenate([widen(manifest.shapes, self.width, 1) for manifest in manifests])

        # For each tensor. Its first shard declares its shape, and shards that dissent are left out of the cells.
        self.first_shards = np.flatnonzero(changes(np.maximum.accumulate(self.tensors)))
        self.ndims, self.shapes = ndims[self.first_shards], shapes[self.first_shards]
        agrees = self.has_shape(self.tensors, ndims, shapes)
        self.dissenters = np.flatnonzero(~agrees)
        self.usable = agrees & np.concatenate([manifest.occupied for manifest in manifests])

        self.partition, claims = Partition.of(self.shapes, self.boxes(np.flatnonzero(self.usable)))
        self._index_holders(claims[np.argsort(claims.cells, kind="stable")])

    def find(self, names: Sequence[str]) -> Ints:
        """The number of each tensor, or -1 where no trainer has the name."""
        return np.fromiter(map(self._numbers.get, names, repeat(-1)), np.int64, len(names))

    def has_shape(self, tensors: Ints, ndims: Ints, shapes: Ints) -> Mask:
        same_extents = rows_equal(self.shapes.take(tensors, axis=0), widen(shapes, self.width, 1))
        return np.asarray((self.ndims[tensors] == ndims) & same_extents)

    def locate(self, shard: int) -> tuple[int, Manifest, int]:
        """A shard's rank, that rank's manifest, and the shard's row in it."""
        rank = int(self.ranks[shard])
        return rank, self.manifests[rank], int(shard - self._rank_starts[rank])

    def holder(self, cells: Ints, member: Ints | int) -> Ints:
        """The shard in which a member of each cell's team, counted from 0 by rising rank, holds the cell."""
        return self._holders[self._holder_starts[cells] + member]

    def holder_on(self, ranks: Ints, cells: Ints) -> Ints:
        """For cells that somebody holds: the shard in which each of these ranks holds its cell, or -1."""
        keys = cells * self.world_size + ranks
        places = self._holder_keys.searchsorted(keys)
        is_held = self._holder_keys.take(places, mode="clip") == keys
        return np.where(is_held, self._holders.take(places, mode="clip"), -1)

    def holders_on(self, rank: int) -> Ints:
        """For every cell, the shard in which `rank` holds it, or -1."""
        holders, own = np.full(len(self.partition), -1), self.ranks[self._holders] == rank
        holders[self._holder_keys[own] // self.world_size] = self._holders[own]
        return holders

    def rows(self, shards: Ints) -> Ints:
        """Each shard's row in its rank's manifest."""
        return shards - self._rank_starts[self.ranks[shards]]

    @cached_property
    def families(self) -> Ints:
        """A number for each tensor, equal for those that some rank holds as the same box in the same memory."""
        parents = np.arange(len(self.names))

        def root(tensor: int) -> int:
            while parents[tensor] != tensor:
                parents[tensor] = parents[parents[tensor]]
                tensor = int(parents[tensor])
            return tensor

        for start, manifest in zip(self._rank_starts, self.manifests, strict=False):
            seen: dict[tuple[int, bytes], int] = {}
            for row in np.flatnonzero(np.bincount(manifest.ties)[manifest.ties] > 1):
                tensor = int(self.tensors[start + row])
                other = seen.setdefault((manifest.ties[row], manifest.offsets[row].tobytes()), tensor)
                parents[root(tensor)] = root(other)
        while not np.array_equal(parents, parents[parents]):
            parents = parents[parents]
        return parents

    def boxes(self, shards: Ints) -> Boxes:
        """Each shard's whole box, before the partition cuts it."""
        offsets, sizes = self.views.offsets.take(shards, axis=0), self._sizes.take(shards, axis=0)
        return Boxes(shards, self.tensors[shards], offsets, sizes)

    def _index_holders(self, claims: Boxes) -> None:
        """Takes every shard's claim to every cell, sorted by cell and then by rank."""
        keys = claims.cells * self.world_size + self.ranks[claims.shards]
        first_in_cell, first_on_rank = changes(claims.cells), changes(keys)
        self._holders, self._holder_keys = claims.shards[first_on_rank], keys[first_on_rank]

        # For each cell. One that nobody holds has a team of size 0.
        self.team_sizes = np.bincount(claims.cells[first_on_rank], minlength=len(self.partition))
        self._holder_starts = np.cumsum(self.team_sizes) - self.team_sizes
        self.teams = self._number_teams()

        # For each tensor.
        self.elements_held = np.zeros(len(self.names), np.int64)
        np.add.at(self.elements_held, self.tensors[claims.shards[first_in_cell]], claims.elements[first_in_cell])

        # Pairs of shards that claim one cell and cannot both be right.
        later = np.flatnonzero(~first_in_cell)
        pairs = np.column_stack([claims.shards[later - 1], claims.shards[later]])
        self.dtype_clashes = pairs[self.views.dtypes[pairs[:, 0]] != self.views.dtypes[pairs[:, 1]]]
        repeated = ~first_on_rank[later]
        one, other = (self.views.narrow(shards, claims[later[repeated]]) for shards in pairs[repeated].T)
        same_memory = (one.addresses == other.addresses) & rows_equal(one.strides, other.strides)
        self.memory_clashes = pairs[repeated][~same_memory]

    def _number_teams(self) -> Ints:
        """A number for each cell that several ranks hold, equal for cells that the same ranks hold."""
        teams = np.full(len(self.partition), -1)
        for size in np.unique(self.team_sizes[self.team_sizes > 1]):
            cells = np.flatnonzero(self.team_sizes == size)
            members = self.ranks[self.holder(cells[:, None], np.arange(size))]
            _, numbers = np.unique(members.view(f"V{members[0].nbytes}").ravel(), return_inverse=True)
            teams[cells] = teams.max() + 1 + numbers
        return teams

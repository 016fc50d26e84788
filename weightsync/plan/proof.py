"""The proof that each wanted element has exactly one writer, and the faults that stand in its way."""

from collections.abc import Iterator, Sequence
from itertools import zip_longest

import numpy as np

from weightsync import fp8
from weightsync._native.copies import CASTABLE, DTYPES, ITEMSIZES
from weightsync.errors import PlanError
from weightsync.manifest import Ints, Manifest
from weightsync.plan.arrays import rows_equal
from weightsync.plan.balance import assign
from weightsync.plan.boxes import Boxes
from weightsync.plan.demand import Demand
from weightsync.plan.names import explain_missing
from weightsync.plan.sources import Sources


def proven_pieces(sources: Sources, replica: Sequence[Manifest]) -> Iterator[tuple[Manifest, Ints, Boxes]]:
    """Each distinct manifest, with what `assign` makes of it. Faults are raised together, after the last one.

    Cells are disjoint and fill their tensors, so a box's pieces hold each of its elements once. What is left to show
    is that every piece has a holder, and that its holders agree.
    """
    faults = _Faults(sources)
    seen = set()
    for rank, wanted in enumerate(replica):
        if wanted not in seen:
            seen.add(wanted)
            demand = Demand.of(sources, wanted)
            pieces = sources.partition.split(demand.boxes)
            faults.check(rank, wanted, demand, pieces)
            if not faults:
                yield wanted, *assign(sources, wanted, pieces)
    if faults:
        raise PlanError(faults.messages())


class _Faults:
    """Collects a replica's faults: one of each kind for a name, described on the first rank that has it."""

    def __init__(self, sources: Sources) -> None:
        self._sources = sources
        self._wanted = np.zeros(len(sources.names), np.bool_)
        self._missing: dict[str, None] = {}
        self._found: dict[tuple[str, str], str] = {}

    def __bool__(self) -> bool:
        return bool(self._missing or self._found)

    def check(self, rank: int, wanted: Manifest, demand: Demand, pieces: Boxes) -> None:
        self._wanted[demand.tensors[demand.tensors >= 0]] = True
        self._check_trainers()
        self._check_names(rank, wanted, demand)
        self._check_ties(rank, wanted, demand)
        held = self._sources.team_sizes[pieces.cells] > 0
        self._check_holes(rank, wanted, pieces[~held])
        holders = self._sources.holder(pieces.cells[held], 0)
        self._check_casts(wanted, pieces.shards[held], holders)
        self._check_formats(wanted, pieces.shards[held], holders)

    def messages(self) -> list[str]:
        """The kinds take turns, so that the first few lines show them all."""
        names = self._sources.names
        spare = [names[tensor] for tensor in np.flatnonzero(~self._wanted)]
        by_kind = {"missing": explain_missing(list(self._missing), spare or names)}
        for (name, kind), problem in self._found.items():
            by_kind.setdefault(kind, []).append(f"{name}: {problem}")
        return [line for turn in zip_longest(*by_kind.values()) for line in turn if line]

    def _new(self, kind: str, names: Sequence[str], rows: Ints) -> Iterator[tuple[tuple[str, str], int]]:
        """For the first of `rows` with each name that has no such fault yet: its key, and its place in `rows`."""
        for row, index in zip(*(part.tolist() for part in np.unique(rows, return_index=True)), strict=True):
            if (key := (names[row], kind)) not in self._found:
                yield key, index

    def _among_trainers(self, kind: str, pairs: Ints) -> Iterator[tuple[tuple[str, str], int, int]]:
        """Like `_new`, for pairs of trainer shards that conflict over a tensor that is wanted."""
        pairs = pairs[self._wanted[self._sources.tensors[pairs[:, 0]]]]
        for key, index in self._new(kind, self._sources.names, self._sources.tensors[pairs[:, 0]]):
            yield key, int(pairs[index, 0]), int(pairs[index, 1])

    def _check_trainers(self) -> None:
        sources = self._sources
        firsts = sources.first_shards[sources.tensors[sources.dissenters]]
        for key, *pair in self._among_trainers("shape", np.column_stack([firsts, sources.dissenters])):
            one, other = (f"{_shape(held, row)} on rank {rank}" for rank, held, row in map(sources.locate, pair))
            self._found[key] = (
                f"the trainers disagree on its full shape: {one}, and {other}; "
                "give every Shard of it the whole tensor's `shape`, and its own `offset`"
            )
        for key, *pair in self._among_trainers("dtype", sources.dtype_clashes):
            one, other = (f"{DTYPES[sources.views.dtypes[shard]]} on rank {sources.ranks[shard]}" for shard in pair)
            self._found[key] = (
                f"the trainers hold the same elements as {one} and as {other}, so the result would depend on the "
                "writer; give the copies one dtype, or drop one from `weightsync.shards(...)`"
            )
        for key, *pair in self._among_trainers("memory", sources.memory_clashes):
            one, other = (_shard_box(held, row) for _, held, row in map(sources.locate, pair))
            self._found[key] = (
                f"trainer rank {sources.ranks[pair[0]]} has two shards, {one} and {other}, that claim the same "
                "elements from different memory; rename or drop one in `weightsync.shards(...)`, or correct its offset"
            )

    def _check_names(self, rank: int, wanted: Manifest, demand: Demand) -> None:
        offered = demand.tensors >= 0
        served = np.isin(wanted.ties, wanted.ties[offered])
        self._missing.update(dict.fromkeys(wanted.names[row] for row in np.flatnonzero(wanted.occupied & ~served)))

        rows = np.flatnonzero(offered & ~demand.matched)
        for key, index in self._new("shape", wanted.names, rows):
            tensor, ours = demand.tensors[rows[index]], _shape(wanted, rows[index])
            theirs = self._sources.shapes[tensor, : self._sources.ndims[tensor]].tolist()
            remedy = (
                "it looks transposed: give one side's Shard a transposed view, such as `tensor.mT`"
                if sorted(ours) == sorted(theirs)
                else "check that both sides build the same model, and that a Shard of a part or of a padded tensor "
                "declares the checkpoint's `shape`"
            )
            if len(theirs) == 2 and theirs[1:] == ours[1:] and theirs[0] > ours[0]:
                remedy += f"; if it is a vocabulary that Megatron has padded, set `model.config.vocab_size = {ours[0]}`"
                remedy += " before making the Sender"
            self._found[key] = f"its full shape is {theirs} on the trainers but {ours} on rollout rank {rank}; {remedy}"

    def _check_ties(self, rank: int, wanted: Manifest, demand: Demand) -> None:
        rows = np.flatnonzero(demand.matched & wanted.occupied & (demand.chosen != np.arange(len(wanted))))
        rows = rows[self._sources.elements_held[demand.tensors[rows]] > 0]
        if not len(rows):
            return
        families, chosen = self._sources.families, demand.chosen[rows]
        same_tensor = families[demand.tensors[rows]] == families[demand.tensors[chosen]]
        rows = rows[~(same_tensor & rows_equal(wanted.offsets[rows], wanted.offsets[chosen]))]
        for key, index in self._new("tie", wanted.names, rows):
            row, other = rows[index], demand.chosen[rows[index]]
            self._found[key] = (
                f"rollout rank {rank} holds {_shard_box(wanted, row)} in the same memory as {wanted.names[other]}"
                f"{_shard_box(wanted, other)}, but no trainer rank does, so their values may differ; untie them on "
                "the rollout, or, if they are copies, keep only one name in the trainers' `weightsync.shards(...)`"
            )

    def _check_holes(self, rank: int, wanted: Manifest, holes: Boxes) -> None:
        elements = np.bincount(holes.shards, holes.elements)
        for key, index in self._new("hole", wanted.names, holes.shards):
            row = holes.shards[index]
            if (key[0], "shape") not in self._found:  # Shards of a disputed shape are in no cell, and leave holes.
                hole = _box(holes.offsets[index], holes.sizes[index], wanted.ndims[row])
                self._found[key] = (
                    f"no trainer holds {hole}, which leaves {int(elements[row])} elements of "
                    f"{_shard_box(wanted, row)} on rollout rank {rank} unwritten; check that every trainer rank has "
                    "a Sender, and the `offset` of each Shard"
                )

    def _check_casts(self, wanted: Manifest, rows: Ints, holders: Ints) -> None:
        theirs, ours = self._sources.views.dtypes[holders], wanted.dtypes[rows]
        refused = np.flatnonzero(~CASTABLE[theirs, ours])
        for key, index in self._new("cast", wanted.names, rows[refused]):
            self._found[key] = (
                f"the trainers' {DTYPES[theirs[refused[index]]]} cannot be cast to the rollout's "
                f"{DTYPES[ours[refused[index]]]}; give both sides the same dtype"
            )

    def _check_formats(self, wanted: Manifest, rows: Ints, holders: Ints) -> None:
        """FP8 values mean nothing without their scales, so no cast may part them."""
        dtypes, theirs, ours = self._sources.views.dtypes[holders], self._sources.formats[holders], wanted.formats[rows]
        refused = np.flatnonzero((ours > 0) & (dtypes != fp8.DTYPE))
        for key, index in self._new("format", wanted.names, rows[refused]):
            self._found[key] = (
                f"the rollout wants block FP8, which cannot be made of the trainers' {DTYPES[dtypes[refused[index]]]}; "
                f"keep it there in float32, bfloat16 or float16, and with no {key[0]}{fp8.SCALE_SUFFIX}"
            )
        refused = np.flatnonzero((ours > 0) & (theirs > 0) & ~fp8.can_serve(theirs, ours))
        for key, index in self._new("format", wanted.names, rows[refused]):
            held, asked = (fp8.Format.decode(int(codes[refused[index]])) for codes in (theirs, ours))
            self._found[key] = (
                f"it is quantised in {held} for this replica, but a rank wants {asked}; give all the same BlockFP8"
            )
        widened = rows[(ITEMSIZES[dtypes] == 1) & (wanted.dtypes[rows] != dtypes)]
        for key, _ in self._new("format", wanted.names, widened):
            if self._sources.find([key[0] + end for end in fp8.SCALE_SUFFIXES]).max() >= 0:
                self._found[key] = (
                    "it is quantised on the trainers, or for another rank of this replica, and a cast would lose its "
                    "scales; give the rollout the same dtype and scales, or dequantise it on the trainers"
                )


def _shape(manifest: Manifest, row: int) -> list[int]:
    return [int(extent) for extent in manifest.shapes[row, : manifest.ndims[row]]]


def _shard_box(manifest: Manifest, row: int) -> str:
    return _box(manifest.offsets[row], manifest.sizes[row], manifest.ndims[row])


def _box(offset: Ints, size: Ints, ndim: int) -> str:
    return "[" + ", ".join(f"{offset[dim]}:{offset[dim] + size[dim]}" for dim in range(ndim)) + "]"

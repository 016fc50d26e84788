"""What a rank reads of a version's files: the planner's pieces, cut into windows. Nothing here does I/O."""

import math
import threading
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import groupby, islice

import numpy as np

from weightsync import fp8
from weightsync._native.copies import COPY, DTYPES, ITEMSIZES, Copies
from weightsync.archive.heads import PIECE_BYTES, FullHead
from weightsync.manifest import Entry, Ints, Manifest, Mask
from weightsync.plan import Planner
from weightsync.plan.arrays import changes, ranges, row_products, widen
from weightsync.plan.boxes import Boxes, slice_flat
from weightsync.plan.moves import Moves
from weightsync.plan.proof import proven_pieces
from weightsync.plan.quantised import Quantised
from weightsync.plan.views import Views

# The most that one request asks for, and that one thread holds.
WINDOW_BYTES = 8 << 20
# What is quantised at a time, unless one shard is larger.
STAGE_BYTES = 256 << 20


@dataclass(frozen=True, eq=False)
class Window:
    """Some pieces of one file, by rising number, and the copies that read them, by rising offset in its body."""

    file: int
    pieces: Ints
    copies: Copies


def joined(windows: Sequence[Window], count: int) -> list[Window]:
    """Up to `count` of a file's windows become one."""
    result = []
    for file, group in groupby(windows, lambda window: window.file):
        while parts := list(islice(group, count)):
            pieces, copies = [each.pieces for each in parts], [each.copies.view(np.uint8) for each in parts]
            result.append(Window(file, np.concatenate(pieces), np.concatenate(copies).view(COPY)))
    return result


@dataclass(frozen=True, eq=False)
class Stage:
    """Whole FP8 blocks. The windows fill `quantised.plain`, and `copies` take its values and scales to the rank."""

    windows: list[Window]
    quantised: Quantised
    copies: Copies


@dataclass(frozen=True, eq=False)
class Reading:
    """All that one rank reads."""

    windows: list[Window]
    stages: list[Stage]

    @property
    def all_windows(self) -> list[Window]:
        return [*self.windows, *(window for stage in self.stages for window in stage.windows)]

    @cached_property
    def pieces(self) -> dict[int, Ints]:
        """By file."""
        found: dict[int, list[Ints]] = {}
        for window in self.all_windows:
            found.setdefault(window.file, []).append(window.pieces)
        return {file: np.unique(np.concatenate(parts)) for file, parts in found.items()}


class Contents:
    """The boxes of a full version. To the planner, each file is a trainer rank whose buffer is its body."""

    def __init__(self, heads: Sequence[FullHead]) -> None:
        self.boxes = [head.boxes for head in heads]
        self._planner = Planner([_manifest(head) for head in heads] or [Manifest.of([], 0)])
        self._sources = self._planner.sources
        self._first_shards = self._sources.ranks.searchsorted(np.arange(len(heads)))
        # Pieces are numbered through all the files.
        self._origins = np.cumsum([0, *(len(head.pieces) for head in heads)])
        self._starts = np.concatenate([np.zeros(0, np.int64), *(head.pieces.starts for head in heads)])
        firsts = [
            origin + first
            for origin, head in zip(self._origins.tolist(), heads, strict=False)
            for first, box in zip(head.pieces.firsts.tolist(), head.boxes, strict=False)
            for _ in box.names
        ]
        self._first_pieces = np.array(firsts, np.int64)
        self._lock = threading.Lock()
        self._last: tuple[Manifest, Reading] | None = None

    def plan(self, own: Manifest) -> Reading:
        """Raises `PlanError` with every fault. Any thread may call."""
        with self._lock:
            if not self._last or self._last[0] != own:
                self._last = own, self._plan(own)
            return self._last[1]

    def _plan(self, own: Manifest) -> Reading:
        stock = self._planner.stock([own]).sources
        [(_, held, boxes)] = proven_pieces(stock, [own])
        if stock is self._sources:
            return Reading(self._windows(own, held, boxes), [])
        # The stock has the stored shards in their rows, of which some are quantised, and then their scales.
        shards = self._first_shards[stock.ranks[held]] + stock.rows(held)
        is_scale = self._sources.find(stock.names)[stock.tensors[held]] < 0
        is_made = is_scale | (stock.formats[held] != self._sources.formats[shards * ~is_scale])
        made = np.unique(boxes.shards[is_made])
        stages = list(self._stages(own, made, np.isin(made, boxes.shards[is_scale])))
        is_stored = ~np.isin(boxes.shards, made)
        return Reading(self._windows(own, shards[is_stored], boxes[is_stored]), stages)

    def _windows(self, own: Manifest, held: Ints, boxes: Boxes) -> list[Window]:
        """Each box of `own` lies in the stored shard `held`."""
        if not len(boxes):
            return []
        sources = self._sources
        stored, itemsizes = sources.boxes(held), ITEMSIZES[sources.views.dtypes[held]]
        corners, steps = boxes.offsets - stored.offsets, _dense(stored.sizes)
        per_piece = PIECE_BYTES // itemsizes
        lowest, highest = ((each * steps).sum(axis=1) // per_piece for each in (corners, corners + boxes.sizes - 1))
        rows, within = ranges(lowest, highest + 1)
        starts, stops = (
            _elements_before(edge * per_piece[rows], steps[rows], corners[rows], boxes.sizes[rows])
            for edge in (within, within + 1)
        )
        is_touched = starts < stops
        rows, within, starts, stops = rows[is_touched], within[is_touched], starts[is_touched], stops[is_touched]
        pieces, files = self._first_pieces[held[rows]] + within, sources.ranks[held[rows]]
        keys, windows = np.unique(files << 32 | self._starts[pieces] // WINDOW_BYTES, return_inverse=True)

        firsts = np.flatnonzero(changes(rows) | changes(windows))
        lasts = np.r_[firsts[1:], len(rows)] - 1
        index, parts = slice_flat(boxes[rows[firsts]], starts[firsts], stops[lasts])
        src = sources.views.narrow(held[rows[firsts[index]]], parts)
        dst = Views.of(own, sources.width).narrow(parts.shards, parts)
        moves = Moves.between(windows[firsts[index]], src, dst, parts.sizes).merged()
        moves = moves[np.lexsort([moves.src, moves.ranks])]

        pieces, distinct = np.unique(pieces, return_index=True)
        numbers = np.arange(1, len(keys))
        by_window = (
            np.split(pieces - self._origins[files[distinct]], windows[distinct].searchsorted(numbers)),
            np.split(moves.copies(), moves.ranks.searchsorted(numbers)),
        )
        return [Window(*each) for each in zip((keys >> 32).tolist(), *by_window, strict=True)]

    def _stages(self, own: Manifest, rows: Ints, are_scales: Mask) -> Iterator[Stage]:
        """For those shards of `own`, which are values or scales that must be made."""
        formats = {own.names[row]: int(own.formats[row]) for row in np.flatnonzero(own.formats)}
        users: dict[Entry, list[tuple[int, bool]]] = {}
        for row, is_scale in zip(rows.tolist(), are_scales.tolist(), strict=True):
            users.setdefault(self._blocks(own, row, is_scale, formats), []).append((row, is_scale))
        entries, nbytes = list[Entry](), 0
        for count, entry in enumerate(users, 1):
            entries.append(entry._replace(address=nbytes))
            nbytes += -(-math.prod(entry.size) * int(ITEMSIZES[entry.dtype]) // 64) * 64
            if nbytes < STAGE_BYTES and count < len(users):
                continue
            quantised = Quantised.of(Manifest.of(entries, nbytes), formats)
            pairs = [
                (row, number + is_scale * len(entries))
                for number, each in enumerate(entries)
                for row, is_scale in users[each._replace(address=0)]
            ]
            yield self._stage(own, quantised, *np.array(pairs).T)
            entries, nbytes = [], 0

    def _blocks(self, own: Manifest, row: int, is_scale: bool, formats: dict[str, int]) -> Entry:
        """The blocks that a shard of values or of scales touches, row-major and as they are stored."""
        sources, name = self._sources, own.names[row].removesuffix(fp8.SCALE_SUFFIX if is_scale else "")
        [tensor], ndim = sources.find([name]), own.ndims[row]
        dtypes = set(sources.views.dtypes[sources.tensors == tensor].tolist())
        dtype = dtypes.pop() if len(dtypes) == 1 else DTYPES.index("float32")
        shape, units = sources.shapes[tensor, :ndim], np.array((1,) * (ndim - 2) + fp8.Format.decode(formats[name])[:2])
        starts, stops = own.offsets[row, :ndim], own.offsets[row, :ndim] + own.sizes[row, :ndim]
        if not is_scale:
            starts, stops = starts // units, -(-stops // units)
        offset, size = starts * units, np.minimum(stops * units, shape) - starts * units
        strides = _dense(size[None])[0] * ITEMSIZES[dtype]
        return Entry(name, dtype, _plain(shape), _plain(offset), _plain(size), 0, _plain(strides))

    def _stage(self, own: Manifest, quantised: Quantised, rows: Ints, held: Ints) -> Stage:
        width = quantised.plain.width
        boxes = Boxes(rows, rows, widen(own.offsets[rows], width, 0), widen(own.sizes[rows], width, 1))
        src = Views.of(quantised.manifest, width).narrow(held, boxes)
        src = replace(src, addresses=src.addresses - quantised.start)
        copies = Moves.between(0 * rows, src, Views.of(own, width).narrow(rows, boxes), boxes.sizes).copies()
        [(_, stored, parts)] = proven_pieces(self._sources, [quantised.plain])
        return Stage(self._windows(quantised.plain, stored, parts), quantised, copies)


def _manifest(head: FullHead) -> Manifest:
    entries, address = [], 0
    for box in head.boxes:
        strides = [math.prod(box.size[dim + 1 :]) * box.itemsize for dim in range(len(box.size))]
        form = fp8.Format(*box.quant.block, box.quant.pow2).code if box.quant else 0
        place = DTYPES.index(box.dtype), box.shape, box.offset, box.size, address, strides, form
        entries += [Entry(name, *place) for name in box.names]
        address += box.nbytes
    return Manifest.of(entries, address)


def _dense(sizes: Ints) -> Ints:
    """Row-major strides, in elements."""
    return np.column_stack([row_products(sizes[:, dim + 1 :]) for dim in range(sizes.shape[1])])


def _plain(values: Ints) -> tuple[int, ...]:
    return tuple(values.tolist())


def _elements_before(edges: Ints, steps: Ints, corners: Ints, sizes: Ints) -> Ints:
    """How many elements of each box come before element `edges` of the row-major one in which it lies."""
    counts, is_inside, inner = np.zeros_like(edges), np.ones(len(edges), np.bool_), _dense(sizes)
    for dim in range(sizes.shape[1]):
        index, edges = np.divmod(edges, steps[:, dim])
        index -= corners[:, dim]
        counts += is_inside * index.clip(0, sizes[:, dim]) * inner[:, dim]
        is_inside &= (index >= 0) & (index < sizes[:, dim])
    return counts

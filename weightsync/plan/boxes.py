"""Geometry: boxes of elements, and the cells that they cut tensors into."""

from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from weightsync.manifest import Ints
from weightsync.plan.arrays import Table, changes, ranges, row_products


@dataclass(frozen=True)
class Boxes(Table):
    """Boxes that are not empty. Each is part of a shard, and lies in a cell: before any cutting, a whole tensor."""

    shards: Ints
    cells: Ints
    offsets: Ints
    sizes: Ints

    @property
    def elements(self) -> Ints:
        return row_products(self.sizes)


class _Level(NamedTuple):
    """The cuts along one dim. The cells so far lie end to end on a line, so that one search serves them all."""

    origins: Ints  # Where each of those cells starts on the line.
    cuts: Ints  # New cell `i` is the stretch from `cuts[i]` to `cuts[i + 1]`.

    def split(self, boxes: Boxes, dim: int) -> Boxes:
        if len(self.cuts) == len(self.origins):
            return boxes
        starts = self.origins[boxes.cells] + boxes.offsets[:, dim]
        stops = starts + boxes.sizes[:, dim]
        rows, cells = ranges(self.cuts.searchsorted(starts, "right") - 1, self.cuts.searchsorted(stops))
        parts = boxes[rows]
        part_starts = np.maximum(starts[rows], self.cuts[cells])
        parts.offsets[:, dim] = part_starts - self.origins[parts.cells]
        parts.sizes[:, dim] = np.minimum(stops[rows], self.cuts[cells + 1]) - part_starts
        return replace(parts, cells=cells)


@dataclass(frozen=True)
class Partition:
    """Tensors cut into cells, so that each of some boxes is a union of cells. What no box holds is in cells too.

    A tensor is cut along its first dim at every box's edge, then each slab along the second dim at the edges of the
    boxes in that slab, and so on. Boxes that tile a tensor as a grid become one cell each.
    """

    levels: tuple[_Level, ...]

    @staticmethod
    def of(shapes: Ints, boxes: Boxes) -> tuple["Partition", Boxes]:
        """The partition of tensors of these shapes by `boxes`, and `boxes` split by it."""
        levels = []
        tensors = np.arange(len(shapes))  # The one that each cell is in.
        for dim, extents in enumerate(np.maximum(shapes, 1).T):
            origins = np.r_[0, np.cumsum(extents[tensors])]
            starts = origins[boxes.cells] + boxes.offsets[:, dim]
            edges = np.sort(np.concatenate([origins, starts, starts + boxes.sizes[:, dim]]))
            level = _Level(origins, cuts=edges[changes(edges)])
            tensors = np.repeat(tensors, np.diff(level.cuts.searchsorted(origins)))
            boxes = level.split(boxes, dim)
            levels.append(level)
        return Partition(tuple(levels)), boxes

    def __len__(self) -> int:
        return len(self.levels[-1].cuts) - 1

    def split(self, boxes: Boxes) -> Boxes:
        """The parts of `boxes` in each cell that they meet, in the order of the boxes and then of the cells."""
        for dim, level in enumerate(self.levels):
            boxes = level.split(boxes, dim)
        return boxes


def slice_flat(boxes: Boxes, starts: Ints, stops: Ints) -> tuple[Ints, Boxes]:
    """Elements `start:stop` of each box in row-major order, as boxes: which box each is from, and the boxes.

    Such a range is the end of one row, some whole rows, and the start of another. The two ends are ranges again.
    """
    rows = np.arange(len(boxes))
    found_rows, found = [], []
    for dim in range(boxes.sizes.shape[1]):
        row_elements = row_products(boxes.sizes[:, dim + 1 :])
        head = np.minimum(-(-starts // row_elements) * row_elements, stops)
        tail = np.maximum(stops // row_elements * row_elements, head)
        edges = np.stack([starts, head, tail, stops])
        third, index = np.nonzero(edges[:-1] < edges[1:])
        starts, stops, row_elements = edges[third, index], edges[third + 1, index], row_elements[index]
        boxes, rows, skipped = boxes[index], rows[index], starts // row_elements
        boxes.offsets[:, dim] += skipped
        boxes.sizes[:, dim] = -(-stops // row_elements) - skipped
        whole = third == 1
        found_rows.append(rows[whole])
        found.append(boxes[whole])
        boxes, rows = boxes[~whole], rows[~whole]
        starts, stops = (starts - skipped * row_elements)[~whole], (stops - skipped * row_elements)[~whole]
    return np.concatenate(found_rows), Boxes.join(*found)

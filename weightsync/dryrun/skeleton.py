"""A model without data: its tensors in memory, and the checkpoint's shards as boxes of them."""

from dataclasses import dataclass
from typing import Self

import numpy as np
from transformers import PreTrainedConfig

from weightsync._native.copies import ITEMSIZES
from weightsync.dryrun.cuts import Cuts, find_cuts
from weightsync.layout import Layout
from weightsync.manifest import Ints, Manifest, Mask
from weightsync.models import meta_model
from weightsync.plan.arrays import row_products
from weightsync.shard import Shard
from weightsync.weights import shards


@dataclass(frozen=True)
class Skeleton:
    """`shapes` has a row for each of `tensors`, and the other arrays have one for each shard of `whole`."""

    tensors: list[Cuts]
    shapes: Ints  # Padded with 1, by at least one column.
    whole: Manifest  # Of one rank that holds everything.
    owners: Ints  # The tensor that the shard is a box of.
    starts: Ints  # Where the box lies in that tensor.
    stops: Ints
    dims: Ints  # For each of the shard's dims, the tensor's dim that it runs along. Any of extent 1 has the last.

    @classmethod
    def of(cls, config: PreTrainedConfig) -> Self:
        model = meta_model(config)
        tensors, listed = find_cuts(model), shards(model)
        skeleton = cls._locate(tensors, listed)
        # A checkpoint may reshape a tensor, so that its shards are no boxes of it. Such a tensor keeps its name and
        # shape in memory instead. Both sides do so, and the bytes that move are the same.
        reshaped = set(skeleton.owners[~skeleton._are_boxes()].tolist())
        if not reshaped:
            return skeleton
        listed = [shard for shard, owner in zip(listed, skeleton.owners, strict=True) if owner not in reshaped]
        listed += [Shard(f"{name}:memory", tensors[i].tensor) for i in sorted(reshaped) for name in tensors[i].names]
        return cls._locate(tensors, listed)

    @property
    def parameters(self) -> int:
        return sum(cuts.tensor.numel() for cuts in self.tensors if cuts.is_parameter)

    @property
    def layers(self) -> int:
        return 1 + max(max(cuts.layers) for cuts in self.tensors)

    @classmethod
    def _locate(cls, tensors: list[Cuts], listed: list[Shard]) -> Self:
        width = 1 + max(cuts.tensor.ndim for cuts in tensors)
        shapes = np.array([(*cuts.tensor.shape, *[1] * width)[:width] for cuts in tensors], np.int64)
        numbers = {cuts.tensor.untyped_storage()._cdata: number for number, cuts in enumerate(tensors)}
        owners = np.array([numbers[shard.tensor.untyped_storage()._cdata] for shard in listed], np.int64)
        firsts = np.array([shard.tensor.storage_offset() for shard in listed], np.int64)
        whole = Layout.mirrored(listed).manifest

        steps, extents = row_major(shapes)[owners], shapes[owners]
        starts = firsts[:, None] // steps % np.maximum(extents, 1)
        shard_steps = whole.strides // ITEMSIZES[whole.dtypes, None]
        runs_along = (shard_steps[:, :, None] == steps[:, None, :]) & (extents[:, None, :] > 1)
        dims = np.where(runs_along.any(axis=2), runs_along.argmax(axis=2), width - 1)
        sizes = np.ones_like(starts)
        np.put_along_axis(sizes, dims, whole.sizes, axis=1)
        return cls(tensors, shapes, whole, owners, starts, starts + sizes, dims)

    def _are_boxes(self) -> Mask:
        inside = (self.stops <= self.shapes[self.owners]).all(axis=1)
        return np.asarray(inside & (row_products(self.stops - self.starts) == row_products(self.whole.sizes)))


def row_major(sizes: Ints) -> Ints:
    """The strides, in elements, of contiguous tensors of these sizes."""
    sizes = np.maximum(sizes, 1)
    return np.asarray(np.cumprod(sizes[:, ::-1], axis=1)[:, ::-1] // sizes)

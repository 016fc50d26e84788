"""The manifests that a mesh's ranks would publish.

They say what `Layout.mirrored` and `Layout.packed` would say of each rank's shards, but are worked out in numpy: a
large mesh has millions of shards.
"""

from dataclasses import replace

import numpy as np

from weightsync._native.copies import DTYPES, ITEMSIZES
from weightsync.dryrun.mesh import Mesh, Place
from weightsync.dryrun.skeleton import Skeleton, row_major
from weightsync.layout import ALIGNMENT
from weightsync.manifest import Ints, Manifest
from weightsync.models import FOLLOWING_DTYPE
from weightsync.plan.arrays import row_products, row_sums
from weightsync.plan.quantised import Quantised


def trainer_manifests(model: Skeleton, mesh: Mesh, dtype: str) -> list[Manifest]:
    """Each rank keeps its part of each tensor in a storage of its own."""
    cutter, places = _Cutter(model, mesh, dtype), mesh.places()
    distinct = {place: cutter.manifest(place) for place in dict.fromkeys(places)}
    return [distinct[place] for place in places]


def rollout_manifests(model: Skeleton, mesh: Mesh, dtype: str, formats: dict[str, int] | None = None) -> list[Manifest]:
    """Each rank receives into one packed buffer, as in `copy` mode. It holds the names in `formats` as block FP8."""
    manifests = trainer_manifests(model, mesh, dtype)
    return [_packed(Quantised.of(each, formats).manifest if formats else each) for each in manifests]


class _Cutter:
    def __init__(self, model: Skeleton, mesh: Mesh, dtype: str) -> None:
        self._model, self._mesh = model, mesh
        self._names = np.array(model.whole.names, object)
        self._dtypes = np.where(
            model.whole.dtypes == DTYPES.index(FOLLOWING_DTYPE), DTYPES.index(dtype), model.whole.dtypes
        )

        # For each tensor.
        tensors = model.tensors
        self._itemsizes = np.zeros(len(tensors), np.int64)
        self._itemsizes[model.owners] = ITEMSIZES[self._dtypes]
        self._experts = np.flatnonzero([cuts.is_experts for cuts in tensors])
        self._parameters = np.flatnonzero([cuts.is_parameter for cuts in tensors])
        self._on_stage = np.zeros((mesh.pp, len(tensors)), np.bool_)
        layers = model.layers
        for number, cuts in enumerate(tensors):
            self._on_stage[[layer * mesh.pp // layers for layer in cuts.layers], number] = True

        # For each tensor that TP cuts.
        cut = [(number, cuts.tp_dim, cuts.heads or 0) for number, cuts in enumerate(tensors) if cuts.tp_dim is not None]
        self._tp_tensors, self._tp_dims, self._heads = np.array(cut, np.int64).reshape(-1, 3).T

    def manifest(self, place: Place) -> Manifest:
        model, whole = self._model, self._model.whole
        lows, highs = self._boxes(place)
        local_nbytes = row_products(highs - lows) * self._itemsizes
        spans = (local_nbytes // ALIGNMENT + 1) * ALIGNMENT  # With a gap after each storage.
        bases, steps = np.cumsum(spans) - spans, row_major(highs - lows) * self._itemsizes[:, None]

        # Dim 0 alone rules out most experts, and cheaply.
        near = (model.starts[:, 0] < highs[:, 0][model.owners]) & (model.stops[:, 0] > lows[:, 0][model.owners])
        rows = np.flatnonzero(near)
        starts = np.maximum(model.starts[rows], lows[model.owners[rows]])
        stops = np.minimum(model.stops[rows], highs[model.owners[rows]])
        held = (starts < stops).all(axis=1)
        rows, starts, stops = rows[held], starts[held], stops[held]

        owners, width = model.owners[rows], whole.ndims[rows].max(initial=1)

        def in_shard_dims(table: Ints) -> Ints:
            return np.take_along_axis(table, model.dims[rows, :width], axis=1)

        sizes = in_shard_dims(stops - starts)
        return Manifest(
            names=tuple(self._names[rows]),
            dtypes=self._dtypes[rows],
            ndims=whole.ndims[rows],
            shapes=whole.shapes[rows, :width],
            offsets=whole.offsets[rows, :width] + in_shard_dims(starts - model.starts[rows]),
            sizes=sizes,
            addresses=bases[owners] + row_sums((starts - lows[owners]) * steps[owners]),
            strides=in_shard_dims(steps[owners]) * (sizes > 1),
            formats=np.zeros_like(rows),
            nbytes=int(spans.sum()),
        )

    def _boxes(self, place: Place) -> tuple[Ints, Ints]:
        """The box that a rank holds of each tensor. FSDP cuts what the other axes leave."""
        mesh, shapes = self._mesh, self._model.shapes
        lows, highs = np.zeros_like(shapes), shapes * self._on_stage[place.pp][:, None]

        def keep_chunk(tensors: Ints, dims: Ints | int, index: Ints | int, count: Ints | int) -> None:
            """As `torch.chunk` cuts: the last chunks may be short, or empty."""
            low, high = lows[tensors, dims], highs[tensors, dims]
            size = -(-(high - low) // count)
            lows[tensors, dims] = np.minimum(low + index * size, high)
            highs[tensors, dims] = np.minimum(low + (index + 1) * size, high)

        # With fewer heads than ranks, neighbouring ranks hold the same head: 0, 0, 1, 1.
        parts = np.where(self._heads > 0, np.minimum(self._heads, mesh.tp), mesh.tp)
        keep_chunk(self._tp_tensors, self._tp_dims, place.tp * parts // mesh.tp, parts)
        keep_chunk(self._experts, 0, place.ep, mesh.ep)
        keep_chunk(self._parameters, 0, place.fsdp, mesh.fsdp)
        return lows, highs


def _packed(manifest: Manifest) -> Manifest:
    counts, itemsizes = row_products(manifest.sizes), ITEMSIZES[manifest.dtypes]
    distinct = np.flatnonzero(manifest.ties == np.arange(len(manifest)))
    starts, end = [], 0
    for count, itemsize in zip(counts[distinct].tolist(), itemsizes[distinct].tolist(), strict=True):
        starts.append(end + -end % itemsize)
        end = starts[-1] + count * itemsize
    addresses = np.array(starts, np.int64)[distinct.searchsorted(manifest.ties)]
    strides = row_major(manifest.sizes) * itemsizes[:, None] * (manifest.sizes > 1)
    return replace(manifest, addresses=addresses, strides=strides, nbytes=end)

"""A step that moves some values by one unit in the last place, and how fast a sender finds them."""

import math
import time

import numpy as np
from numpy.typing import NDArray

from weightsync._native import copies as records
from weightsync.bench.workload import Side, Tensors, Workload, bits
from weightsync.deltas import Baseline
from weightsync.plan import cutting


def change(workload: Workload, tensors: Tensors, side: Side, rank: int, fraction: float, seed: int) -> None:
    """Every rank draws the whole model's changes, and makes those in its own boxes."""
    random = np.random.default_rng(seed)
    for weight in workload.weights:
        places, steps = _draw(random, math.prod(weight.shape), fraction)
        indices, box = np.unravel_index(places, weight.shape), weight.box(side, rank)
        held = np.logical_and.reduce([(i >= cut.start) & (i < cut.stop) for i, cut in zip(indices, box, strict=True)])
        own = tuple(i[held] - cut.start for i, cut in zip(indices, box, strict=True))
        bits(tensors[weight.name])[own] += steps[held]


def scan_over_memcpy(nbytes: int, fraction: float, rounds: int, source: str = "bfloat16") -> float:
    """The speed of comparing and encoding on one core, over that of copying the same `nbytes` of bfloat16.

    A `source` of float32 has twice as many bytes, and is cast on the way.
    """
    random = np.random.default_rng(0)
    weights = random.integers(-(2**15), 2**15, nbytes // 2, np.int16)
    weights &= ~0x4000  # So that none is a NaN.
    target, shift = weights.copy(), {"bfloat16": 0, "float32": 16}[source]
    masters = weights.astype(np.int32) << shift if shift else weights
    route = records.contiguous(np.array([masters.ctypes.data]), np.array([0]), np.array([len(weights)]))
    route["src_dtype"], route["dst_dtype"] = map(records.DTYPES.index, (source, "bfloat16"))
    route["src_strides"] *= masters.itemsize
    route["dst_strides"] *= weights.itemsize
    pieces = cutting.cut(route, cutting.piece_bytes(nbytes))
    scanner = Baseline(pieces, None).scanner(pieces, None)
    scanner.run(0, len(pieces), compare=False)
    scans_s, copies_s = [], []
    for _ in range(rounds):
        places, steps = _draw(random, len(weights), fraction)
        masters[places] += steps.astype(masters.dtype) << shift
        start_s = time.perf_counter()
        scanner.run(0, len(pieces))
        scanned_s = time.perf_counter()
        np.copyto(target, weights)
        scans_s.append(scanned_s - start_s)
        copies_s.append(time.perf_counter() - scanned_s)
    return min(copies_s) / min(scans_s)


def _draw(random: np.random.Generator, count: int, fraction: float) -> tuple[NDArray[np.int64], NDArray[np.int16]]:
    """Each value changes with that probability, up or down."""
    expected = count * fraction
    places = np.cumsum(random.geometric(fraction, int(expected + 8 * math.sqrt(expected)) + 8).clip(max=count + 1)) - 1
    places = places[places < count]
    return places, 2 * random.integers(0, 2, len(places), np.int16) - np.int16(1)

"""Quantises boxes to block FP8, on the host or on a GPU, with the same bits on both."""

from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from weightsync._native import blocks, kernels
from weightsync._native.blocks import BlockBoxes
from weightsync.engine.limits import available_memory
from weightsync.errors import TransportError
from weightsync.places import Place

Maxima = NDArray[np.uint32]
"""For each block, the bits of a float32 magnitude. They order as the numbers do, with NaN on top."""

ALIGNMENT = 64
"""Of the memory. Values are stored fastest where their rows start at multiples of it."""


class Job(Protocol):
    """Boxes that are ready to run. A call releases the GIL, and returns when any thread or stream can see its result.

    It follows no stream: the caller waits for the work that writes the sources, and keeps them alive.
    """

    def measure(self) -> Maxima:
        """The largest magnitude that the edges have in each block, and 0 where they have none."""

    def quantise(self, maxima: Maxima) -> None:
        """Stores each box's values, and the scales of its blocks, from the larger of `maxima` and the box's own."""


class Quantiser:
    """Owns `nbytes` at `pointer`: a float32 scale for each block, and then room for values."""

    def __init__(self, place: Place, num_blocks: int, nbytes: int) -> None:
        if not 0 <= 4 * num_blocks <= nbytes:
            raise ValueError(f"{nbytes} bytes cannot hold the scales of {num_blocks} blocks")
        self.place, self.num_blocks, self.nbytes = place, num_blocks, nbytes
        if place:
            raise TransportError("FP8 weights cannot be made on a GPU; keep the trainer's weights on the CPU")
        self._memory = _host_memory(nbytes)
        self.pointer: int = self._memory.ctypes.data

    def prepare(self, edges: BlockBoxes, boxes: BlockBoxes) -> Job:
        """`edges` are measured and `boxes` quantised. Boxes that share a block must get its maximum from `maxima`."""
        edges, boxes = blocks.checked(edges, self.num_blocks, None), blocks.checked(boxes, self.num_blocks, self.nbytes)
        return _HostJob(self, edges, boxes)


class _HostJob:
    def __init__(self, quantiser: Quantiser, edges: BlockBoxes, boxes: BlockBoxes) -> None:
        self._quantiser, self._edges, self._boxes = quantiser, edges, boxes

    def measure(self) -> Maxima:
        maxima = np.zeros(self._quantiser.num_blocks, np.uint32)
        kernels.measure(self._edges, maxima)
        return maxima

    def quantise(self, maxima: Maxima) -> None:
        num_blocks = self._quantiser.num_blocks
        if maxima.dtype != np.uint32 or maxima.shape != (num_blocks,):
            raise ValueError(f"expected {num_blocks} maxima of uint32, got {maxima.shape} of {maxima.dtype}")
        kernels.quantise(self._boxes, np.require(maxima, requirements="CA"), self._quantiser.pointer)


def _host_memory(nbytes: int) -> NDArray[np.uint8]:
    # The kernel answers a request that is too large with the OOM killer, not with an error.
    available_bytes, limit = available_memory()
    if nbytes > available_bytes:
        raise TransportError(
            f"cannot get {nbytes / 2**20:,.0f} MiB for the FP8 copy of this rank's weights: {limit} leaves "
            f"{max(available_bytes, 0) / 2**20:,.0f} MiB. Raise that limit, or train on more ranks"
        )
    memory = np.zeros(nbytes + ALIGNMENT, np.uint8)
    return memory[-memory.ctypes.data % ALIGNMENT :][:nbytes]

"""Quantises boxes to block FP8, on the host or on a GPU, with the same bits on both."""

from typing import Protocol

import numpy as np
import torch
from numpy.typing import NDArray

from weightsync import scratch
from weightsync._native import blocks, kernels
from weightsync._native.blocks import BlockBoxes
from weightsync.engine.memory import DeviceMapping
from weightsync.places import Place

Maxima = NDArray[np.uint32]
"""For each block, the bits of a float32 magnitude. They order as the numbers do, with NaN on top."""

_SHORTAGE = "the FP8 copy of this rank's weights", "train on more ranks"


class Quantiser:
    """Owns `nbytes` at `pointer`: a float32 scale for each block, and then room for values.

    Values are stored fastest where their rows start at multiples of `scratch.ALIGNMENT`.
    """

    def __init__(self, place: Place, num_blocks: int, nbytes: int) -> None:
        if not 0 <= 4 * num_blocks <= nbytes:
            raise ValueError(f"{nbytes} bytes cannot hold the scales of {num_blocks} blocks")
        self.place, self.num_blocks, self.nbytes = place, num_blocks, nbytes
        self._memory = scratch.on_gpu(place, nbytes, *_SHORTAGE) if place else scratch.on_host(nbytes, *_SHORTAGE)
        self.pointer: int = (
            self._memory.pointer if isinstance(self._memory, DeviceMapping) else self._memory.ctypes.data
        )

    @property
    def tensor(self) -> torch.Tensor:
        """Its bytes. The tensor keeps them alive."""
        if isinstance(self._memory, DeviceMapping):
            return self._memory.device.wrap(self.pointer, self._memory.nbytes, self._memory)[: self.nbytes]
        return torch.from_numpy(self._memory)

    def prepare(self, edges: BlockBoxes, boxes: BlockBoxes) -> "Job":
        """`edges` are measured and `boxes` quantised. Boxes that share a block must get its maximum from `maxima`."""
        edges, boxes = blocks.checked(edges, self.num_blocks, None), blocks.checked(boxes, self.num_blocks, self.nbytes)
        runner: _Kernels
        if isinstance(self._memory, DeviceMapping):
            from weightsync.engine.device.block_job import DeviceKernels

            runner = DeviceKernels(self._memory, self.num_blocks, edges, boxes)
        else:
            runner = _HostKernels(self._memory, edges, boxes)
        return Job(runner, self.num_blocks, bool(len(edges)), bool(len(boxes)))


class Job:
    """Boxes that are ready to run. A call releases the GIL, and returns when any thread or stream can see its result.

    It follows no stream: the caller waits for the work that writes the sources, and keeps them alive.
    """

    def __init__(self, runner: "_Kernels", num_blocks: int, has_edges: bool, has_boxes: bool) -> None:
        self._runner, self._num_blocks, self._has_edges, self._has_boxes = runner, num_blocks, has_edges, has_boxes

    def measure(self) -> Maxima:
        """The largest magnitude that the edges have in each block, and 0 where they have none."""
        maxima = np.zeros(self._num_blocks, np.uint32)
        if self._has_edges:
            self._runner.measure(maxima)
        return maxima

    def quantise(self, maxima: Maxima) -> None:
        """Stores each box's values, and the scales of its blocks, from the larger of `maxima` and the box's own."""
        if maxima.dtype != np.uint32 or maxima.shape != (self._num_blocks,):
            raise ValueError(f"expected {self._num_blocks} maxima of uint32, got {maxima.shape} of {maxima.dtype}")
        if self._has_boxes:
            self._runner.quantise(np.require(maxima, requirements=["C", "A"]))


class _Kernels(Protocol):
    def measure(self, maxima: Maxima) -> None: ...
    def quantise(self, maxima: Maxima) -> None: ...


class _HostKernels:
    def __init__(self, memory: NDArray[np.uint8], edges: BlockBoxes, boxes: BlockBoxes) -> None:
        self._memory, self._edges, self._boxes = memory, edges, boxes

    def measure(self, maxima: Maxima) -> None:
        kernels.measure(self._edges, maxima)

    def quantise(self, maxima: Maxima) -> None:
        kernels.quantise(self._boxes, maxima, self._memory.ctypes.data)

"""Copies of a rank's share in host memory, in the order of its files."""

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial
from weakref import WeakKeyDictionary

from weightsync._native import copies as records
from weightsync._native import kernels
from weightsync._native.copies import Copies
from weightsync.archive.packing import Packing
from weightsync.archive.writer import Body
from weightsync.engine.gpus import Device
from weightsync.trainers.placement import Placement

Step = Callable[[int], None]
"""Copies a part of the weights into the body at that address."""


@dataclass(eq=False)
class Snapshot:
    bodies: list[Body]
    version: int = 0
    step: int | None = None


class Snapshotter:
    """Takes snapshots, on one thread at a time."""

    def __init__(self, packings: Sequence[Packing]) -> None:
        self._packings = packings
        self._steps: WeakKeyDictionary[Placement, list[list[Step]]] = WeakKeyDictionary()

    def blank(self) -> Snapshot:
        return Snapshot([Body.empty(packing) for packing in self._packings])

    def take(self, placement: Placement, snapshot: Snapshot) -> None:
        if placement not in self._steps:
            self._steps[placement] = [_plan(placement, packing) for packing in self._packings]
        for body, steps in zip(snapshot.bodies, self._steps[placement], strict=True):
            body.digests = None
            for step in steps:
                step(body.data.ctypes.data)


def _plan(placement: Placement, packing: Packing) -> list[Step]:
    copies, places = placement.resolve(packing.copies(placement.manifest))
    return [
        _from_gpu(device, copies[rows]) if device else partial(kernels.run, copies[rows], 0)
        for device, rows in places.items()
    ]


def _from_gpu(device: Device, copies: Copies) -> Step:
    from weightsync.engine.device.reading import Reading

    reading, nbytes = Reading(device, copies), records.nbytes(copies)

    def step(body: int) -> None:
        first = 0
        for group in reading.groups(nullcontext):
            rows = slice(first, first := first + len(group))
            kernels.run(records.contiguous(group["src"], copies["dst"][rows], nbytes[rows]), 0, body)

    return step

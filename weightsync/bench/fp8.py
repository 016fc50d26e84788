"""Times the CPU's block-FP8 kernel against the same arithmetic in torch ops, each on one thread."""

import time
from collections.abc import Callable
from dataclasses import asdict, dataclass
from functools import partial

import numpy as np
import torch

from weightsync._native import kernels
from weightsync._native.blocks import BOX
from weightsync._native.copies import DTYPES
from weightsync.bench.errors import BenchError
from weightsync.bench.target import Target
from weightsync.bench.timing import Timing
from weightsync.fp8 import BLOCK
from weightsync.fp8.quantiser import ALIGNMENT, Quantiser

SOURCES = ("bfloat16", "float32")
# torch is timed on whole tensors, and on strips whose temporaries stay in the cache. Its fastest counts.
STRIPS = {"torch, 128 rows at a time": BLOCK[0], "torch, 512 rows at a time": 4 * BLOCK[0], "torch, whole": 2**31}


@dataclass(frozen=True)
class Report:
    elements: int
    timings: dict[str, dict[str, Timing]]
    """By the source's dtype, and by method."""

    @property
    def targets(self) -> list[Target]:
        """For the instruction set that a sender would use here."""
        ours = kernels.instruction_sets()[0]
        return [
            Target(f"{dtype}: {ours} over torch's fastest", self.over_torch(dtype, ours), "at least", 5)
            for dtype in self.timings
        ]

    def over_torch(self, dtype: str, method: str) -> float:
        timings = self.timings[dtype]
        return min(timings[name].median_seconds for name in STRIPS) / timings[method].median_seconds

    def as_json(self) -> dict[str, object]:
        return asdict(self) | {"targets": [asdict(target) | {"met": target.met} for target in self.targets]}


def run(rows: int, columns: int, rounds: int) -> Report:
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        return Report(rows * columns, {dtype: _compare(dtype, rows, columns, rounds) for dtype in SOURCES})
    finally:
        torch.set_num_threads(threads)
        kernels.use_instruction_set(kernels.instruction_sets()[0])


def _compare(dtype: str, rows: int, columns: int, rounds: int) -> dict[str, Timing]:
    """The methods take turns, and all store into the same memory."""
    weights = torch.empty(rows, columns, dtype=getattr(torch, dtype)).normal_(0, 0.02)
    grid = rows // BLOCK[0], columns // BLOCK[1]
    num_blocks = grid[0] * grid[1]
    start = -(-4 * num_blocks // ALIGNMENT) * ALIGNMENT
    quantiser, box = Quantiser(None, num_blocks, start + weights.numel()), np.zeros(1, BOX)
    box["src"], box["src_dtype"], box["dst"] = weights.data_ptr(), DTYPES.index(dtype), start
    box["shape"], box["src_strides"] = weights.shape, np.array(weights.stride()) * weights.itemsize
    box["block"], box["scale_stride"] = BLOCK, grid[1]
    job, memory = quantiser.prepare(box[:0], box), quantiser.tensor
    scales = memory[: 4 * num_blocks].view(torch.float32).view(grid)
    values = memory[start:].view(torch.float8_e4m3fn).view(rows, columns)

    def ours(instruction_set: str) -> None:
        kernels.use_instruction_set(instruction_set)
        job.quantise(job.measure())

    methods: dict[str, Callable[[], None]] = {}
    for name, strip in STRIPS.items():
        methods[name] = partial(_in_torch, weights, values, scales, torch.empty(min(strip, rows), columns))
    expected, seconds = None, []
    methods |= {name: partial(ours, name) for name in kernels.instruction_sets()}
    for name, method in [*methods.items()] * (1 + rounds):
        memory.zero_()
        began = time.perf_counter()
        method()
        seconds.append(time.perf_counter() - began)
        expected = memory.clone() if expected is None else expected
        if not torch.equal(memory, expected):
            raise BenchError(f"{name}: its FP8 from {dtype} differs from torch's")
    return {name: Timing(tuple(seconds[n :: len(methods)][1:])) for n, name in enumerate(methods)}


def _in_torch(weights: torch.Tensor, values: torch.Tensor, scales: torch.Tensor, scratch: torch.Tensor) -> None:
    """In place in one float32 buffer, so that nothing large is allocated."""
    rows = len(scratch)
    strips = torch.split(weights, rows), torch.split(values, rows), torch.split(scales, rows // BLOCK[0])
    for source, target, scale in zip(*strips, strict=True):
        wide = scratch[: len(source)].copy_(source)
        blocks = wide.view(len(scale), BLOCK[0], -1, BLOCK[1])
        largest = torch.maximum(blocks.amax(1), blocks.amin(1).neg_()).amax(2)
        torch.div(largest.clamp_(min=1e-4), 448, out=scale)
        blocks.div_(scale[:, None, :, None]).clamp_(-448, 448)
        target.copy_(wide)

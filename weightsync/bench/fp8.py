"""`weightsync bench fp8`: the CPU's block-FP8 kernel against the same arithmetic in torch ops, each on one thread."""

import time
from collections.abc import Callable
from functools import partial

import numpy as np
import torch

from weightsync._native import kernels
from weightsync._native.blocks import BOX
from weightsync._native.copies import DTYPES
from weightsync.bench.errors import BenchError
from weightsync.bench.report import Report, Target, milliseconds
from weightsync.bench.timing import Timing, take_turns
from weightsync.fp8 import BLOCK
from weightsync.fp8.quantiser import Quantiser
from weightsync.scratch import ALIGNMENT

SHAPE = (18432, 7168)  # Whole blocks, and well above the cache.
SOURCES = ("bfloat16", "float32")
# torch is timed on whole tensors, and on strips whose temporaries stay in the cache. Its fastest counts.
STRIPS = {"torch, 128 rows at a time": BLOCK[0], "torch, 512 rows at a time": 4 * BLOCK[0], "torch, whole": 2**31}


def run(rounds: int) -> Report:
    threads, ours = torch.get_num_threads(), kernels.instruction_sets()[0]  # What a sender would use here.
    torch.set_num_threads(1)
    try:
        times = {dtype: _compare(dtype, *SHAPE, rounds) for dtype in SOURCES}
    finally:
        torch.set_num_threads(threads)
        kernels.use_instruction_set(ours)
    tables, targets, figures = [], [], {}
    for dtype, timings in times.items():
        torch_s = min(timings[name].p50_seconds for name in STRIPS)
        rows = [
            [method, *milliseconds(timing.best_seconds, timing.p50_seconds), f"{torch_s / timing.p50_seconds:.2f}"]
            for method, timing in timings.items()
        ]
        tables.append([[f"From {dtype}", "best ms", "p50 ms", "over torch"], *rows])
        speedup = torch_s / timings[ours].p50_seconds
        targets.append(Target(f"{dtype}: {ours} over torch's fastest", speedup, "at least", 5))
        figures[dtype] = {method: timing.as_json() for method, timing in timings.items()}
    title = f"A weight of {SHAPE[0]:,} by {SHAPE[1]:,} to block FP8 on one core, checked bit for bit"
    return Report(title, tables, {"shape": SHAPE, "times": figures}, targets)


def _compare(dtype: str, rows: int, columns: int, rounds: int) -> dict[str, Timing]:
    """All methods store into the same memory."""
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
    methods |= {name: partial(ours, name) for name in kernels.instruction_sets()}
    expected = None

    def play(name: str, _: int) -> float:
        nonlocal expected
        memory.zero_()
        start_s = time.perf_counter()
        methods[name]()
        seconds = time.perf_counter() - start_s
        expected = memory.clone() if expected is None else expected
        if not torch.equal(memory, expected):
            raise BenchError(f"{name}: its FP8 from {dtype} differs from torch's")
        return seconds

    return {name: Timing(seconds) for name, seconds in take_turns(play, methods, rounds, warm_ups=1).items()}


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

"""Compiles the kernels for real GPUs, which takes none. As a script it does so for every pair of dtypes, in minutes:

python -m tests.gpu.compile_kernel 80 90
"""

import itertools
import re
import sys
from types import SimpleNamespace
from unittest import mock

import numpy as np
import torch
from triton.backends.compiler import GPUTarget
from triton.runtime import jit

from tests.blocks import SOURCES, box_of
from weightsync._native.copies import CASTABLE, COPY, DTYPES
from weightsync.engine.device import block_kernel, block_table, kernel, table


def compiled(capability, function, arguments, settings):
    """It goes the way of a launch, up to the loading."""
    gpu = SimpleNamespace(
        get_current_device=lambda: -capability,
        get_current_stream=lambda _: 0,
        get_current_target=lambda: GPUTarget("cuda", capability, 32),
    )
    words = torch.zeros(table.HEAD, dtype=torch.int64)
    with mock.patch.object(jit, "driver", SimpleNamespace(active=gpu)):
        first, *others = (
            function.warmup(words, *[value] * arguments, grid=(1,), **settings) for value in (0, 1, 1 << 46)
        )
    assert all(each is first for each in others), "a later launch would compile again"
    assert first.asm["cubin"]
    return first.asm


def accesses(capability, names):
    """The PTX instructions that load, store or flush to zero."""
    ptx = compiled(capability, kernel.move, 5, table.constants(tuple(map(DTYPES.index, names))) | table.OPTIONS)["ptx"]
    return set(re.findall(r"\b(?:ld|st)\.(?:global|shared|local)[.\w]*|\S*\.ftz\S*", ptx))


def block_instructions(capability, dtype, layout, measures, block=(128, 128)):
    """Those of the FP8 kernel that load, store, divide, convert or flush to zero."""
    x = torch.empty(256, 256, dtype=dtype)
    [(_, _, constants)] = block_table.build(box_of(x if layout == "rows" else x.T, block), measures=measures).launches
    ptx = compiled(capability, block_kernel.quantise, 4, constants | block_table.options(constants))["ptx"]
    return set(re.findall(r"\b(?:(?:ld|st)\.(?:global|local)|atom\.|div\.|rcp\.|cvt\.)[.\w]*|\S*\.ftz\S*", ptx))


if __name__ == "__main__":
    capabilities = list(map(int, sys.argv[1:]))
    for variant in itertools.product(capabilities, SOURCES, ["rows", "transposed"], [False, True]):
        print(*variant, *sorted(block_instructions(*variant)), flush=True)
    copies = np.zeros(CASTABLE.sum(), COPY)
    copies["src_dtype"], copies["dst_dtype"] = np.nonzero(CASTABLE)
    for dtypes in sorted(table.pairs_of(copies)):
        for capability in capabilities:
            names = [DTYPES[code] for code in dtypes]
            print(capability, *names, *sorted(accesses(capability, names)), flush=True)

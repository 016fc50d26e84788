"""Values with which to try a loader. They are made one tensor at a time, and can be made again."""

import zlib

import torch
from torch import Tensor

from weightsync.rollout.traced.catalog import Spec

UNWRITTEN = 0xFF
"""No element of a probe is made of this byte alone. In a float it is a NaN."""

_CHUNK = 1 << 22


def probe(name: str, spec: Spec, side: int, device: torch.device) -> Tensor:
    """The two sides, 0 and 1, differ in every element, and are otherwise independent.

    So a write that is missed always shows, even in a dtype with 256 values.
    """
    seed = zlib.crc32(name.encode())
    coins, dice = (torch.Generator(device).manual_seed(each % 2**32) for each in (seed, seed + 1 + side))
    tensor = torch.empty(spec.shape, dtype=spec.dtype, device=device)
    for chunk in torch.split(tensor.view(-1), _CHUNK):
        coin = torch.randint(2, chunk.shape, generator=coins, dtype=torch.int8, device=device) ^ side
        if spec.dtype is torch.bool:
            chunk.copy_(coin)
        elif spec.dtype.is_floating_point:
            # Even over the bit patterns from 2**-6 to 8, which FP8 has, and whose exponentials float16 has.
            size = torch.empty(chunk.shape, dtype=torch.float32, device=device).uniform_(-6, 3, generator=dice).exp2_()
            chunk.copy_(size.mul_(2 * coin - 1))
        else:
            half = min(torch.iinfo(spec.dtype).max // 2, 2**30)
            chunk.copy_(2 * torch.randint(half, chunk.shape, generator=dice, device=device) + coin)
    return tensor

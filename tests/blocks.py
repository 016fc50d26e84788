"""Block FP8 in torch ops, and random boxes to compare a Quantiser with it."""

import random
import re
from copy import deepcopy
from dataclasses import dataclass
from unittest import mock

import numpy as np
import torch
from torch.nn.functional import pad

from tests.weightsync.weights.reference import saved
from weightsync._native.blocks import BOX
from weightsync._native.copies import DTYPES

SOURCES = [torch.float16, torch.bfloat16, torch.float32]
SENTINEL = 0xA5
PROJECTION = re.compile(r"(proj\w*|w\d)\.weight$")


def block_maxima(x, block):
    *outer, rows, columns = x.shape
    padded = pad(x.float().abs(), (0, -columns % block[1], 0, -rows % block[0]))
    amax = padded.reshape(*outer, -(-rows // block[0]), block[0], -(-columns // block[1]), block[1]).amax((-3, -1))
    return amax.masked_fill(amax.isnan(), torch.nan)  # Which NaN amax returns depends on the shape.


def quantised(x, block=(128, 128), pow2=False, amax=None):
    """The values and the scales of a whole tensor."""
    scale = (block_maxima(x, block) if amax is None else amax).clamp(min=1e-4) / 448
    if pow2:
        scale = scale.double().log2().ceil().exp2().float()
    each = scale.repeat_interleave(block[0], -2).repeat_interleave(block[1], -1)[..., : x.shape[-2], : x.shape[-1]]
    values = (x.float() / each).clamp(-448, 448).masked_fill(each.isnan(), torch.nan)
    # Infinity over infinity is a NaN whose sign is up to the processor. This is x86's.
    return values.masked_fill(x.isinf() & each.isinf(), -torch.nan).to(torch.float8_e4m3fn), scale


def box_of(x, block=(128, 128), **fields):
    box = np.zeros(1, BOX)
    box["src"], box["src_dtype"] = x.data_ptr(), DTYPES.index(str(x.dtype).removeprefix("torch."))
    box["shape"], box["src_strides"] = x.shape, np.array(x.stride()) * x.itemsize
    box["block"], box["scale_stride"] = block, -(-x.shape[1] // block[1])
    for name, value in fields.items():
        box[name] = value
    return box


def random_weights(rng, shape, dtype):
    """Of any magnitude and spread, with stretches of zeros, and at times an element that is special."""
    generator = torch.Generator().manual_seed(rng.getrandbits(32))
    x = torch.randn(shape, generator=generator) * 2.0 ** rng.choice([0, -6, -14, -20, 10, -130, 120])
    x *= torch.exp2(-torch.rand(shape, generator=generator) * rng.choice([0, 0, 24]))
    if rng.random() < 0.3:
        x[..., : rng.randint(0, shape[-2]), : rng.randint(0, shape[-1])] *= 0
    for _ in range(rng.choice([0, 0, 1, 3])):
        special = rng.choice([torch.nan, -torch.nan, torch.inf, -torch.inf, -0.0, torch.finfo(dtype).max, 448.0])
        x[tuple(map(rng.randrange, shape))] = special
    return x.to(dtype)


def in_any_layout(rng, x, put=torch.clone):
    rows, columns = x.shape
    empty = lambda *shape: put(torch.full(shape, torch.nan, dtype=x.dtype))  # noqa: E731
    layouts = [
        lambda: empty(rows, columns),
        lambda: empty(rows, columns + 8)[:, :columns],
        lambda: empty(rows, columns + 3)[:, 1:-2],
        lambda: empty(columns, rows).T,
        lambda: empty(rows, 2 * columns)[:, ::2],
    ]
    return rng.choice(layouts)().copy_(x)


@dataclass
class Case:
    """Tensors cut into boxes, with what a Quantiser's memory must hold afterwards."""

    sources: list
    edges: np.ndarray
    boxes: np.ndarray
    maxima: np.ndarray
    memory: np.ndarray


def random_case(seed, tensors=3, largest=300, max_blocks=2000, put=torch.clone):
    rng = random.Random(seed)
    sources, edges, boxes, maxima, scales, values = [], [np.zeros(0, BOX)], [], [], [], []
    for _ in range(tensors):
        block = rng.choice([(128, 128), (128, 128), (1, 128), (32, 32), (1, 1), (7, 5), (128, 1), (200, 150), (3, 64)])
        shape = [rng.choice([1, 64, 128, 256, rng.randint(1, largest), rng.randint(1, largest)]) for _ in range(2)]
        while -(-shape[0] // block[0]) * -(-shape[1] // block[1]) > max_blocks:
            dim = rng.randrange(2)
            shape[dim] = -(-shape[dim] // 2)
        x, pow2 = random_weights(rng, shape, rng.choice(SOURCES)), rng.random() < 0.3
        expected, scale = quantised(x, block, pow2)
        cuts = [sorted({0, n, *(rng.randrange(n) for _ in range(rng.choice([0, 0, 1, 2])))}) for n in shape]
        is_cut, first = len(cuts[0]) + len(cuts[1]) > 4, sum(map(len, scales))
        for top, bottom in zip(cuts[0], cuts[0][1:], strict=False):
            for left, right in zip(cuts[1], cuts[1][1:], strict=False):
                sources.append(in_any_layout(rng, x[top:bottom, left:right], put))
                index = first + top // block[0] * scale.shape[1] + left // block[1]
                skip = top % block[0], left % block[1]
                boxes.append(box_of(sources[-1], block, skip=skip, scale=index, scale_stride=scale.shape[1], pow2=pow2))
                edges += boxes[-1:] * is_cut
                values.append(expected[top:bottom, left:right].view(torch.uint8).numpy().ravel())
        maxima.append(block_maxima(x, block).numpy().ravel().view(np.uint32) * is_cut)
        scales.append(scale.numpy().ravel())
    memory = [np.concatenate(scales).view(np.uint8)]
    for box, each in zip(boxes, values, strict=True):
        end = sum(map(len, memory))
        box["dst"] = end + rng.choice([-end % 64, -end % 64, 1])
        memory += [np.full(box["dst"][0] - end, SENTINEL, np.uint8), each]
    memory.append(np.full(64, SENTINEL, np.uint8))
    return Case(sources, *map(np.concatenate, (edges, boxes, maxima, memory)))


def one_nan(maxima):
    return np.minimum(maxima, 0x7F800001)


def around_ties(mantissas):
    """A row of float32 for each of these mantissas of a scale: within 3 steps of each tie times it, and last the
    magnitude that gives that scale, as nearly as one can."""
    scale = torch.from_numpy((mantissas.astype(np.uint32) | 120 << 23).view(np.float32))[:, None]
    ties = torch.cat([torch.arange(17, 32, 2) / 2, torch.arange(1, 16, 2) / 1024])
    near = (ties * scale).view(torch.int32)[:, :, None] + torch.arange(-3, 4, dtype=torch.int32)
    return torch.cat([near.flatten(1).view(torch.float32), (448 * scale).expand(-1, 16)], 1)


def fp8_model(model, folder, block, **options):
    """Loads an FP8 checkpoint of a transformers model, as on a GPU: without one, transformers would dequantise it."""
    from safetensors.torch import save_file
    from transformers import FineGrainedFP8Config
    from transformers.quantizers.quantizer_finegrained_fp8 import FineGrainedFP8HfQuantizer

    tensors = saved(model, folder)
    for name in filter(PROJECTION.search, list(tensors)):
        if not name.startswith(tuple(options.get("modules_to_not_convert") or ())):
            tensors[name], tensors[name + "_scale_inv"] = quantised(tensors[name], block)
    save_file(tensors, folder / "model.safetensors")
    config = deepcopy(model.config)
    config.quantization_config = FineGrainedFP8Config(weight_block_size=block, **options)
    config.save_pretrained(folder)
    with mock.patch.object(FineGrainedFP8HfQuantizer, "validate_environment"):
        return type(model).from_pretrained(folder, dtype=torch.bfloat16)

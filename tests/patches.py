"""Random pieces, both ends of a sync of deltas, and a slow reader of the format that `deltas.h` states."""

import itertools
import math

import numpy as np
import torch

from tests._native.test_kernels import itemsize, make_copy
from weightsync._native import kernels
from weightsync.deltas import MAX_PATCH_BYTES, Baseline, Patcher
from weightsync.engine import Segments

GUARD = 0xA5
BLOCK_BYTES = 16 << 10
PLAIN = [(name, name) for name in ("float8_e4m3fn", "bfloat16", "float32", "int64", "complex128")]
PAIRS = [*PLAIN, ("float32", "bfloat16"), ("bfloat16", "float32"), ("int64", "int8")]


def random_pieces(rng, count, lengths, pairs=PAIRS):
    """Boxes of every order and alignment, at offsets on both sides. Also the bytes that each side needs."""
    pieces, ends = [], [0, 0]
    for _ in range(count):
        copies = []
        for _ in range(rng.choice([1, 1, 2, 4])):
            dtypes = rng.choice(pairs)
            shape = [rng.choice([1, 2, 3]) for _ in range(rng.choice([0, 0, 1, 2, 7]))]
            shape.append(-(-rng.choice(lengths) // (16 * math.prod(shape))) * 16 - rng.choice([0, 0, 3, 15]))
            starts, strides = [], []
            for side, dtype in enumerate(dtypes):
                style = rng.choice(["dense", "dense", "rows", "shuffled", "odd"])
                size, order = itemsize(dtype), list(reversed(range(len(shape))))
                if style == "shuffled":
                    rng.shuffle(order)
                steps, step = [0] * len(shape), size
                for dim in order:
                    steps[dim] = step
                    step = step * shape[dim] + {"dense": 0, "rows": 16, "shuffled": size, "odd": 1}[style]
                starts.append(-(-ends[side] // 16) * 16 + (rng.randrange(16) if style == "odd" else 0))
                strides.append(steps)
                ends[side] = starts[-1] + step + 1
            copies.append(make_copy(dtypes, shape, *strides, src=starts[0], dst=starts[1]))
        pieces.append(np.concatenate(copies))
    return pieces, *ends


def flat(dtypes, count):
    """One piece of one contiguous copy, and the bytes of each side."""
    sizes = [itemsize(dtype) for dtype in dtypes]
    return [make_copy(dtypes, [count], sizes[:1], sizes[1:])], count * sizes[0], count * sizes[1]


def region(tensor, device=None):
    return Segments(np.array([0]), np.array([tensor.nbytes]), np.array([tensor.data_ptr()]), tensor, device=device)


class Host:
    """The host, as a rig of `tests/gpu/rigs.py`."""

    device = None
    put = get = staticmethod(torch.clone)

    def assign(self, target, source):
        target.copy_(source)

    def finish(self):
        pass


HOST = Host()


class Ends:
    """A sender whose baseline is filled, and a receiver that has the same version. `values` are the source's bytes."""

    def __init__(self, pieces, source_bytes, region_bytes, seed=0, source=HOST, baseline=HOST, receiver=HOST):
        self.rng, self.offsets, self.region_bytes = np.random.default_rng(seed), pieces, region_bytes
        self.source_rig, self.rig = source, receiver
        self.values = self.rng.integers(256, size=source_bytes, dtype=np.uint8)
        self.source = source.put(torch.from_numpy(self.values))
        self.pieces = [piece.copy() for piece in pieces]
        for piece in self.pieces:
            piece["src"] += self.source.data_ptr()
        self.baseline = Baseline(pieces, baseline.device)
        self.scanner = self.baseline.scanner(self.pieces, source.device)
        assert self.scan(compare=False) == [None] * len(pieces)
        self.base = receiver.put(self.expected())

    def expected(self, guard=GUARD, pieces=None):
        result = torch.full((self.region_bytes,), guard, dtype=torch.uint8)
        for piece in self.offsets if pieces is None else pieces:
            kernels.run(piece, self.values.ctypes.data, result.data_ptr())
        return result

    def disturb(self, fraction):
        """Bytes go up or down by one, or take any value. So words change by one, and by anything."""
        at = np.flatnonzero(self.rng.random(len(self.values)) < fraction)
        self.values[at] += self.rng.choice(np.array([1, 255, *self.rng.integers(256, size=2)], np.uint8), len(at))

    def scan(self, compare=True):
        self.source_rig.assign(self.source, self.source_rig.put(torch.from_numpy(self.values)))
        self.source_rig.finish()
        middle = len(self.pieces) // 3
        return self.scanner.run(0, middle, compare) + self.scanner.run(middle, len(self.pieces), compare)

    def apply(self, patches, target=None):
        self.rig.finish()
        target = self.base if target is None else target
        Patcher(region(self.base, self.rig.device), region(target, self.rig.device)).apply(patches)

    def sync(self, in_place):
        """Checks every byte of the target, and gives the patches. The receiver then has the new version."""
        results = self.scan()
        patches = [patch for result in results for patch in result or ()]
        assert all(len(patch) <= MAX_PATCH_BYTES for patch in patches)
        sparse = [piece for piece, result in zip(self.offsets, results, strict=True) if result is not None]
        before = self.rig.get(self.base)
        target = self.base if in_place else self.rig.put(torch.full_like(before, GUARD ^ 0xFF))
        expected = self.rig.get(target)
        for piece in sparse:
            kernels.run(piece, self.values.ctypes.data, expected.data_ptr())
        self.apply(patches, target)
        assert torch.equal(self.rig.get(target), expected)
        assert in_place or torch.equal(self.rig.get(self.base), before)
        self.base = self.rig.put(self.expected())
        return results


def varint(value):
    return bytes([value]) if value < 128 else bytes([value & 127 | 128]) + varint(value >> 7)


def mix(x):
    x = (x + 0x9E3779B97F4A7C15) % 2**64
    x = (x ^ x >> 30) * 0xBF58476D1CE4E5B9 % 2**64
    x = (x ^ x >> 27) * 0x94D049BB133111EB % 2**64
    return x ^ x >> 31


KEYS = np.array([mix(i * 0x9E3779B97F4A7C15) for i in range(BLOCK_BYTES // 8)], np.uint64).view(np.uint32)


class Bits:
    def __init__(self, data):
        self.bits, self.at = "".join(f"{byte:08b}"[::-1] for byte in data), 0

    def take(self, count):
        self.at += count
        return int("0" + self.bits[self.at - count : self.at][::-1], 2)

    def unary(self):
        zeros = self.bits.index("1", self.at) - self.at
        self.at += zeros + 1
        return zeros

    def varint(self):
        byte = self.take(8)
        return byte if byte < 128 else byte - 128 + (self.varint() << 7)

    def changes(self, words):
        count, is_large = divmod(self.varint(), 2)
        k = max((words - count) // max(count, 1), 1).bit_length() - 1
        lows = [(1 - 2 * self.take(1), self.take(k)) for _ in range(count)]
        places = list(itertools.accumulate(low + (self.unary() << k) + 1 for _, low in lows))
        order = self.unary() if is_large else 0
        for place, (sign, _) in zip(places, lows, strict=True):
            length = self.unary() + order if is_large else 0
            yield place - 1, sign * (self.take(length) + 2**length - 2**order + 1)
        assert not self.take(-self.at % 8)


def read(patch, memory, covered):
    """Applies a patch to an array of bytes, checks its digest, and adds one to `covered` at each byte that it has."""
    bits = Bits(patch)
    digest = bits.take(64)
    while bits.at < len(bits.bits):
        size, ndim, offset = 1 << bits.take(3), bits.take(5) + 1, bits.varint()
        salt, addresses, width = mix(mix(size) ^ offset), np.array(offset), min(size, 8)
        for _ in range(ndim):
            extent, stride = bits.varint(), bits.varint()
            salt, addresses = mix(mix(salt ^ extent) ^ stride), np.add.outer(addresses, np.arange(extent) * stride)
        addresses, first = np.add.outer(addresses, np.arange(size)).ravel(), bits.varint()
        for block in range(first, first + bits.take(16)):
            where = addresses[block * BLOCK_BYTES :][:BLOCK_BYTES]
            words = memory[where].view(f"u{width}")
            for place, change in bits.changes(len(words)):
                words[place] = (int(words[place]) + change) % 256**width
            memory[where] = words.view(np.uint8)
            covered[where] += 1
            padded = np.pad(memory[where], (0, -len(where) % 64)).view(np.uint32)
            a, b = (padded + KEYS[: len(padded)]).astype(np.uint64).reshape(-1, 2).T
            digest -= mix(int((a * b + (a << np.uint64(32)) + b).sum()) ^ mix(salt + block))
    assert digest % 2**64 == 0

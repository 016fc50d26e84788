"""What lies behind a `KVCache`: its bytes as the engine sees them, and who uses each page."""

from typing import NamedTuple

import numpy as np
import torch
from pydantic import ValidationError

from weightsync.engine import DeviceMemory, Segments, SharedMemory
from weightsync.rollout.kv.geometry import Geometry, heads_of
from weightsync.rollout.kv.pool import Ints, PagePool

_ALIGNMENT = 256

Layers = tuple[tuple[torch.Tensor, ...], ...]


class PartGroup(NamedTuple):
    """The parts of some layers that lie in one stretch. They leave in one write."""

    stretch: torch.Tensor
    layers: Ints
    parts: Ints
    starts: Ints


class PagedMemory:
    def __init__(self, layers: Layers, heads: int | None, rank: int, tp: int) -> None:
        parts = [part for layer in layers for part in layer]
        first = _check_alike(parts)
        if heads is None and tp != 1:
            raise ValueError(f"with world_size={tp}, `heads` must give the number of KV heads in the whole model")
        heads = first.shape[2] if heads is None else heads
        if first.shape[2] != len(own := heads_of(heads, rank, tp)):
            raise ValueError(f"rank {rank} of {tp} has {len(own)} of {heads} heads, but its cache has {first.shape[2]}")
        self.gpu = _gpu_of(first)
        self.stretches = _stretches(parts)
        """The bytes that hold the cache, by the address of their storage."""
        self._places = [[(_key(part), self._start(part)) for part in layer] for layer in layers]
        self.memory: SharedMemory | DeviceMemory | Segments = self._segments()
        starts = dict(zip(self.stretches, self.memory.offsets.tolist(), strict=True))
        offsets = [[starts[key] + start for key, start in layer] for layer in self._places]
        size = first.element_size()
        shape = {"pages": first.shape[0], "page_tokens": first.shape[1], "row_bytes": first.shape[3] * size}
        where = {"strides": [stride * size for stride in first.stride()[:3]], "offsets": offsets}
        try:
            self.geometry = Geometry.model_validate(
                {"dtype": str(first.dtype), "heads": heads, "rank": rank, "tp": tp, **shape, **where}
            )
        except ValidationError as error:
            raise ValueError(f"these tensors cannot be a cache: {error.errors()[0]['msg']}") from None
        self.pool = PagePool(first.shape[0])

    def groups(self, layers: range) -> list[PartGroup]:
        found: dict[int, list[tuple[int, int, int]]] = {}
        for layer in layers:
            for part, (key, start) in enumerate(self._places[layer]):
                found.setdefault(key, []).append((layer, part, start))
        return [PartGroup(self.stretches[key], *np.array(rows).T) for key, rows in found.items()]

    def _start(self, part: torch.Tensor) -> int:
        """Within its stretch."""
        return part.data_ptr() - self.stretches[_key(part)].data_ptr()

    def _segments(self) -> Segments:
        nbytes = np.array([stretch.nbytes for stretch in self.stretches.values()], np.int64)
        pointers = np.array([stretch.data_ptr() for stretch in self.stretches.values()], np.int64)
        padded = (nbytes // _ALIGNMENT + 1) * _ALIGNMENT  # The gap keeps a write from joining two stretches.
        return Segments(np.cumsum(padded) - padded, nbytes, pointers, self.stretches, device=self.gpu)


def _check_alike(parts: list[torch.Tensor]) -> torch.Tensor:
    kinds = {f"{part.dtype} {list(part.shape)} with strides {part.stride()} on {part.device}" for part in parts}
    if len(kinds) != 1:
        raise ValueError(f"a cache needs layers, all alike, but these are {' and '.join(sorted(kinds)[:2]) or 'none'}")
    first = parts[0]
    if first.ndim != 4:
        raise ValueError(f"a layer's K and V must each be [pages, tokens, heads, dim], not {list(first.shape)}")
    if not first.numel() or (first.shape[3] > 1 and first.stride(3) != 1) or not (first.is_cpu or first.is_cuda):
        raise ValueError(f"a cache must have elements, in contiguous heads, on the CPU or a GPU; not {kinds.pop()}")
    if len({part.data_ptr() for part in parts}) < len(parts):
        raise ValueError("two layers share their memory; list each layer that has a cache of its own once")
    return first


def _gpu_of(part: torch.Tensor) -> torch.device | None:
    return part.device if part.is_cuda else None


def _key(part: torch.Tensor) -> int:
    return part.untyped_storage().data_ptr()


def _stretches(parts: list[torch.Tensor]) -> dict[int, torch.Tensor]:
    """Of each storage, only what lies between the cache's first byte and its last."""
    first, found = parts[0], {}
    reach = 1 + sum((extent - 1) * stride for extent, stride in zip(first.shape, first.stride(), strict=True))
    for key in dict.fromkeys(map(_key, parts)):
        inside = [part for part in parts if _key(part) == key]
        starts = [int(part.storage_offset()) for part in inside]
        span = inside[0].detach().as_strided((max(starts) - min(starts) + reach,), (1,), min(starts))
        found[key] = span.view(torch.uint8)
    return found

"""What the writes carry, where they go, and the proof that they landed."""

import math
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from weightsync.bench.errors import BenchError, require_memory

Pool = NDArray[np.uint8]

# Word `i` of the source is `(i + 1) * _ODD`: no two are equal, none is zero, and checking them takes no copy.
_ODD = np.uint64(0x9E3779B97F4A7C15)
_CHECK_BYTES = 256 << 10  # At a time, so that the temporaries stay in the cache.
_HUGE_PAGE_BYTES = 2 << 20


class Case(NamedTuple):
    """One shape of write. A single write has one page."""

    page_bytes: int
    pages: int = 1

    @property
    def nbytes(self) -> int:
        return self.page_bytes * self.pages

    def __str__(self) -> str:
        size = f"{self.page_bytes >> 10} KiB" if self.page_bytes % (1 << 20) else f"{self.page_bytes >> 20} MiB"
        return size if self.pages == 1 else f"{self.pages} x {size}"


class Route(NamedTuple):
    """Write `i` takes the pages in row `i % len(route.sources)` to their places. No page or place is in it twice."""

    case: Case
    sources: NDArray[np.int32]
    places: NDArray[np.int32]


def draw(case: Case, pool_bytes: int, writes: int, seed: int) -> Route:
    """Scattered on both sides. The rows repeat only once they have covered the pool."""
    rows, random = min(writes, pool_bytes // case.nbytes), np.random.RandomState(seed)  # The same in every numpy.
    sources, places = (
        random.permutation(pool_bytes // case.page_bytes)[: rows * case.pages].astype(np.int32).reshape(rows, -1)
        for _ in range(2)
    )
    return Route(case, sources, places)


def zeros(nbytes: int) -> Pool:
    """Faulted in, and in huge pages where the kernel gives them."""
    require_memory(nbytes, "--pool-mib")
    memory = np.empty(nbytes + _HUGE_PAGE_BYTES, np.uint8)
    pool = memory[-memory.ctypes.data % _HUGE_PAGE_BYTES :][:nbytes]
    pool.fill(0)
    return pool


def source(nbytes: int) -> Pool:
    words = (pool := zeros(nbytes)).view(np.uint64)
    words.fill(_ODD)
    np.cumsum(words, out=words)
    return pool


def check_and_clear(target: Pool, route: Route) -> None:
    """Compares every byte that the route writes. Then they are zero again, so that they cannot pass a later check."""
    unit_bytes = math.gcd(route.case.page_bytes, _CHECK_BYTES)
    per_page, words = route.case.page_bytes // unit_bytes, unit_bytes // 8
    sources, places = (
        (pages.reshape(-1, 1).astype(np.int64) * per_page + np.arange(per_page)).ravel()
        for pages in (route.sources, route.places)
    )
    units = target[: len(target) // unit_bytes * unit_bytes].view(np.uint64).reshape(-1, words)
    firsts, ramp = (sources * words).astype(np.uint64) * _ODD, np.arange(1, words + 1, dtype=np.uint64) * _ODD
    step = _CHECK_BYTES // unit_bytes
    for start in range(0, len(places), step):
        chosen = places[start : start + step]
        wrong = units[chosen] - ramp != firsts[start : start + step, None]
        if wrong.any():
            unit, word = np.argwhere(wrong)[0]
            raise BenchError(f"wrong bytes landed at offset {chosen[unit] * unit_bytes + 8 * word:,}")
        units[chosen] = 0


def check_clear(target: Pool) -> None:
    if target.view(np.uint64).max():
        raise BenchError(f"wrong bytes landed at offset {np.argmax(target != 0):,}, where no write was sent")

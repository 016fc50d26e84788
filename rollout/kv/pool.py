"""The page pool."""

import threading
from typing import TypeAlias

import numpy as np
from numpy.typing import ArrayLike, NDArray

from weightsync.rollout.kv.errors import Busy

Ints: TypeAlias = NDArray[np.int64]


def as_ints(values: ArrayLike, what: str) -> Ints:
    """A copy."""
    given = np.asarray(values)
    if given.ndim != 1 or (given.size and given.dtype.kind not in "iu"):
        raise TypeError(f"{what} must be a list of integers, not {given.dtype} of shape {given.shape}")
    return given.astype(np.int64)


def check_pages(pages: Ints, total: int) -> None:
    ordered = np.sort(pages)
    if len(pages) and not 0 <= ordered[0] <= ordered[-1] < total:
        raise ValueError(f"pages {ordered[0]} to {ordered[-1]} are not all among the cache's {total}")
    if (twice := ordered[1:][ordered[1:] == ordered[:-1]]).size:
        raise ValueError(f"page {twice[0]} is listed twice")


class PagePool:
    """Counts each page's users. A transfer is one, so a page is not handed out while a write may read or change it.

    Any thread may call any method.
    """

    def __init__(self, total: int) -> None:
        self.total = self.available = total
        self._users = np.zeros(total, np.int64)
        self._stack = np.arange(total, dtype=np.int64)[::-1].copy()
        self._lock = threading.Lock()

    def reserve(self, count: int) -> Ints:
        """Pages with one user each: the caller."""
        with self._lock:
            if count > self.available:
                raise Busy(f"{count} pages are needed, and {self.available} of {self.total} are free")
            self.available -= count
            pages = self._stack[self.available : self.available + count][::-1].copy()
            self._users[pages] = 1
        return pages

    def hold(self, pages: ArrayLike) -> None:
        """Adds a user to pages that have one."""
        self._count(pages, 1)

    def free(self, pages: ArrayLike) -> None:
        """Ends one `reserve` or `hold`."""
        self._count(pages, -1)

    def _count(self, given: ArrayLike, change: int) -> None:
        check_pages(pages := as_ints(given, "pages"), self.total)
        with self._lock:
            users = self._users[pages]
            if not users.all():
                raise ValueError(f"page {pages[users == 0][0]} is not reserved; take pages from `KVCache.reserve`")
            self._users[pages] = users = users + change
            unused = pages[users == 0]
            self._stack[self.available : self.available + len(unused)] = unused[::-1]
            self.available += len(unused)

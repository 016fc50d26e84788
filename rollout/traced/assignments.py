"""Which attributes of modules a piece of code assigns, even if it gives them the values that they have."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from torch import nn

_lock = threading.Lock()
_logs: dict[int, set[tuple[int, str]]] = {}
_assign: Any = nn.Module.__setattr__


@contextmanager
def watched() -> Iterator[set[tuple[int, str]]]:
    """Those of all modules in all threads, as the module's id and the name. torch has no hook, so this patches it."""
    global _assign
    log: set[tuple[int, str]] = set()
    with _lock:
        if not _logs:
            _assign, nn.Module.__setattr__ = nn.Module.__setattr__, _note  # type: ignore[method-assign,assignment]
        _logs[id(log)] = log
    try:
        yield log
    finally:
        with _lock:
            del _logs[id(log)]
            if not _logs:
                nn.Module.__setattr__ = _assign  # type: ignore[method-assign]


def _note(module: nn.Module, name: str, value: Any) -> None:
    _assign(module, name, value)
    with _lock:
        for log in _logs.values():
            log.add((id(module), name))

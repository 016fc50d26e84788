"""Checks of the arguments that users pass. One that slipped through would make a message that no peer can read."""

import math
import operator
from collections.abc import Iterable
from numbers import Real
from typing import SupportsIndex

INT64_MAX = (1 << 63) - 1


def integer(name: str, value: SupportsIndex, lowest: int = 0, highest: int = INT64_MAX) -> int:
    try:
        number = operator.index(value)
    except TypeError:
        raise TypeError(f"{name} must be an integer, not {value!r}") from None
    if not lowest <= number <= highest:
        bound = f"at least {lowest}" if number < lowest else f"at most {highest}"
        raise ValueError(f"{name} must be {bound}, not {number}")
    return number


def rank_in_group(rank: int, world_size: int, max_world_size: int) -> tuple[int, int]:
    world_size, rank = integer("world_size", world_size, 1, max_world_size), integer("rank", rank)
    if rank >= world_size:
        raise ValueError(f"rank must be less than world_size={world_size}, not {rank}")
    return rank, world_size


def silence_s(timeout: float) -> float:
    """A constructor's timeout."""
    if not 0 < (seconds := _seconds(timeout)) < math.inf:
        raise ValueError(f"timeout must be a positive and finite number of seconds, not {timeout!r}")
    return seconds


def patience_s(timeout: float | None) -> float | None:
    """One call's timeout. What is left until a deadline may be negative, and then counts as 0."""
    return None if timeout is None else max(_seconds(timeout), 0.0)


def _seconds(timeout: object) -> float:
    if not isinstance(timeout, Real):
        raise TypeError(f"timeout must be a number of seconds, not {timeout!r}")
    if math.isnan(timeout):
        raise ValueError("timeout must be a number of seconds, not nan")
    return float(timeout)


def boolean(name: str, value: bool) -> bool:
    if not isinstance(value, bool):
        raise TypeError(f"{name} must be True or False, not {value!r}")
    return value


def globs(patterns: str | Iterable[str], name: str = "frozen") -> tuple[str, ...]:
    found = tuple(patterns) if isinstance(patterns, Iterable) and not isinstance(patterns, str) else (patterns,)
    if not all(isinstance(glob, str) for glob in found):
        raise TypeError(f'{name} must be glob patterns of names, such as ["visual.*"], not {patterns!r}')
    return found


def exact_version(version: int, min_version: int | None, follow: bool) -> int:
    """The `version` of a `swap`."""
    if min_version is not None:
        raise ValueError("swap takes min_version or version, not both")
    if follow:
        raise ValueError(
            f"swap(version={version}) would be undone by the next sync; "
            "give the constructor follow=False, or use min_version="
        )
    return integer("version", version, 1)

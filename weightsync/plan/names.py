"""Explaining names that no trainer has."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from weightsync.fp8 import SCALE_SUFFIX
from weightsync.manifest import Ints

# A few missing names are each compared with many candidates, and many with a few, so that the cost is bounded.
_COMPARISONS = 100_000
_END_BYTES = 128  # How much of each end of a name is compared.
_NEAR = 0.6  # The least fraction of their characters that near misses have in common.

_REMEDY = "give the Sender a `rename=`, or, if it is never trained, list it in the Receiver's `frozen=`"
_SCALE_REMEDY = "the trainers make scales only for a Shard with `quant=BlockFP8(...)`, from weights in 16 or 32 bits"


def explain_missing(missing: Sequence[str], offered: Sequence[str]) -> list[str]:
    """A fault for each missing name, which points to the nearest of those offered."""
    nearest = _nearest(missing, offered) if missing and offered else [None] * len(missing)
    return [
        f"{name}: no trainer has this name{_hint(name, near)}; "
        + (_SCALE_REMEDY if name.endswith((SCALE_SUFFIX, "weight_scale")) else _REMEDY)
        for name, near in zip(missing, nearest, strict=True)
    ]


def _hint(name: str, near: str | None) -> str:
    if near is None:
        return ""
    if name.endswith(f".{near}"):
        return f", but they have {near}, without the prefix {name.removesuffix(near)!r}"
    if near.endswith(f".{name}"):
        return f", but they have {near}, with the prefix {near.removesuffix(name)!r}"
    return f" (the nearest is {near})"


def _nearest(missing: Sequence[str], offered: Sequence[str]) -> list[str | None]:
    """Names are near if they start or end alike, so the candidates are neighbours in the order from either end."""
    names = [name.encode() for name in (*missing, *offered)]
    lengths = np.array([len(name) for name in names])
    dtype = f"S{min(lengths.max() + 1, _END_BYTES)}"
    heads, tails = np.array(names, dtype), np.array([name[::-1] for name in names], dtype)

    count = len(missing)
    reach = min(max(_COMPARISONS // (4 * count), 1), len(offered))
    neighbours = []
    for ends in (heads, tails):
        order = count + np.argsort(ends[count:])
        places = ends[order].searchsorted(ends[:count])[:, None] + np.arange(-reach, reach)
        neighbours.append(order[places.clip(0, len(offered) - 1)])
    candidates = np.concatenate(neighbours, axis=1)

    ours, theirs = lengths[:count, None], lengths[candidates]
    shorter, suffix = np.minimum(ours, theirs), _common(tails, candidates)
    scores = 2 * np.minimum(_common(heads, candidates) + suffix, shorter) / (ours + theirs)
    scores += _NEAR * (suffix >= shorter)  # One name ends in the other: near, however long the prefix.
    best = np.take_along_axis(candidates, scores.argmax(axis=1)[:, None], axis=1).ravel() - count
    return [offered[index] if score >= _NEAR else None for index, score in zip(best, scores.max(axis=1), strict=True)]


def _common(ends: NDArray[np.bytes_], candidates: Ints) -> Ints:
    """How many leading bytes each of the first names shares with each of its candidates."""
    characters = ends.view(np.uint8).reshape(len(ends), -1)
    differs = characters[: len(candidates), None] != characters[candidates]
    differs[:, :, -1] = True
    return np.asarray(differs.argmax(axis=2))

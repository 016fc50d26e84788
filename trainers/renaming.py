"""`Sender(rename=...)`: from a trainer's names to the rollouts'."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import TypeAlias

from weightsync.errors import PlanError
from weightsync.fp8 import SCALE_SUFFIX
from weightsync.shard import Shard

Rename: TypeAlias = Mapping[str, str | None] | Callable[[str], str | None]


def renamer(rename: Rename | None) -> Callable[[list[Shard]], list[Shard]]:
    if rename is None:
        return list
    if isinstance(rename, Mapping) and all(
        isinstance(old, str) and isinstance(new, str | None) for old, new in rename.items()
    ):
        rename = partial(
            _look_up, {old.removesuffix("."): new and new.removesuffix(".") for old, new in rename.items()}
        )
    if not callable(rename):
        raise TypeError(
            f'rename must be a function of a name, or a mapping such as {{"model": "language_model"}}, not {rename!r}'
        )
    return partial(_renamed, rename)


def _look_up(table: Mapping[str, str | None], name: str) -> str | None:
    """The longest dotted prefix decides. The empty one starts every name."""
    parts = name.split(".")
    for length in reversed(range(len(parts) + 1)):
        if (new := table.get(".".join(parts[:length]), ...)) is not ...:
            return new if new is None else ".".join([new] * bool(new) + parts[length:])
    return name


def _new_names(rename: Callable[[str], str | None], shards: list[Shard]) -> dict[str, str | None]:
    """FP8 scales that are listed by themselves go with their weight, as a `quant` does: apart, neither is right."""
    owners = {shard.name + SCALE_SUFFIX: shard.name for shard in shards if shard.tensor.itemsize == 1}
    names = {old: rename(old) for old in dict.fromkeys(shard.name for shard in shards) if old not in owners}
    for scales, owner in owners.items():
        name = names.get(owner)
        names[scales] = name + SCALE_SUFFIX if name and isinstance(name, str) else None
    return names


def _renamed(rename: Callable[[str], str | None], shards: list[Shard]) -> list[Shard]:
    names = _new_names(rename, shards)
    renamed, faults = [], []
    firsts: dict[tuple[str, tuple[int, ...]], Shard] = {}
    for shard in shards:
        if (name := names[shard.name]) is None:
            continue
        if not isinstance(name, str) or not name:
            faults.append(f"{shard.name}: rename gives {name!r} for it; give a name, or None to leave it out")
            continue
        first = firsts.setdefault((name, shard.offset), shard)
        if first.name != shard.name and not first.tensor.is_set_to(shard.tensor):
            faults.append(f"{name}: rename gives this name to both {first.name} and {shard.name}; give one None")
        renamed.append(Shard(name, shard.tensor, shard.shape, shard.offset, quant=shard.quant))
    if faults:
        raise PlanError(list(dict.fromkeys(faults)))
    return renamed

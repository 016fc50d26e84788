"""A group of ranks along its parallel axes, and which of those a model allows."""

from collections.abc import Callable, Iterator
from dataclasses import asdict, astuple, dataclass
from itertools import product
from math import prod
from typing import NamedTuple

from weightsync.dryrun.skeleton import Skeleton


class Place(NamedTuple):
    """A rank's position along the axes that decide what it holds."""

    pp: int
    fsdp: int
    ep: int
    tp: int


@dataclass(frozen=True)
class Mesh:
    """The number of ranks along each axis. Ranks are numbered in this order, with `tp` changing fastest."""

    pp: int = 1
    dp: int = 1
    fsdp: int = 1
    ep: int = 1
    tp: int = 1

    @property
    def ranks(self) -> int:
        return prod(astuple(self))

    def __str__(self) -> str:
        return ",".join(f"{axis}={size}" for axis, size in asdict(self).items() if size > 1) or "whole"

    def places(self) -> list[Place]:
        """By rank."""
        return [Place(pp, fsdp, ep, tp) for pp, _, fsdp, ep, tp in product(*map(range, astuple(self)))]

    def faults(self, model: Skeleton) -> Iterator[str]:
        """Why the model cannot be laid out so, each with the sizes that would work."""
        if self.pp > model.layers:
            yield f"pp={self.pp} leaves a stage without a layer; use a pp of at most {model.layers}"
        yield from self._expert_faults(model)
        yield from self._head_faults(model)

    def _expert_faults(self, model: Skeleton) -> Iterator[str]:
        counts = {cuts.tensor.size(0) for cuts in model.tensors if cuts.is_experts}
        if self.ep > 1 and not counts:
            yield f"ep={self.ep} needs experts, and transformers lists none for this model; use ep=1"
        elif uneven := [count for count in counts if count % self.ep]:
            valid = working_sizes(max(counts), lambda ep: not any(count % ep for count in counts))
            yield f"ep={self.ep} does not divide the {uneven[0]} experts; use an ep of {valid}"

    def _head_faults(self, model: Skeleton) -> Iterator[str]:
        groups = sorted({(cuts.is_kv, cuts.heads) for cuts in model.tensors if cuts.heads})

        def misfits(tp: int) -> list[tuple[bool, int]]:
            return [(is_kv, heads) for is_kv, heads in groups if heads % tp and not (is_kv and tp % heads == 0)]

        if self.tp > 1 and all(cuts.tp_dim is None for cuts in model.tensors):
            yield f"tp={self.tp} finds nothing to cut in this model; use tp=1"
        elif broken := misfits(self.tp):
            is_kv, heads = broken[0]
            problem = (
                f"neither divides nor is a multiple of the {heads} KV" if is_kv else f"does not divide the {heads}"
            )
            valid = working_sizes(max(heads for _, heads in groups), lambda tp: not misfits(tp))
            yield f"tp={self.tp} {problem} attention heads; use a tp of {valid}"


def working_sizes(limit: int, works: Callable[[int], bool]) -> str:
    *most, last = (str(size) for size in range(1, limit + 1) if works(size))
    return f"{', '.join(most)} or {last}" if most else last

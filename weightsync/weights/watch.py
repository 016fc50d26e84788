"""Notice when weights have moved, cheaply enough to ask at every sync and swap.

Whatever runs per tensor in `Watch.changed` is `map` over a C function: a Python loop costs several times as much.
"""

import weakref
from collections.abc import Iterator, Mapping
from itertools import filterfalse, repeat
from operator import attrgetter, eq, getitem
from typing import Any

from torch import Tensor, nn

from weightsync.shard import Shard, with_scales
from weightsync.weights import megatron, modules
from weightsync.weights.peft import wrappers
from weightsync.weights.peft.frozen import Frozen
from weightsync.weights.peft.merging import Merger
from weightsync.weights.sources import Weights, read_iterable, shards

_LAYOUT = (Tensor.data_ptr, attrgetter("shape"), Tensor.stride, attrgetter("dtype"))


class Watch:
    """Follows weights whose tensors may be reallocated, offloaded or replaced.

    It keeps no tensor of a module or mapping alive. Shards are views, so they follow their storage when it is resized,
    but not the parameter that they came from when it gets another.

    `merging` is for a sender. A weight with an unmerged LoRA adapter is then listed as a scratch copy, which holds
    values only after `refresh`.
    """

    def __init__(self, weights: Weights, *, merging: bool = False) -> None:
        self._merger = Merger(weights) if merging and isinstance(weights, nn.Module) else None
        self._frozen = Frozen()
        self._weights = weights if isinstance(weights, nn.Module | Mapping) else read_iterable(weights)
        given = with_scales(self._weights) if isinstance(self._weights, list) else []
        self._given = [shard.tensor for shard in given]
        self._index: _ModuleIndex | None = None
        self._structure: list[object] | None = None
        self._layouts: list[object] = []

    def shards(self) -> list[Shard]:
        """The current shards. From now on, `changed` compares with these."""
        current = self._merger.shards() if self._merger else shards(self._weights)
        if isinstance(self._weights, nn.Module):
            self._index = _ModuleIndex(self._weights)
            if self._merger:
                self._frozen = Frozen.of(self._weights, self._index.tensors(), current)
        self._structure, tensors = self._look()
        self._layouts = list(self._read(tensors))
        return current

    def changed(self) -> bool:
        """Whether the last `shards()` no longer describes the weights, or there has been none. Values do not count."""
        if self._structure is None:
            return True
        try:
            structure, tensors = self._look()
            if self._index and self._frozen.names and self._frozen.is_trained(self._index.tensors()):
                return True
            # Each layout is compared and dropped. A list of them would set off the garbage collector.
            return structure != self._structure or not all(map(eq, self._read(tensors), self._layouts))
        except (KeyError, TypeError, AttributeError, RuntimeError):
            return True  # Something is missing, or no plain tensor. `shards()` will say what.

    def peek(self) -> list[Shard]:
        """The current shards, for any thread: `changed` goes on comparing with the last `shards()`."""
        return shards(self._weights)

    def edits(self) -> int | None:
        """Grows with each operation in place that torch counts: not through `.data`, nor on inference tensors."""
        try:
            return sum(map(attrgetter("_version"), filterfalse(Tensor.is_inference, self._look()[1])))
        except (KeyError, TypeError, AttributeError, RuntimeError):
            return None

    def refresh(self) -> None:
        """Computes the merged weights into the last `shards()`, on the current stream. Every rank must call it."""
        if isinstance(self._weights, nn.Module):
            megatron.check_gathered(self._weights)
        if self._merger:
            self._merger.refresh()

    def release(self) -> None:
        """Lets go of the scratch copy, until the next `shards()`."""
        self._structure = None
        if self._merger:
            self._merger.release()

    @property
    def frozen(self) -> frozenset[str]:
        """The names in the last `shards()` that are expected not to change. Only a PEFT model has any."""
        return self._frozen.names

    def tensors(self) -> list[Tensor]:
        """The current local tensors: the very objects that the weights hold, a tied one once for each name."""
        if isinstance(self._weights, nn.Module):
            return _local(_ModuleIndex(self._weights).tensors())
        if isinstance(self._weights, Mapping):
            return _local(list(self._weights.values()))
        return list(self._given)

    def _read(self, tensors: list[Tensor]) -> Iterator[object]:
        if isinstance(self._weights, nn.Module | Mapping):
            return zip(*(map(read, tensors) for read in _LAYOUT), strict=False)
        return map(Tensor.data_ptr, tensors)  # A shard's view is its own, so only the storage under it can change.

    def _look(self) -> tuple[list[object], list[Tensor]]:
        """What decides the names and the number of tensors, and the local tensors."""
        if self._index is not None:
            return self._index.structure(), _local(self._index.tensors())
        return list(self._weights) if isinstance(self._weights, Mapping) else [], self.tensors()


class _ModuleIndex:
    """A module tree as flat lists of the dicts in which it keeps its tensors and children."""

    def __init__(self, root: nn.Module) -> None:
        slots = modules.slots(list(modules.walk(root, tuners=[]))).values()
        self._tables = [slot.table for slot in slots]
        self._keys = [slot.key for slot in slots]
        self._fsdp_positions = [position for position, slot in enumerate(slots) if slot.fsdp is not None]
        self._fsdp_params = [slot.fsdp for slot in slots if slot.fsdp is not None]

        tree = list(root.modules())
        self._all_tables: list[Any] = [table for m in tree for table in (m._parameters, m._buffers, m._modules)]
        # Children, and the places of tensors that are None now.
        others = [
            (table, key) for table in self._all_tables for key, value in table.items() if not isinstance(value, Tensor)
        ]
        self._other_tables = [table for table, _ in others]
        self._other_keys = [key for _, key in others]
        self._adapted = [weakref.ref(module) for module in tree if wrappers.is_adapted(module)]

        # A module that has been replaced must take its tensors with it. Emptied, the lists also read as a change.
        holders: list[list[Any]] = [self._tables, self._all_tables, self._other_tables, self._fsdp_params]

        def let_go(_: object) -> None:
            for holder in holders:
                holder.clear()

        self._alarms = [weakref.ref(module, let_go) for module in tree]

    def tensors(self) -> list[Tensor]:
        tensors = list(map(getitem, self._tables, self._keys))
        for position, param in zip(self._fsdp_positions, self._fsdp_params, strict=False):
            if modules.is_gathered(param):
                tensors[position] = param.sharded_param
        return tensors

    def structure(self) -> list[object]:
        return [
            sum(map(len, self._all_tables)),
            list(map(id, map(getitem, self._other_tables, self._other_keys))),
            [wrappers.state(layer()) for layer in self._adapted],
        ]


def _local(tensors: list[Tensor]) -> list[Tensor]:
    """`dtensor.local_tensor` of each."""
    return list(map(getattr, tensors, repeat("_local_tensor"), tensors))

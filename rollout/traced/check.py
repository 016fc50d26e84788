"""Find a way to update a model that leaves every byte of it as its own `load_weights` would."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from typing import Any

import torch
from torch import Tensor, nn

from weightsync.errors import PlanError
from weightsync.fp8 import SCALE_SUFFIX
from weightsync.layout import check_writable
from weightsync.rollout.traced import assignments, state
from weightsync.rollout.traced.catalog import Catalog
from weightsync.rollout.traced.probes import UNWRITTEN, probe
from weightsync.rollout.traced.recording import Recording
from weightsync.shard import Shard


@dataclass(frozen=True)
class Recipe:
    """An update is: write `direct`, then `finish`."""

    direct: list[Shard]
    fills: list[tuple[Tensor, Any]]
    whole: dict[str, str]  # In the checkpoint's order, each with the reason.
    resets: Sequence[tuple[nn.Module, str, bool | None]] = ()  # Such as a cache that the next forward pass rebuilds.

    def finish(self, model: Any, value: Callable[[str], Tensor]) -> None:
        for view, constant in self.fills:
            view.fill_(constant)
        if self.whole:
            with state.addresses_kept(model):
                model.load_weights((name, value(name)) for name in self.whole)
        for module, attribute, constant in self.resets:
            setattr(module, attribute, constant)


class Check:
    """It overwrites the model's tensors, so use it inside `state.preserved`."""

    def __init__(self, model: nn.Module, catalog: Catalog, frozen: Sequence[str], padded: Sequence[str]) -> None:
        self._model, self._catalog, self._slots = model, catalog, state.slots(model)
        self.device = next(slot.memory.device for slot in self._slots if slot.is_parameter)
        self._frozen = {name for name in catalog if _matches(_weight(name), frozen)}
        self._live = [name for name in catalog if name not in self._frozen]
        exempt = {slot.memory.data_ptr() for slot in self._slots if _matches(slot.path, frozen)}
        self._wanted = [slot for slot in self._slots if slot.is_parameter and slot.memory.data_ptr() not in exempt]

        with state.attributes_restored(model):
            self._recording = Recording(model, catalog)
        self._erase()
        self._load(0)
        self._check_written(padded)
        self._expected = state.digests(model)
        self._skipped: set[tuple[int, str]] = set()  # What a full load assigns, and an update does not.
        self.written: set[str] = set()
        """After `recipe`: the paths of the tensors whose values depend on what the trainers send."""

    def recipe(self) -> Recipe:
        """Starts from the recording, and hands the loader more and more names until the outcome is the real one."""
        self._find_overlaps()
        while True:
            recipe = self._propose()
            wrong, error = self._try(recipe)
            if not wrong:
                return replace(recipe, resets=self._resets())
            suspects = {name: path for path in wrong for name in self._suspects(path, recipe)}
            if not suspects:
                raise PlanError([_unrepeatable(path, error) for path in wrong]) from error
            for name, path in suspects.items():
                self._recording.need_whole(
                    [name], f"copying it does not leave {path or 'the model'} as the loader does"
                )

    def partly_frozen(self) -> list[str]:
        """The tensors that are frozen, in whole or part, although their module has one that is written."""
        modules = {slot.module for slot in self._slots if slot.path in self.written}
        return [slot.path for slot in self._slots if slot.module in modules and self._writers(slot) & self._frozen]

    def _propose(self) -> Recipe:
        recording = self._recording
        for name, reason in list(recording.whole.items()):  # Values and scales are quantised together.
            pair = (_weight(name), _weight(name) + SCALE_SUFFIX)
            recording.need_whole([each for each in pair if each in self._catalog], reason)
        whole = {name: recording.whole[name] for name in self._live if name in recording.whole}
        direct = [shard for name in self._live if name not in whole for shard in recording.copies.get(name, ())]
        storages = {state.storage_key(shard.tensor) for shard in direct}
        return Recipe(direct, [fill for fill in recording.fills if state.storage_key(fill[0]) in storages], whole)

    def _try(self, recipe: Recipe) -> tuple[list[str], Exception | None]:
        """The tensors that come out wrong, from erased parameters or from another version."""
        self._erase()
        if error := self._follow(recipe, 1):
            return [""], error
        first = state.digests(self._model)
        with assignments.watched() as by_load:
            self._load(1)
        other = state.digests(self._model)
        self.written = set(_differences(other, self._expected))
        # Erasing took the frozen tensors too, so only what owes them nothing can be right yet.
        owing = {slot.path for slot in self._wanted if self._writers(slot) and not self._writers(slot) & self._frozen}
        if wrong := [path for path in _differences(first, other) if path in owing]:
            return wrong, None
        with assignments.watched() as by_update:
            if error := self._follow(recipe, 0):
                return [""], error
        self._skipped = by_load - by_update
        return _differences(state.digests(self._model), self._expected), None

    def _resets(self) -> list[tuple[nn.Module, str, bool | None]]:
        """The attributes that a load sets to None or a bool, except in modules that are wholly frozen."""
        frozen = state.with_ancestors(
            self._model, {slot.module for slot in self._slots if self._writers(slot) & self._frozen}
        )
        live = state.with_ancestors(self._model, {slot.module for slot in self._slots if slot.path in self.written})
        modules = {id(module): module for module in self._model.modules() if module in live or module not in frozen}
        found = [(modules[key], name) for key, name in self._skipped if key in modules]
        values = [(module, name, getattr(module, name, ...)) for module, name in found]
        return [(module, name, value) for module, name, value in values if value is None or isinstance(value, bool)]

    def _follow(self, recipe: Recipe, side: int) -> Exception | None:
        name, value = "", torch.empty(0)
        for shard in recipe.direct:
            if shard.name != name:
                name, value = shard.name, self._probe(shard.name, side)
            box = zip(shard.offset, shard.tensor.shape, strict=True)
            shard.tensor.copy_(value[tuple(slice(start, start + size) for start, size in box)])
        try:
            recipe.finish(self._model, lambda name: self._probe(name, side))
        except Exception as error:  # It may insist on a whole checkpoint.
            return error
        return None

    def _load(self, side: int) -> None:
        given: list[str] = []

        def feed() -> Iterator[tuple[str, Tensor]]:
            for name in self._catalog:
                given.append(name)
                yield name, self._probe(name, side)

        model: Any = self._model
        with state.addresses_kept(model):
            try:
                model.load_weights(feed())
            except Exception as error:
                raise PlanError(
                    f"{type(model).__name__}.load_weights raised {error!r} on random values, having taken "
                    f"{given[-1] if given else 'nothing'}; give the checkpoint that the engine was built for, and a "
                    "model that can be loaded a second time"
                ) from error

    def _probe(self, name: str, side: int) -> Tensor:
        return probe(name, self._catalog[name], 0 if name in self._frozen else side, self.device)

    def _erase(self) -> None:
        with state.writing(self._slots):
            for slot in self._wanted:
                _integers(slot.memory).fill_(_unwritten(slot.memory))

    def _check_written(self, padded: Sequence[str]) -> None:
        faults = []
        for slot in self._wanted:
            memory, writers = slot.memory, self._writers(slot)
            missed = int(torch.count_nonzero(_integers(memory) == _unwritten(memory)))
            # Integers that the loader computes may have any bits.
            is_telling = memory.is_floating_point() or writers.isdisjoint(self._recording.whole)
            if missed and missed == memory.numel():
                faults.append(
                    f"{slot.path}: load_weights writes nothing to it from this checkpoint; give the checkpoint that "
                    "the engine was built for, or, if it is never trained, list it in `frozen=`"
                )
            elif missed and is_telling and not _matches(slot.path, padded):
                faults.append(
                    f"{slot.path}: load_weights leaves {missed} of its {memory.numel()} elements unwritten; give a "
                    "checkpoint that has all its parts, or, if those are padding, list it in `padded=`"
                )
        if faults:
            raise PlanError(faults)

    def _find_overlaps(self) -> None:
        """Where the loader overwrites its own work, the order matters, and only it knows the order."""
        by_storage = defaultdict(list)
        for shard in self._propose().direct:
            by_storage[state.storage_key(shard.tensor)].append(shard)
        for shards in by_storage.values():
            try:
                check_writable(shards if len(shards) > 1 else ())
            except PlanError:
                self._recording.need_whole([shard.name for shard in shards], "the loader's copies overlap")

    def _suspects(self, path: str, recipe: Recipe) -> Iterable[str]:
        """The names that are not yet whole and go to that tensor, or else to the nearest module around it, or any."""
        while path:
            near = (slot for slot in self._slots if f"{slot.path}.".startswith(f"{path}."))
            if names := {name for slot in near for name in self._writers(slot)} - self._frozen - recipe.whole.keys():
                return names
            path = path.rpartition(".")[0]
        rest = [name for name in self._live if name not in recipe.whole]
        # A name that went nowhere may be one that the recording lost, or one for another rank.
        return [name for name in rest if name in self._recording.copies] or rest

    def _writers(self, slot: state.Slot) -> set[str]:
        return self._recording.writers[state.storage_key(slot.memory)]


def _unrepeatable(path: str, error: Exception | None) -> str:
    return (
        f"{path or 'the model'}: given all the tensors that are not frozen, load_weights does not leave it as a full "
        f"load does{f' ({error!r})' if error else ''}; freeze all or none of the tensors that it is made from, and "
        "move any step that must not be repeated to after_load"
    )


def _weight(name: str) -> str:
    return name.removesuffix(SCALE_SUFFIX)


def _matches(name: str, globs: Sequence[str]) -> bool:
    return any(fnmatchcase(name, glob) for glob in globs)


def _differences(left: dict[str, int], right: dict[str, int]) -> list[str]:
    return [path for path in left | right if left.get(path) != right.get(path)]


def _integers(tensor: Tensor) -> Tensor:
    return tensor.view({1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}[tensor.element_size()])


def _unwritten(tensor: Tensor) -> int:
    return UNWRITTEN if tensor.element_size() == 1 else -1

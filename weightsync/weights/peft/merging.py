"""List a model with unmerged LoRA adapters as if they were merged, and compute those weights into a scratch copy."""

from collections import defaultdict
from collections.abc import Hashable
from typing import NamedTuple

import torch
from torch import Tensor, nn

from weightsync.errors import PlanError
from weightsync.shard import Shard
from weightsync.weights import boxes, dtensor, modules, sources
from weightsync.weights.hf import conversion
from weightsync.weights.peft import lora

Names = tuple[str, ...]


class _Sum(NamedTuple):
    weight: Tensor
    terms: list[lora.Term]


class Merger:
    """Owns the scratch copy, and keeps none of the model's own tensors."""

    def __init__(self, root: nn.Module) -> None:
        self._root = root
        self._scratch: dict[Names, Tensor] = {}

    def shards(self) -> list[Shard]:
        """The model's shards, with those of adapted weights in the scratch copy, which `refresh` fills."""
        tree, sums = _read(self._root)
        _check_memory({names[0]: each.weight for names, each in sums.items()})
        # What no longer fits goes first, so that there are never two copies.
        self._scratch = {
            names: scratch
            for names, scratch in self._scratch.items()
            if names in sums and _form(scratch) == _form(sums[names].weight)
        }
        if not sums:
            return sources.shards(self._root)
        with torch.inference_mode(False), torch.no_grad():
            for names, each in sums.items():
                if names not in self._scratch:
                    self._scratch[names] = torch.empty_like(each.weight)
        merged = {name: scratch for names, scratch in self._scratch.items() for name in names}
        own = {name: slot.tensor() for name, slot in modules.slots(tree).items()}
        _refuse_absent_ties(tree, own, merged)
        return sources.shards(modules.plain_copy(tree, own | merged))

    def refresh(self) -> None:
        """Gathers each adapter's factors in turn, if they are sharded, and computes this rank's boxes."""
        if not self._scratch:
            return
        _, sums = _read(self._root)
        if differing := sums.keys() ^ self._scratch.keys():
            raise PlanError(f"{min(differing)[0]}: its adapters have been tied or untied; make a new Sender")
        for names, (_, terms) in sums.items():
            factors = (factor for term in terms for factor in (term.b, term.a) if factor is not None)
            _check_memory({f"{names[0]}'s LoRA factor {number}": factor for number, factor in enumerate(factors)})
        for names, each in sums.items():
            _compute(names[0], each, self._scratch[names])

    def release(self) -> None:
        self._scratch = {}


def _read(root: nn.Module) -> tuple[list[tuple[str, nn.Module]], dict[Names, _Sum]]:
    """`walk`'s modules and the adapted weights. Names stay tied only if their adapters are tied too."""
    tuners: modules.Tuners = []
    tree = list(modules.walk(root, tuners=tuners))
    if not tuners:
        return tree, {}
    bases, managed = dict(tree), modules.fsdp_params()
    terms = defaultdict(list)
    for prefix, layer in tuners:
        for name, term in lora.terms(prefix, layer, bases[prefix], managed):
            terms[name].append(term)
    slots, tied = modules.slots(tree), defaultdict(list)
    for name, added in terms.items():
        tied[_view(slots[name].tensor()), *map(_identity, added)].append(name)
    return tree, {tuple(names): _Sum(slots[names[0]].tensor(), terms[names[0]]) for names in tied.values()}


def _compute(name: str, total: _Sum, scratch: Tensor) -> None:
    local = dtensor.local_tensor(scratch)
    held = dtensor.place(name, scratch, local) if dtensor.is_dtensor(scratch) else boxes.whole(local)
    with torch.no_grad(), torch.autocast(local.device.type, enabled=False):
        local.copy_(dtensor.local_tensor(total.weight))
        for term in total.terms:
            whole = lora.gathered(term, local.device)
            for view, offset in held.boxes:
                if view.numel():
                    lora.add(whole, view, offset)


def _identity(term: lora.Term) -> Hashable:
    """The same for an embedding's adapter and the head's, where PEFT has tied them as each other's transposes."""
    if term.a is None:
        return _view(term.b), term.scale
    factors = (_view(term.a, -1), _view(term.b, -1)) if term.transposed else (_view(term.b), _view(term.a))
    return factors, term.scale


def _view(tensor: Tensor, order: int = 1) -> Hashable:
    local = dtensor.local_tensor(tensor)
    return local.untyped_storage()._cdata, local.storage_offset(), local.shape[::order], local.stride()[::order]


def _form(tensor: Tensor) -> Hashable:
    local = dtensor.local_tensor(tensor)
    cut = (tensor.device_mesh, tensor.placements) if dtensor.is_dtensor(tensor) else None
    return tensor.shape, cut, local.shape, local.dtype, local.device


def _check_memory(tensors: dict[str, Tensor]) -> None:
    """What is read here and never listed must pass the same checks: not quantised, not freed."""
    sources.shards(tensors)


def _refuse_absent_ties(tree: list[tuple[str, nn.Module]], own: dict[str, Tensor], merged: dict[str, Tensor]) -> None:
    """A pipeline stage lists a tied weight under the other stage's name too, where the adapter may not apply."""
    for prefix, model in conversion.outermost_models(tree).items():
        names = {name.removeprefix(prefix) for name in own if name.startswith(prefix)}
        for absent, present in conversion.absent_ties(model, names):
            if prefix + present in merged:
                raise PlanError(
                    f"{prefix}{present}: it has an adapter, but the config ties it to {prefix}{absent}, which this "
                    "rank lacks; adapt neither, or set tie_word_embeddings=False on both sides"
                )

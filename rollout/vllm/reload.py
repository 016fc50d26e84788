"""vLLM's reload of one worker's model, from shards that a Receiver fills."""

from collections.abc import Iterator
from typing import Any, NoReturn

import torch
from torch import Tensor

from weightsync.errors import WeightSyncError
from weightsync.rollout.vllm import internals
from weightsync.rollout.vllm.plan import Part, Plan
from weightsync.shard import Shard
from weightsync.weights import scales


class Reload:
    """The shards are views of the model's own memory, and mean something only between `begin` and `finish`."""

    def __init__(self, model: Any, plan: Plan, model_config: Any, device: torch.device) -> None:
        self._model, self._plan, self._model_config, self._device = model, plan, model_config, device
        self._targets = {part.target for part in plan.parts if part.target}
        # A box that vLLM scatters, or a tensor that its loader computes with, needs memory of its own.
        self._detours = {
            index: torch.empty(part.size, dtype=part.view.dtype, device=device)
            for index, part in enumerate(plan.parts)
            if not part.target or part.view.shape != part.size
        }
        self._offsets = plan.offsets
        self._bind()

    @property
    def has_moved(self) -> bool:
        return self._pointers != self._look(dict(internals.loadable_tensors(self._model)))

    def begin(self) -> None:
        """May be called again. `shards` is a new list if the weights have moved."""
        model = self._model
        mark_torn(model)
        if not internals.direct_reload_active(model):  # Starting again would zero what has landed since.
            self._start()
        tensors = dict(internals.loadable_tensors(model))
        offsets = {name: tensors[name].storage_offset() * tensors[name].element_size() for name in self._targets}
        if self._pointers != self._look(tensors) or any(offsets[name] != self._offsets[name] for name in offsets):
            self._offsets = offsets
            self._bind()

    def finish(self) -> None:
        model, parts = self._model, self._plan.parts
        with torch.no_grad():
            for index, tensor in self._detours.items():
                if parts[index].target:
                    self._view(parts[index]).copy_(tensor.view(parts[index].view.shape))
            if wholes := [(parts[i].name, tensor) for i, tensor in self._detours.items() if not parts[i].target]:
                model.load_weights(wholes)
        for name in self._targets | self._plan.frozen:
            internals.mark_loaded(model, name)
        everything, frozen = model._ckpt_modules, self._plan.frozen_layers
        model._ckpt_modules = [(name, module) for name, module in everything if name not in frozen]
        try:
            internals.finish_reload(model, self._model_config, self._device)
            if self._device.type == "cpu":
                _repack_experts([module for _, module in model._ckpt_modules])
            else:
                torch.accelerator.synchronize()
        finally:
            model._ckpt_modules = everything
        for owner, method in _exits(model):
            vars(owner).pop(method, None)

    def _start(self) -> None:
        tensors = internals.loadable_tensors(self._model) if self._plan.frozen else ()  # A walk lengthens the pause.
        frozen = [tensor for name, tensor in tensors if name in self._plan.frozen]
        kept = [(tensor, tensor.data, dict(vars(tensor))) for tensor in frozen]
        try:
            for tensor in frozen:
                tensor.fill_on_reload = False
            internals.start_reload(self._model)
        finally:
            for tensor, data, attributes in kept:
                tensor.data, tensor.__dict__ = data, attributes

    def _look(self, tensors: dict[str, Tensor]) -> list[int]:
        return [tensor.untyped_storage().data_ptr() for name, tensor in tensors.items() if name in self._targets]

    def _bind(self) -> None:
        self._tensors = dict(internals.loadable_tensors(self._model))
        self._pointers = self._look(self._tensors)
        plain = [
            Shard(part.name, self._detours[i] if i in self._detours else self._view(part), part.shape, part.offset)
            for i, part in enumerate(self._plan.parts)
        ]
        self.shards = scales.attach(plain, self._model)
        scales.check_cuts(self.shards, self._model)

    def _view(self, part: Part) -> Tensor:
        assert part.target
        view, shift = part.view, self._offsets[part.target] - self._plan.offsets[part.target]
        storage, offset = self._tensors[part.target].untyped_storage(), view.storage_offset() + shift // view.itemsize
        live: Tensor = internals.storage_view(storage, offset, view.shape, view.stride(), view.dtype)
        return live


def mark_torn(model: Any) -> None:
    """Whoever resumes the engine now gets an error."""
    for owner, method in _exits(model):
        vars(owner)[method] = _refuse


def _exits(model: Any) -> Iterator[tuple[Any, str]]:
    """The methods through which a step's results leave the model. No graph captures them."""
    yield model, "compute_logits"
    if hasattr(model, "compute_logits_local"):
        yield model, "compute_logits_local"
    if isinstance(pooler := getattr(model, "pooler", None), torch.nn.Module):
        yield pooler, "forward"


def is_torn(model: Any) -> bool:
    """Whether a reload has begun, and none has finished since."""
    return vars(model).get("compute_logits") is _refuse


def _refuse(*_: object, **__: object) -> NoReturn:
    raise WeightSyncError("the weights are half loaded, since a swap failed; the engine was resumed before the next")


def _repack_experts(layers: list[Any]) -> None:
    """vLLM packs unquantised experts for its CPU kernel at a cold start, but forgets to after a reload."""
    for layer in layers:
        method = getattr(layer, "quant_method", None)
        experts = getattr(getattr(method, "moe_kernel", None), "fused_experts", None)
        if experts and hasattr(method, "unquantized_backend") and hasattr(layer, "w13_weight"):
            experts.process_weights_after_loading(layer)

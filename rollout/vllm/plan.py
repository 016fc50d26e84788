"""What one worker needs of each tensor of the checkpoint, and where that goes, according to vLLM's load plan."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import Any, Self

import torch
from torch import Tensor, nn

from weightsync.errors import PlanError
from weightsync.fp8 import SCALE_SUFFIX, Format
from weightsync.rollout.vllm import internals
from weightsync.rollout.vllm.checkpoint import Shapes

# Attention's buffers, which vLLM's post-processing sets.
_DERIVED = {"_k_scale", "_v_scale", "_q_scale", "_prob_scale", "_fp8_k_scale", "_fp8_v_scale", "_fp8_q_scale"}


@dataclass(frozen=True, slots=True)
class Part:
    """A box of the checkpoint's tensor `name`.

    It goes to the storage of vLLM's tensor `target`, where `view`, a meta tensor, says. Without a target it is the
    whole tensor, for `load_weights`.
    """

    name: str
    shape: tuple[int, ...]
    offset: tuple[int, ...]
    size: tuple[int, ...]
    target: str | None
    view: Tensor


@dataclass(frozen=True)
class Plan:
    parts: list[Part]
    offsets: dict[str, int]
    """For each target, its offset in its storage, in bytes, that the parts' views assume."""
    frozen: set[str]
    """vLLM's tensors that no version writes."""
    frozen_layers: set[str]
    """The modules of those, if nothing else in them is written."""

    @classmethod
    def of(
        cls,
        model: Any,
        shapes: Shapes,
        dtype: torch.dtype,
        fp8: Format | None,
        globs: Sequence[str],
        *,
        is_dummy: bool = False,
    ) -> Self:
        """Leaves the model as it was, so that it can serve until a version has arrived."""
        is_frozen = {name: any(fnmatchcase(name, glob) for glob in globs) for name in shapes}
        with _rehearsal(model):
            live = _parts(model, {name: shapes[name] for name in shapes if not is_frozen[name]}, dtype, fp8)
            left = _parts(model, {name: shapes[name] for name in shapes if is_frozen[name]}, dtype, fp8)
            written, frozen = _targets(model, live), _targets(model, left)
            tensors = dict(internals.loadable_tensors(model))
            offsets = {name: each.storage_offset() * each.element_size() for name, each in tensors.items()}
        if written is None or frozen is None:
            if left:
                raise PlanError(f"{type(model).__name__} does not say which weights it loads, so none can be frozen")
            return cls(live, offsets, set(), set())
        frozen |= {name for name in tensors.keys() - written if any(fnmatchcase(name, glob) for glob in globs)}
        random = _left_random(model, written | frozen) if is_dummy else ()
        if faults := [*_unwritten(model, written | frozen), *random, *_inseparable(model, written, frozen)]:
            raise PlanError(faults)
        return cls(live, offsets, frozen - written, _layers(frozen) - _layers(written))


def _layers(names: set[str]) -> set[str]:
    return {name.rpartition(".")[0] for name in names}


@contextmanager
def _rehearsal(model: Any) -> Iterator[None]:
    """A reload of twins of the parameters, which have no memory. A real one ends only when all are written again."""
    slots = [
        (table, key, tensor)
        for module in model.modules()
        for table in (module._parameters, module._buffers)
        for key, tensor in table.items()
        if hasattr(tensor, "_ckpt")
    ]
    twins = {id(tensor): _twin(tensor) for *_, tensor in slots}
    state = {key: vars(model).get(key) for key in ("_direct_reload_begun", "_loaded_params")}
    try:
        for table, key, tensor in slots:
            table[key] = twins[id(tensor)]
        internals.start_reload(model)
        yield
    finally:
        internals.lifecycle._weight_update_active = False
        vars(model).update(state)
        for table, key, tensor in slots:
            table[key] = tensor


def _twin(tensor: Any) -> Tensor:
    real = tensor.untyped_storage()
    # Loaders read some buffers, such as the map of experts.
    empty = torch.empty(real.nbytes(), dtype=torch.uint8, device="meta").untyped_storage()
    storage = empty if isinstance(tensor, nn.Parameter) else real.clone()
    twin: Any = internals.storage_view(storage, tensor.storage_offset(), tensor.shape, tensor.stride(), tensor.dtype)
    twin.__class__ = type(tensor)
    twin.__dict__ = dict(vars(tensor))
    *record, pointer = tensor._ckpt  # vLLM asks whether the storage is still the one that it recorded.
    twin._ckpt = (*record, storage.data_ptr() if pointer == real.data_ptr() else -1)
    return twin  # type: ignore[no-any-return]


def _parts(model: nn.Module, shapes: Shapes, dtype: torch.dtype, fp8: Format | None) -> list[Part]:
    """The first trace finds out which dtypes the checkpoint needs."""
    metas = {name: (dtype, shape) for name, shape in shapes.items()}
    parts, changes = _trace(model, metas), {}
    for part in parts:
        if fp8 and part.view.dtype is torch.float8_e4m3fn:
            changes[part.name] = part.view.dtype, part.shape
            changes[part.name + SCALE_SUFFIX] = torch.float32, fp8.blocks(part.shape)
        elif not part.target and len(part.shape) < 2:  # Its loader may keep it in fp32, as with Mamba's A_log.
            changes[part.name] = torch.float32, part.shape
    return _trace(model, metas | changes) if changes else parts


def _trace(model: nn.Module, metas: dict[str, tuple[torch.dtype, tuple[int, ...]]]) -> list[Part]:
    if not metas:
        return []
    try:
        plan = internals.plan_loads(model, [internals.ParamMeta(name, *meta) for name, meta in metas.items()])
    except RuntimeError as error:
        raise PlanError(f"vLLM cannot plan the loading of {type(model).__name__}: {error}") from error
    parts = []
    for name, (dtype, shape) in metas.items():
        if (writes := plan.entries[name].writes) is None:
            parts.append(
                Part(name, shape, (0,) * len(shape), shape, None, torch.empty(shape, dtype=dtype, device="meta"))
            )
            continue
        for write, (box, view) in zip(writes, plan.get_dest(name), strict=True):
            offset, size = tuple(start for start, _ in box), tuple(stop - start for start, stop in box)
            parts.append(Part(name, shape, offset, size, f"{write.module}.{write.tensor}".lstrip("."), view))
    return parts


def _targets(model: Any, parts: Sequence[Part]) -> set[str] | None:
    """The tensors that these parts write, if the model reports them. Only in a rehearsal."""
    targets = {part.target for part in parts if part.target}
    if wholes := [part for part in parts if not part.target]:
        loaded = model.load_weights((part.name, torch.zeros_like(part.view, device="cpu")) for part in wholes)
        if loaded is None:
            return None
        first_names = {id(tensor): name for name, tensor in internals.loadable_tensors(model)}
        aliases = dict(model.named_parameters(remove_duplicate=False))
        targets |= {first_names.get(id(aliases.get(name)), name) for name in loaded}
    return targets


def _unwritten(model: Any, covered: set[str]) -> Iterator[str]:
    """vLLM checks this only against a real cold start, and only when it is too late to keep the old weights."""
    required = vars(model).get("_required_params")
    for name, parameter in model.named_parameters():
        if name in covered or not hasattr(parameter, "_ckpt") or not parameter.numel():
            continue
        method = getattr(model.get_submodule(name.rpartition(".")[0]), "quant_method", None)
        if name in required if required else not isinstance(method, internals.BaseKVCacheMethod):
            yield f"{name}: no tensor of the checkpoint loads this weight of vLLM's; if none should, list it in frozen="


def _left_random(model: nn.Module, covered: set[str]) -> Iterator[str]:
    """A dummy start also overwrites the persistent buffers that hold floats or bytes."""
    for name, tensor in internals.loadable_tensors(model):
        if name in covered or isinstance(tensor, nn.Parameter) or name.rpartition(".")[2] in _DERIVED:
            continue
        is_random = tensor.is_floating_point() or tensor.dtype in (torch.int8, torch.uint8)
        if is_random and tensor.numel() and hasattr(tensor, "_ckpt") and not hasattr(tensor, "dummy_weight_value"):
            yield (
                f'{name}: load_format="dummy" made this buffer random, and no tensor of the checkpoint loads it; '
                "start vLLM from a real checkpoint, or list it in frozen= if its value does not matter"
            )


def _inseparable(model: nn.Module, written: set[str], frozen: set[str]) -> Iterator[str]:
    """vLLM post-processes a layer as a whole, and doing that twice to the same bytes may spoil them."""
    plain = internals.UnquantizedLinearMethod | internals.UnquantizedEmbeddingMethod | None
    layers = _layers(written)
    for name in sorted(frozen):
        layer = name.rpartition(".")[0]
        is_zeroed = name in written and getattr(model.get_parameter(name), "fill_on_reload", False)
        if is_zeroed or (
            layer in layers and not isinstance(getattr(model.get_submodule(layer), "quant_method", None), plain)
        ):
            yield f"{name}: vLLM reloads {layer} as a whole; list all of its tensors in frozen=, or none"

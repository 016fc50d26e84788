"""Run `load_weights` on tensors without data, and note where it would put them.

This only proposes. It cannot see a kernel that is launched outside torch, or what other threads do to the model's own
tensors, so `check` has the last word.
"""

import threading
from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from weightsync.rollout.traced import state
from weightsync.rollout.traced.catalog import Catalog
from weightsync.shard import Shard
from weightsync.weights import boxes
from weightsync.weights.tracing import Traced, trace

aten = torch.ops.aten

# A loader that shuffles rows gives a shard for each, and a rank may have about a million.
_MAX_BOXES = 512
_SHAPE_ONLY = {aten.empty_like, aten.zeros_like, aten.ones_like, aten.full_like, aten.new_empty, aten.new_zeros}
_UNDISPATCHED_READS = {"tolist", "numpy", "__array__", "__dlpack__"}


class Recording:
    """What the loader does with each name. Storages are given by `state.storage_key`."""

    def __init__(self, model: nn.Module, catalog: Catalog) -> None:
        self.copies: dict[str, list[Shard]] = defaultdict(list)
        """The views of the model that get a box of this name."""
        self.whole: dict[str, str] = {}
        """The names that are not merely copied, each with the reason."""
        self.writers: dict[int, set[str]] = defaultdict(set)
        """For each storage, the names whose values go there in any form."""
        self.fills: list[tuple[Tensor, Any]] = []
        """Views that get a constant, as padding does."""
        self.casts: dict[str, set[torch.dtype]] = defaultdict(set)
        """For each name, the dtypes that it goes through and that may not hold all its values."""
        self._catalog = catalog
        self._paths = {state.storage_key(slot.memory): slot.path for slot in reversed(state.slots(model))}
        self._blanks = {name: torch.empty(spec.shape, device="meta") for name, spec in catalog.items()}
        self._names = {state.storage_key(blank): name for name, blank in self._blanks.items()}
        self._used: set[int] = set()
        self._lock = threading.Lock()  # Loaders copy in thread pools.
        self._run(model)
        for key in self._used:
            self.need_whole(self.writers[key], f"the loader reads or changes {self._paths[key]} after the copy")

    def need_whole(self, names: Iterable[str], reason: str) -> None:
        with self._lock:
            self.whole |= {name: reason for name in names if name not in self.whole}

    def _run(self, model: Any) -> None:
        class Fed(_Fed):
            recording = self

        remaining, current = iter(self._catalog.items()), list[str]()

        def feed() -> Iterator[tuple[str, Tensor]]:
            for name, spec in remaining:
                current[:] = [name]
                yield name, trace(boxes.whole(self._blanks[name]), spec.dtype, frozenset([name]), Fed)
            current.clear()

        while True:
            try:
                with state.writing(state.slots(model)), _Watcher(self), _Methods(self):
                    model.load_weights(feed())
                break
            except Exception as error:  # It takes real tensors, so this one needs data. The rest may not.
                if not current:
                    break
                self.need_whole([current.pop()], f"the loader needs its values ({error!r:.200})")
        for path, _, _, _, tensor in state.tensors(model):
            if isinstance(tensor, Fed):
                self.need_whole(tensor.sources, f"the loader keeps it as {path}")

    def on_write(self, target: Tensor, names: set[str], copied: boxes.Held | None) -> None:
        """An operation changes `target`, and has the values of `names` among its arguments."""
        if isinstance(target, Tensor) and not target.numel():
            return
        key = self._key(target)
        shards = self._shards(copied, target) if key is not None and copied is not None else None
        if shards and any(self.casts[shard.name] - {target.dtype} for shard in shards):
            shards = None  # Random values may all survive it.
        if shards is None:
            self.need_whole(names, "the loader does more than copy boxes of it")
        with self._lock:
            if key is not None:
                self.writers[key] |= names
            for shard in shards or ():
                self.copies[shard.name].append(shard)

    def on_operation(self, func: Any, args: Any, kwargs: Any) -> None:
        """Any operation in the loader's own thread."""
        if func.is_view or func.overloadpacket in _SHAPE_ONLY:
            return
        if func in (aten.zero_.default, aten.fill_.Scalar) and self._key(args[0]) is not None:
            self.fills.append((_alias(args[0]), args[1] if args[1:] else 0))
        elif not (func is aten.copy_.default and isinstance(args[1], Traced)):
            self.on_use(tree_leaves((args, kwargs)))

    def on_use(self, values: Iterable[object]) -> None:
        self._used.update(key for value in values if (key := self._key(value)) is not None)

    def on_cast(self, names: Iterable[str], dtype: torch.dtype) -> None:
        with self._lock:
            for name in names:
                if not _holds(dtype, self._catalog[name].dtype):
                    self.casts[name].add(dtype)

    def _key(self, value: object) -> int | None:
        """Its storage, if that is one of the model's."""
        if not isinstance(value, Tensor) or isinstance(value, Traced) or value.layout is not torch.strided:
            return None
        return key if (key := state.storage_key(value)) in self._paths and value.numel() else None

    def _shards(self, held: boxes.Held, target: Tensor) -> list[Shard] | None:
        if held.shape != target.shape:
            if torch.Size(held.shape).numel() != target.numel():
                return None
            held = held.reshape(tuple(target.shape))
        memory, shards = _alias(target), list[Shard]()
        for view, offset in held.boxes:
            name = self._names[state.storage_key(view)]
            part = memory[tuple(slice(start, start + size) for start, size in zip(offset, view.shape, strict=True))]
            located = boxes.locate(view, self._catalog[name].shape, part)
            if located is None or len(shards) + len(located.boxes) > _MAX_BOXES:
                return None
            shards += [Shard(name, box.view, located.shape, box.offset) for box in located.boxes]
        return shards


class _Fed(Traced):
    """Each recording has a subclass of its own."""

    recording: Recording

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kwargs, recording = kwargs or {}, cls.recording
        if _is_composite(func):
            return func.decompose(*args, **kwargs)
        if func is aten._to_copy.default and args[0].held is not None:
            dtype = kwargs.get("dtype") or args[0].dtype
            recording.on_cast(args[0].sources, dtype)
            return trace(args[0].held, dtype, args[0].sources, cls)
        names = {name for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, Traced) for name in leaf.sources}
        if func._schema.is_mutable:
            target, is_copy = kwargs.get("out", args[0]), func is aten.copy_.default and isinstance(args[1], Traced)
            recording.on_write(target, names, args[1].held if is_copy else None)
            return target
        if func is aten._local_scalar_dense.default:
            recording.need_whole(names, "the loader needs its values")
            return torch.ones((), dtype=args[0].dtype).item()
        try:
            return super().__torch_dispatch__(func, types, args, kwargs)
        except Exception:  # From another thread, it may surface long after this name.
            recording.need_whole(names, "the loader needs its values")
            raise


class _Watcher(TorchDispatchMode):
    def __init__(self, recording: Recording) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._recording = recording

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if _is_composite(func):
            with self:
                return func.decompose(*args, **kwargs)
        self._recording.on_operation(func, args, kwargs)
        return func(*args, **kwargs)


class _Methods(TorchFunctionMode):
    """Sees what never becomes an operation."""

    def __init__(self, recording: Recording) -> None:
        super().__init__()
        self._recording = recording

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(func, "__name__", "")
        # torch allows `parameter.data = traced`, and crashes when that parameter is next read.
        if name == "__set__" and isinstance(args[-1], Traced):
            raise NotImplementedError("it becomes a tensor's data")
        if name in _UNDISPATCHED_READS:
            self._recording.on_use(args)
        return func(*args, **(kwargs or {}))


def _holds(wide: torch.dtype, narrow: torch.dtype) -> bool:
    """True only if `wide` has every value of `narrow`."""
    if wide is torch.float16 and str(narrow).startswith("torch.float8_e8"):
        return False
    is_alike = (wide.is_floating_point, wide.is_signed) == (narrow.is_floating_point, True)
    return wide == narrow or (is_alike and wide.itemsize > narrow.itemsize)


def _is_composite(func: Any) -> bool:
    """Inference mode hands over such operations as chunk, in place of the few that they are made of."""
    return torch.is_inference_mode_enabled() and bool(func._can_decompose())


def _alias(tensor: Tensor) -> Tensor:
    """The same view as a plain tensor, whatever its class and whichever mode it was made in."""
    with torch.inference_mode(False):
        blank = torch.empty(0, dtype=tensor.dtype, device=tensor.device)
        return blank.set_(tensor.untyped_storage(), tensor.storage_offset(), tensor.shape, tensor.stride())

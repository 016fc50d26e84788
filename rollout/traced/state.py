"""All the tensors that a model's modules hold, and how to put them back after other people's code has run."""

import tempfile
import zlib
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from itertools import chain
from operator import is_
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from weightsync.errors import PlanError

_CHUNK_BYTES = 16 << 20
_SPOOL_BYTES = 256 << 20
_CONTAINERS = (dict, list, tuple)
_HOOKS = {name for name in vars(nn.Module()) if "_hooks" in name}  # A dozen dicts in each module.


class Slot(NamedTuple):
    """Where a module keeps a parameter, a buffer or any other tensor, and what was there when it was looked at."""

    path: str
    module: nn.Module
    table: Any
    key: Any
    tensor: Tensor
    memory: Tensor  # A view, which stays where it is when `tensor.data` is assigned.

    @property
    def is_parameter(self) -> bool:
        return self.table is self.module._parameters

    @property
    def is_weight(self) -> bool:
        return self.is_parameter or self.table is self.module._buffers

    def current(self) -> object:
        try:
            return self.table[self.key]
        except LookupError:
            return None

    def has_moved(self) -> bool:
        now = self.current()
        return not (isinstance(now, Tensor) and _has_memory(now) and _layout(now) == _layout(self.memory))


def storage_key(tensor: Tensor) -> int:
    return int(tensor.untyped_storage()._cdata)


def slots(model: nn.Module, recurse: bool = True) -> list[Slot]:
    return [
        Slot(path, module, table, key, tensor, tensor.data)
        for path, module, table, key, tensor in tensors(model, recurse)
        if _has_memory(tensor)
    ]


def tensors(model: nn.Module, recurse: bool = True) -> Iterator[tuple[str, nn.Module, Any, Any, Tensor]]:
    for name, module in model.named_modules() if recurse else [("", model)]:
        for attribute, table in _tables(module):
            for key, value in table.items() if isinstance(table, dict) else enumerate(table):
                if isinstance(value, Tensor):
                    yield ".".join(filter(None, (name, attribute, str(key)))), module, table, key, value


def with_ancestors(model: nn.Module, modules: set[nn.Module]) -> dict[nn.Module, None]:
    """Each once, children first."""
    found: dict[nn.Module, None] = {}

    def visit(module: nn.Module) -> bool:
        if sum(map(visit, module.children())) or module in modules:
            found[module] = None
        return module in found

    visit(model)
    return found


def digests(model: nn.Module) -> dict[str, int]:
    """A checksum of each tensor's bytes."""
    return {slot.path: _digest(slot.memory) for slot in slots(model)}


@contextmanager
def writing(found: Iterable[Slot]) -> Iterator[None]:
    """Tensors that were made in inference mode can be changed only in it."""
    with torch.inference_mode(any(slot.memory.is_inference() for slot in found)), torch.no_grad():
        yield


@contextmanager
def addresses_kept(model: nn.Module, recurse: bool = True) -> Iterator[None]:
    """A tensor that the block replaces by one of the same shape and dtype is copied to where the old one was."""
    before = slots(model, recurse)
    with writing(before):
        yield
        storages, moves = {storage_key(slot.memory) for slot in before}, []
        for slot in filter(Slot.has_moved, before):
            new, old = slot.current(), slot.memory
            if isinstance(new, Tensor) and (new.shape, new.dtype, new.device) == (old.shape, old.dtype, old.device):
                moves.append((slot, new.clone() if storage_key(new) in storages else new.data))
            elif slot.is_parameter:
                raise PlanError(
                    f"{slot.path}: it was {old.dtype} of size {list(old.shape)}, and loading has removed it or given "
                    "it another size, dtype or device; keep such a result in an attribute of its own"
                )
        _check_unshared(before, moves)
        for slot, new in moves:
            slot.memory.copy_(new)
            _put_back(slot)


@contextmanager
def attributes_restored(model: nn.Module) -> Iterator[None]:
    """Undoes the block's assignments to the modules' attributes, to their lists and dicts, and to tensors' `data`."""
    before = slots(model)
    tables = (table for module in model.modules() for _, table in _tables(module) if not isinstance(table, tuple))
    saved = [(table, dict(table) if isinstance(table, dict) else list(table)) for table in tables]
    try:
        yield
    finally:
        for table, contents in saved:
            if len(table) != len(contents) or not all(map(is_, _contents(table), _contents(contents))):
                table.clear()  # Only then, since some kinds are read-only.
                (table.update if isinstance(table, dict) else table.extend)(contents)
        with writing(before):
            for slot in filter(Slot.has_moved, before):
                _put_back(slot)


@contextmanager
def preserved(model: nn.Module) -> Iterator[None]:
    """Undoes what the block does to the modules' attributes and tensors. Large models wait in a temporary file."""
    storages = {storage_key(slot.memory): _raw(slot.memory) for slot in slots(model)}
    chunks = [chunk for memory in storages.values() for chunk in torch.split(memory, _CHUNK_BYTES)]
    with tempfile.SpooledTemporaryFile(_SPOOL_BYTES) as spool:
        try:
            for chunk in chunks:
                spool.write(_to_host(chunk))
            spool.seek(0)
        except OSError as error:
            raise PlanError(
                f"cannot keep the model's {sum(map(len, chunks))} bytes in {tempfile.gettempdir()} while its loader is "
                f"checked ({error}); set TMPDIR to a disk that has room"
            ) from None
        try:
            with attributes_restored(model):
                yield
        finally:
            for chunk in chunks:
                chunk.copy_(torch.frombuffer(bytearray(spool.read(len(chunk))), dtype=torch.uint8))


def _check_unshared(before: list[Slot], moves: list[tuple[Slot, Tensor]]) -> None:
    """One address cannot take two results, as it would if several attributes start as the same placeholder."""
    results, sharing = {slot.path: new for slot, new in moves}, defaultdict(list)
    for slot in before if moves else ():
        sharing[_layout(slot.memory)].append(slot)
    for slot, new in moves:
        for other in sharing[_layout(slot.memory)]:
            is_peer = other.is_parameter or (other.tensor is slot.tensor and not slot.is_parameter)
            is_kept = is_peer and not other.has_moved()  # Any other is an alias, and should follow.
            theirs = results.get(other.path, other.memory if is_kept else new)
            if _layout(theirs) != _layout(new) and _digest(theirs) != _digest(new):
                raise PlanError(
                    f"{slot.path}: it shares memory with {other.path}, and loading gives them different values; give "
                    "each a tensor of its own first"
                )


def _digest(tensor: Tensor) -> int:
    total = 0
    for chunk in torch.split(tensor.reshape(-1), _CHUNK_BYTES // tensor.element_size()):
        total = zlib.crc32(_to_host(chunk), total)
    return total


def _contents(table: Any) -> Iterable[object]:
    return chain.from_iterable(table.items()) if isinstance(table, dict) else list(table)


def _put_back(slot: Slot) -> None:
    slot.tensor.data = slot.memory
    if slot.current() is not slot.tensor:
        slot.table[slot.key] = slot.tensor


def _tables(module: nn.Module) -> Iterator[tuple[str, Any]]:
    """The module's attributes, and the containers among them and in those."""
    yield "", vars(module)
    found = [("" if name in ("_parameters", "_buffers") else name, value) for name, value in vars(module).items()]
    found, seen = [(path, value) for path, value in found if path not in _HOOKS], {id(vars(module))}
    for path, table in found:  # It grows.
        if isinstance(table, _CONTAINERS) and id(table) not in seen:
            seen.add(id(table))
            yield path, table
            items = table.items() if isinstance(table, dict) else enumerate(table)
            found += [(f"{path}.{key}", value) for key, value in items if isinstance(value, _CONTAINERS)]


def _has_memory(tensor: Tensor) -> bool:
    is_plain = type(tensor).__torch_dispatch__ is Tensor.__torch_dispatch__ and tensor.layout is torch.strided
    return (
        is_plain and not tensor.is_meta and not nn.parameter.is_lazy(tensor) and tensor.untyped_storage().nbytes() > 0
    )


def _layout(tensor: Tensor) -> tuple[object, ...]:
    return storage_key(tensor), tensor.storage_offset(), tensor.shape, tensor.stride(), tensor.dtype


def _raw(tensor: Tensor) -> Tensor:
    """The bytes of its whole storage."""
    return torch.empty(0, dtype=torch.uint8, device=tensor.device).set_(tensor.untyped_storage())


def _to_host(chunk: Tensor) -> Any:
    """Always a copy: a storage that numpy has seen can never be resized again."""
    return torch.empty(len(chunk), dtype=chunk.dtype, device="cpu").copy_(chunk).view(torch.uint8).numpy()

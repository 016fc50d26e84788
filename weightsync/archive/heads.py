"""The heads of an archive's safetensors files, which give their boxes and the digests of their pieces.

docs/archive-format.md states them, and every later release must read what this writes. Nothing here does I/O. Bad bytes
raise `ArchiveError`.
"""

import json
import math
import struct
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Annotated, Self

import numpy as np
from numpy.typing import NDArray
from pydantic import ConfigDict, Field, TypeAdapter, ValidationError, model_validator
from xxhash import xxh3_64_intdigest

from weightsync._native import kernels
from weightsync._native.copies import COPY, Copies
from weightsync.archive.format import Bytes, File, Stored, damaged, first_fault, parse

PIECE_BYTES = 64 << 10
MAX_DIMS = 8
MAX_ELEMENTS = 2**40

# By torch's name: safetensors' name, and the bytes of an element.
STORED_DTYPES = {
    "bool": ("BOOL", 1),
    "uint8": ("U8", 1),
    "int8": ("I8", 1),
    "uint16": ("U16", 2),
    "int16": ("I16", 2),
    "uint32": ("U32", 4),
    "int32": ("I32", 4),
    "uint64": ("U64", 8),
    "int64": ("I64", 8),
    "float16": ("F16", 2),
    "bfloat16": ("BF16", 2),
    "float32": ("F32", 4),
    "float64": ("F64", 8),
    "complex64": ("C64", 8),
    "float8_e4m3fn": ("F8_E4M3", 1),
    "float8_e5m2": ("F8_E5M2", 1),
    "float8_e4m3fnuz": ("F8_E4M3FNUZ", 1),
    "float8_e5m2fnuz": ("F8_E5M2FNUZ", 1),
    "float8_e8m0fnu": ("F8_E8M0", 1),
}
_TORCH_NAMES = {stored: name for name, (stored, _) in STORED_DTYPES.items()}
_TABLE, _PATCHES, _METADATA, _BOXES = "weightsync.pieces", "weightsync.patches", "__metadata__", "weightsync.boxes"
_ALIGNMENT = 64
_NO_COPIES = np.zeros(0, COPY)

Ints = NDArray[np.int64]
Digests = NDArray[np.uint64]
Shapes = Mapping[str, tuple[str, tuple[int, ...]]]
"""By key, each tensor's dtype and shape."""
_Extents = Annotated[tuple[Annotated[int, Field(ge=0, le=MAX_ELEMENTS)], ...], Field(max_length=MAX_DIMS)]
_TensorName = Annotated[str, Field(min_length=1, max_length=4096)]
_Block = Annotated[int, Field(ge=1, lt=2**20)]


def digest(piece: Bytes) -> int:
    return xxh3_64_intdigest(piece)


def digests(data: Bytes, starts: Ints, lengths: Ints, copies: Copies = _NO_COPIES) -> Digests:
    """The digest of each of those ranges of `data`, which rise. `copies` that read them run in the same pass."""
    array = np.frombuffer(data, np.uint8)
    assert not len(starts) or (starts[0] >= 0 and starts[-1] + lengths[-1] <= len(array))
    short = np.flatnonzero(lengths < kernels.MIN_PIECE_BYTES)
    others = [digest(array.data[starts[each] : starts[each] + lengths[each]]) for each in short.tolist()]
    found = kernels.digest_and_copy(array.ctypes.data + starts, lengths, copies)
    found[short] = np.array(others, np.uint64)
    return found


class Quant(Stored):
    """Block FP8. The scales are the tensor whose name is the values' and `_scale_inv`."""

    block: tuple[_Block, _Block]
    pow2: bool


class _Place(Stored):
    names: Annotated[tuple[_TensorName, ...], Field(min_length=1)]
    shape: _Extents
    offset: _Extents
    quant: Quant | None = None


class Box(_Place):
    """A stored tensor: the box of `size` at `offset`, row-major, in a tensor of `shape`. Tied tensors share `names`."""

    dtype: str
    """As torch names it."""
    size: _Extents

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.dtype not in STORED_DTYPES:
            raise ValueError(f"{self.names[0]} has the unknown dtype {self.dtype!r}")
        if not len(self.shape) == len(self.offset) == len(self.size) or any(
            start + size > extent for start, size, extent in zip(self.offset, self.size, self.shape, strict=True)
        ):
            raise ValueError(f"a box of {self.names[0]} is not inside its shape")
        if math.prod(max(extent, 1) for extent in self.shape) > MAX_ELEMENTS:
            raise ValueError(f"{self.names[0]} has more than {MAX_ELEMENTS} elements")
        if self.quant and (self.dtype != "float8_e4m3fn" or len(self.shape) < 2):
            raise ValueError(f"{self.names[0]} cannot be quantised as it claims")
        return self

    @property
    def itemsize(self) -> int:
        return STORED_DTYPES[self.dtype][1]

    @property
    def nbytes(self) -> int:
        return math.prod(self.size) * self.itemsize


@dataclass(frozen=True, eq=False)
class Pieces:
    """How boxes that lie end to end are cut. `starts` count from the first box, which follows the head."""

    firsts: Ints
    """The number of each box's first piece, and then the number of pieces."""
    boxes: Ints
    """For each piece, as `starts` and `lengths` are."""
    starts: Ints
    lengths: Ints

    @classmethod
    def of(cls, boxes: Sequence[Box]) -> Self:
        nbytes = np.array([box.nbytes for box in boxes], np.int64)
        counts = -(-nbytes // PIECE_BYTES)
        firsts, owners = np.r_[0, np.cumsum(counts)], np.repeat(np.arange(len(boxes)), counts)
        lengths = np.minimum(nbytes[owners] - (np.arange(len(owners)) - firsts[owners]) * PIECE_BYTES, PIECE_BYTES)
        return cls(firsts, owners, np.cumsum(lengths) - lengths, lengths)

    def __len__(self) -> int:
        return len(self.lengths)


@dataclass(frozen=True, eq=False)
class FullHead:
    """What a full file holds. Piece `i` is `pieces.lengths[i]` bytes at `file.head_bytes + pieces.starts[i]`."""

    boxes: tuple[Box, ...]
    pieces: Pieces
    digests: Digests

    def encode(self) -> bytes:
        """The boxes must come by falling `itemsize`, so that all are aligned."""
        tensors = {_TABLE: ("uint64", self.digests.shape)}
        places = {}
        for box in self.boxes:
            cut = ",".join(f"{start}:{start + size}" for start, size in zip(box.offset, box.size, strict=True))
            key = box.names[0] + ("" if box.size == box.shape else f"[{cut}]")
            while key in tensors or key == _METADATA:
                key += "'"
            tensors[key] = box.dtype, box.size
            places[key] = box.model_dump(exclude={"dtype", "size"}, exclude_none=True)
        return _encode_head(tensors, {_BOXES: _compact(places)}, self.digests)

    @classmethod
    def decode(cls, head: Bytes, file: File) -> Self:
        tensors, metadata, table = _decode_head(head, file)
        places = parse(_PLACES, metadata.get(_BOXES, "").encode(), file.name)
        if places.keys() != tensors.keys():
            raise damaged(file.name, "its metadata does not place each of its tensors")
        try:
            boxes = tuple(
                Box(**dict(places[key]), dtype=_TORCH_NAMES[tensor.dtype], size=tensor.shape)
                for key, tensor in tensors.items()
            )
        except ValidationError as error:
            raise damaged(file.name, first_fault(error)) from None
        pieces = Pieces.of(boxes)
        if table.shape != (len(pieces),):
            raise damaged(file.name, f"it does not have one digest for each of its {len(pieces)} pieces")
        if any(earlier.itemsize < later.itemsize for earlier, later in pairwise(boxes)):
            raise damaged(file.name, "its tensors do not come by falling element size")
        return cls(boxes, pieces, table)


@dataclass(frozen=True, eq=False)
class DeltaHead:
    """What a delta file holds for each piece of its full file: `lengths[i]` bytes at `file.head_bytes + starts[i]`.

    They are none if the piece is as in the base, the piece itself if as many as it has, and otherwise one patch.
    """

    digests: Digests
    """Of the pieces in this version."""
    stored_digests: Digests
    """Of the bytes in this file."""
    lengths: Ints

    @property
    def starts(self) -> Ints:
        return np.cumsum(self.lengths) - self.lengths

    def encode(self) -> bytes:
        table = np.column_stack([self.digests, self.stored_digests, self.lengths.astype(np.uint64)])
        tensors = {_TABLE: ("uint64", table.shape), _PATCHES: ("uint8", (int(self.lengths.sum()),))}
        return _encode_head(tensors, {}, table)

    @classmethod
    def decode(cls, head: Bytes, file: File, pieces: Pieces) -> Self:
        """`pieces` are those of the file of the same name in the full version."""
        tensors, _, table = _decode_head(head, file)
        if list(tensors) != [_PATCHES] or table.shape != (len(pieces), 3):
            raise damaged(file.name, f"it is not a delta for the {len(pieces)} pieces of its full file")
        if (table[:, 2] > pieces.lengths.astype(np.uint64)).any():
            raise damaged(file.name, "it has a patch that is longer than its piece")
        if table[:, 2].sum() != file.nbytes - file.head_bytes:
            raise damaged(file.name, "its patches do not fill it")
        return cls(table[:, 0].copy(), table[:, 1].copy(), table[:, 2].astype(np.int64))


class _Tensor(Stored):
    dtype: str
    shape: _Extents
    data_offsets: tuple[int, int]


class _Header(Stored):
    model_config = ConfigDict(extra="allow")
    __pydantic_extra__: dict[str, _Tensor] = Field(init=False)
    metadata: dict[str, str] = Field(alias="__metadata__")


_HEADER, _PLACES = TypeAdapter(_Header), TypeAdapter(dict[str, _Place])


def safetensors_header(tensors: Shapes, metadata: Mapping[str, str], alignment: int = 8, then_bytes: int = 0) -> bytes:
    """For tensors that lie end to end. It is padded so that it and the next `then_bytes` end at `alignment`."""
    header: dict[str, object] = {_METADATA: {"format": "pt", **metadata}}
    end = 0
    for key, (dtype, shape) in tensors.items():
        stored, itemsize = STORED_DTYPES[dtype]
        start, end = end, end + math.prod(shape) * itemsize
        header[key] = {"dtype": stored, "shape": shape, "data_offsets": (start, end)}
    text = _compact(header).encode()
    text += b" " * (-(8 + len(text) + then_bytes) % alignment)
    return struct.pack("<Q", len(text)) + text


def _encode_head(tensors: Shapes, metadata: Mapping[str, str], table: Digests) -> bytes:
    return safetensors_header(tensors, metadata, _ALIGNMENT, table.nbytes) + table.astype("<u8").tobytes()


def _decode_head(head: Bytes, file: File) -> tuple[dict[str, _Tensor], dict[str, str], Digests]:
    """The tensors after the table in the order of their bytes, the metadata, and the table."""
    file.check(head)
    origin = 8 + int.from_bytes(head[:8], "little")
    if origin > len(head):
        raise damaged(file.name, "its header is longer than its head")
    header = parse(_HEADER, head[8:origin], file.name)
    tensors = dict(sorted(header.__pydantic_extra__.items(), key=lambda item: item[1].data_offsets))
    end = 0
    for key, tensor in tensors.items():
        if tensor.dtype not in _TORCH_NAMES:
            raise damaged(file.name, f"{key} has the unknown dtype {tensor.dtype!r}")
        if math.prod(max(extent, 1) for extent in tensor.shape) > MAX_ELEMENTS:
            raise damaged(file.name, f"{key} has more than {MAX_ELEMENTS} elements")
        start, end = end, end + math.prod(tensor.shape) * STORED_DTYPES[_TORCH_NAMES[tensor.dtype]][1]
        if tensor.data_offsets != (start, end):
            raise damaged(file.name, f"{key} does not lie right after the tensor before it, or has another size")
    if origin + end != file.nbytes:
        raise damaged(file.name, f"its tensors end at byte {origin + end}, and the manifest says {file.nbytes}")
    table = tensors.pop(_TABLE, None)
    if not table or table.dtype != "U64" or table.data_offsets != (0, len(head) - origin):
        raise damaged(file.name, "its head does not end with its table of pieces")
    return tensors, header.metadata, np.frombuffer(bytes(head[origin:]), "<u8").reshape(table.shape)


def _compact(value: object) -> str:
    return json.dumps(value, separators=(",", ":"))

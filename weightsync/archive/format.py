"""What an archive stores, as docs/archive-format.md states it. Every later release must read what this writes.

Nothing here does I/O. The `decode` functions take any bytes, and refuse with `ArchiveError`.
"""

import hashlib
import json
import math
import re
import struct
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Annotated, Self, TypeVar

import numpy as np
from numpy.typing import NDArray
from pydantic import BaseModel, ConfigDict, Field, TypeAdapter, ValidationError, model_validator
from xxhash import xxh3_64_intdigest

from weightsync._native import kernels
from weightsync._native.copies import COPY, Copies
from weightsync.archive.settings import MAX_CHAIN
from weightsync.errors import ArchiveError

FORMAT = 1
PIECE_BYTES = 64 << 10
VERSIONS, DATA = "versions", "data"

MAX_VERSION = 10**12 - 1
MAX_MANIFEST_BYTES = 32 << 20
MAX_FILES = 1 << 17
MAX_FILE_BYTES = 16 << 30
MAX_HEAD_BYTES = 64 << 20
MAX_EXTRA_BYTES = 256 << 20
MAX_EXTRAS = 256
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

FILE_NAME = r"^[A-Za-z0-9][A-Za-z0-9._-]{0,127}$"

Ints = NDArray[np.int64]
Digests = NDArray[np.uint64]
Bytes = bytes | bytearray | memoryview
_Version = Annotated[int, Field(ge=1, le=MAX_VERSION)]
_Extents = Annotated[tuple[Annotated[int, Field(ge=0, le=MAX_ELEMENTS)], ...], Field(max_length=MAX_DIMS)]
_TensorName = Annotated[str, Field(min_length=1, max_length=4096)]
_Block = Annotated[int, Field(ge=1, lt=2**20)]
_T = TypeVar("_T")


def manifest_key(version: int) -> str:
    return f"{VERSIONS}/{version:012d}.json"


def version_of(key: str) -> int | None:
    """The version whose manifest has that key, or None for any other object."""
    match = re.fullmatch(rf"{VERSIONS}/([0-9]{{12}})\.json", key)
    return int(match[1]) or None if match else None


def folder_key(version: int, epoch: int) -> str:
    return f"{DATA}/{version:012d}-{epoch}"


def folder_of(key: str) -> tuple[int, int] | None:
    """The version and the epoch of a data folder or of an object in one, or None for any other key."""
    match = re.fullmatch(rf"{DATA}/([0-9]{{12}})-(0|[1-9][0-9]{{0,18}})(/.*)?", key)
    return (int(match[1]), int(match[2])) if match else None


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


class _Model(BaseModel):
    # A later release may add fields that readers can do without. Any other change takes a new format number.
    model_config = ConfigDict(frozen=True, strict=True, extra="ignore")


class File(_Model):
    """An object in a version's folder. `sha256` is of its first `head_bytes`: for an extra, all of it."""

    name: Annotated[str, Field(pattern=FILE_NAME)]
    nbytes: Annotated[int, Field(ge=0, le=MAX_FILE_BYTES)]
    head_bytes: Annotated[int, Field(ge=0, le=MAX_EXTRA_BYTES)]
    sha256: Annotated[str, Field(pattern=r"^[0-9a-f]{64}$")]

    @classmethod
    def of(cls, name: str, head: Bytes, body_bytes: int = 0) -> Self:
        sha256 = hashlib.sha256(head).hexdigest()
        return cls(name=name, nbytes=len(head) + body_bytes, head_bytes=len(head), sha256=sha256)

    def check(self, head: Bytes) -> None:
        """Raises unless these are the file's first `head_bytes`."""
        if len(head) != self.head_bytes:
            raise _damaged(self.name, f"its head has {len(head)} bytes, and the manifest says {self.head_bytes}")
        if hashlib.sha256(head).hexdigest() != self.sha256:
            raise _damaged(self.name, "its head does not have the manifest's SHA-256")


class Version(_Model):
    """A version's manifest. `bases` is empty for a full one. For a delta: a full version, then each delta on it."""

    format: int = FORMAT
    version: _Version
    step: Annotated[int, Field(gt=-(2**63), lt=2**63)] | None
    epoch: Annotated[int, Field(ge=0, lt=2**63)]
    bases: Annotated[tuple[_Version, ...], Field(max_length=MAX_CHAIN)]
    files: Annotated[tuple[File, ...], Field(max_length=MAX_FILES)]
    extras: Annotated[tuple[File, ...], Field(max_length=MAX_EXTRAS)]

    @model_validator(mode="after")
    def _check(self) -> Self:
        if any(earlier >= later for earlier, later in pairwise((*self.bases, self.version))):
            raise ValueError("its bases do not rise towards it")
        if len({file.name.lower() for file in (*self.files, *self.extras)}) < len(self.files) + len(self.extras):
            raise ValueError("two files have one name")
        for file in self.files:
            if not 8 < file.head_bytes <= min(file.nbytes, MAX_HEAD_BYTES):
                raise ValueError(f"{file.name} cannot have a head of {file.head_bytes} bytes")
        for file in self.extras:
            if file.head_bytes != file.nbytes:
                raise ValueError(f"the SHA-256 of {file.name} does not cover all of it")
        return self

    def key(self, file: File) -> str:
        return f"{folder_key(self.version, self.epoch)}/{file.name}"

    def encode(self) -> bytes:
        return self.model_dump_json().encode() + b"\n"

    @classmethod
    def decode(cls, data: Bytes, version: int) -> Self:
        """The manifest that was found under `manifest_key(version)`."""
        key = manifest_key(version)
        if len(data) > MAX_MANIFEST_BYTES:
            raise _damaged(key, f"it has more than {MAX_MANIFEST_BYTES} bytes")
        if (found := _parse(_STAMP, data, key).format) != FORMAT:
            raise ArchiveError(f"{key} has format {found}, and this release reads format {FORMAT}; upgrade weightsync")
        manifest = _parse(TypeAdapter(cls), data, key)
        if manifest.version != version:
            raise _damaged(key, f"it is the manifest of version {manifest.version}")
        return manifest

    def check_base(self, base: "Version") -> None:
        """Raises unless this delta was made on `base`."""
        names = [[file.name for file in each.files] for each in (self, base)]
        if self.bases != (*base.bases, base.version) or self.epoch != base.epoch or names[0] != names[1]:
            raise _damaged(manifest_key(self.version), f"it is not a delta on the stored version {base.version}")


class Quant(_Model):
    """Block FP8. The scales are the tensor whose name is the values' and `_scale_inv`."""

    block: tuple[_Block, _Block]
    pow2: bool


class _Place(_Model):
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
        places = _parse(_PLACES, metadata.get(_BOXES, "").encode(), file.name)
        if places.keys() != tensors.keys():
            raise _damaged(file.name, "its metadata does not place each of its tensors")
        try:
            boxes = tuple(
                Box(**dict(places[key]), dtype=_TORCH_NAMES[tensor.dtype], size=tensor.shape)
                for key, tensor in tensors.items()
            )
        except ValidationError as error:
            raise _damaged(file.name, _first_fault(error)) from None
        pieces = Pieces.of(boxes)
        if table.shape != (len(pieces),):
            raise _damaged(file.name, f"it does not have one digest for each of its {len(pieces)} pieces")
        if any(earlier.itemsize < later.itemsize for earlier, later in pairwise(boxes)):
            raise _damaged(file.name, "its tensors do not come by falling element size")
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
            raise _damaged(file.name, f"it is not a delta for the {len(pieces)} pieces of its full file")
        if (table[:, 2] > pieces.lengths.astype(np.uint64)).any():
            raise _damaged(file.name, "it has a patch that is longer than its piece")
        if table[:, 2].sum() != file.nbytes - file.head_bytes:
            raise _damaged(file.name, "its patches do not fill it")
        return cls(table[:, 0].copy(), table[:, 1].copy(), table[:, 2].astype(np.int64))


class _Stamp(_Model):
    format: int


class _Tensor(_Model):
    dtype: str
    shape: _Extents
    data_offsets: tuple[int, int]


class _Header(_Model):
    model_config = ConfigDict(extra="allow")
    __pydantic_extra__: dict[str, _Tensor] = Field(init=False)
    metadata: dict[str, str] = Field(alias="__metadata__")


_STAMP, _HEADER, _PLACES = TypeAdapter(_Stamp), TypeAdapter(_Header), TypeAdapter(dict[str, _Place])


def _encode_head(tensors: dict[str, tuple[str, tuple[int, ...]]], metadata: dict[str, str], table: Digests) -> bytes:
    header: dict[str, object] = {_METADATA: {"format": "pt", **metadata}}
    end = 0
    for key, (dtype, shape) in tensors.items():
        stored, itemsize = STORED_DTYPES[dtype]
        start, end = end, end + math.prod(shape) * itemsize
        header[key] = {"dtype": stored, "shape": shape, "data_offsets": (start, end)}
    text = _compact(header).encode()
    text += b" " * (-(8 + len(text) + table.nbytes) % _ALIGNMENT)
    return struct.pack("<Q", len(text)) + text + table.astype("<u8").tobytes()


def _decode_head(head: Bytes, file: File) -> tuple[dict[str, _Tensor], dict[str, str], Digests]:
    """The tensors after the table in the order of their bytes, the metadata, and the table."""
    file.check(head)
    origin = 8 + int.from_bytes(head[:8], "little")
    if origin > len(head):
        raise _damaged(file.name, "its header is longer than its head")
    header = _parse(_HEADER, head[8:origin], file.name)
    tensors = dict(sorted(header.__pydantic_extra__.items(), key=lambda item: item[1].data_offsets))
    end = 0
    for key, tensor in tensors.items():
        if tensor.dtype not in _TORCH_NAMES:
            raise _damaged(file.name, f"{key} has the unknown dtype {tensor.dtype!r}")
        if math.prod(max(extent, 1) for extent in tensor.shape) > MAX_ELEMENTS:
            raise _damaged(file.name, f"{key} has more than {MAX_ELEMENTS} elements")
        start, end = end, end + math.prod(tensor.shape) * STORED_DTYPES[_TORCH_NAMES[tensor.dtype]][1]
        if tensor.data_offsets != (start, end):
            raise _damaged(file.name, f"{key} does not lie right after the tensor before it, or has another size")
    if origin + end != file.nbytes:
        raise _damaged(file.name, f"its tensors end at byte {origin + end}, and the manifest says {file.nbytes}")
    table = tensors.pop(_TABLE, None)
    if not table or table.dtype != "U64" or table.data_offsets != (0, len(head) - origin):
        raise _damaged(file.name, "its head does not end with its table of pieces")
    return tensors, header.metadata, np.frombuffer(bytes(head[origin:]), "<u8").reshape(table.shape)


def _compact(value: object) -> str:
    return json.dumps(value, separators=(",", ":"))


def _parse(adapter: TypeAdapter[_T], data: Bytes, name: str) -> _T:
    try:
        return adapter.validate_json(bytes(data))
    except ValidationError as error:
        raise _damaged(name, _first_fault(error)) from None


def _first_fault(error: ValidationError) -> str:
    fault = error.errors()[0]
    place = ".".join(map(str, fault["loc"]))[:200]
    return (f"{place}: " if place else "") + fault["msg"].removeprefix("Value error, ")


def _damaged(name: str, reason: str) -> ArchiveError:
    return ArchiveError(f"{name} is damaged: {reason}. Restore it from a copy, or use another version.")

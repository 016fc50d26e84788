"""The manifest: a rank's shards without their data.

The encoding is a header and a zlib stream, little-endian throughout:

    header   "WSMF", format u16, width u16, shards u32, bytes of names u32, bytes of buffer i64
    stream   the names in UTF-8, with a NUL after each;
             dtypes, ndims, addresses and formats, each i64[shards];
             shapes, offsets, sizes and strides, each i64[width][shards]
"""

import hashlib
import struct
import zlib
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from weightsync import fp8
from weightsync._native.copies import DTYPES, ITEMSIZES, MAX_DIMS
from weightsync.errors import PlanError, WeightSyncError

Ints = NDArray[np.int64]
Mask = NDArray[np.bool_]

# These bound what a peer can make us allocate, and keep the planner's sums within int64.
MAX_SHARDS = 2**20
MAX_NAMES_BYTES = 2**27
MAX_ELEMENTS = 2**40  # In one full tensor.
MAX_BUFFER_BYTES = 2**48

_MAGIC, _FORMAT = b"WSMF", 1
_HEADER = struct.Struct("<4sHHIIq")
_VECTORS = ("dtypes", "ndims", "addresses", "formats")
_PADDING = {"shapes": 1, "offsets": 0, "sizes": 1, "strides": 0}


class Entry(NamedTuple):
    """One shard of a manifest. `dtype` is a position in `DTYPES`; `address` and `strides` are in bytes."""

    name: str
    dtype: int
    shape: Sequence[int]
    offset: Sequence[int]
    size: Sequence[int]
    address: int
    strides: Sequence[int]
    format: int = 0


@dataclass(frozen=True, eq=False, repr=False)
class Manifest:
    """Which boxes a rank holds, and where they lie in its buffer, an address space of `nbytes` bytes.

    Every array has a row for each shard. `shapes`, `offsets`, `sizes` and `strides` have a column for each dim of the
    shard that has the most. Columns past a shard's own dims hold an extent of 1, an offset of 0 and a stride of 0.
    `formats` has the `fp8.Format.code` of each quantised shard, and 0 for the others.
    """

    names: tuple[str, ...]
    dtypes: Ints
    ndims: Ints
    shapes: Ints
    offsets: Ints
    sizes: Ints
    addresses: Ints
    strides: Ints
    formats: Ints
    nbytes: int

    def __post_init__(self) -> None:
        for field in (*_VECTORS, *_PADDING):
            array = np.array(getattr(self, field), np.int64, order="C")
            array.flags.writeable = False
            object.__setattr__(self, field, array)
        self._check_form()
        self._check_shards()

    @classmethod
    def of(cls, entries: Sequence[Entry], nbytes: int) -> Self:
        """The manifest that has these shards, in this order."""
        width = max([1, *(len(entry.shape) for entry in entries)])

        def table(rows: list[Sequence[int]], fill: int) -> Ints:
            padding = (fill,) * width
            return np.array([(*row, *padding[len(row) :]) for row in rows], np.int64).reshape(-1, width)

        sizes = table([entry.size for entry in entries], 1)
        return cls(
            names=tuple(entry.name for entry in entries),
            dtypes=np.array([entry.dtype for entry in entries], np.int64),
            ndims=np.array([len(entry.shape) for entry in entries], np.int64),
            shapes=table([entry.shape for entry in entries], 1),
            offsets=table([entry.offset for entry in entries], 0),
            sizes=sizes,
            addresses=np.array([entry.address for entry in entries], np.int64),
            # A stride that is never taken must not tell two equal manifests apart.
            strides=table([entry.strides for entry in entries], 0) * (sizes > 1),
            formats=np.array([entry.format for entry in entries], np.int64),
            nbytes=nbytes,
        )

    def __len__(self) -> int:
        return len(self.names)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Manifest) and self.digest == other.digest

    def __hash__(self) -> int:
        return hash(self.digest)

    def __repr__(self) -> str:
        return f"Manifest({len(self)} shards in {self.nbytes} bytes, {self.digest[:12]})"

    @property
    def width(self) -> int:
        return int(self.shapes.shape[1])

    @cached_property
    def occupied(self) -> Mask:
        """Which shards have any elements."""
        return np.asarray((self.sizes > 0).all(axis=1))

    @cached_property
    def ends(self) -> Ints:
        """The address that follows each shard's last byte."""
        reach = ((self.sizes - 1) * self.strides).sum(axis=1) + ITEMSIZES[self.dtypes]
        return np.asarray(self.addresses + reach * self.occupied)

    @cached_property
    def ties(self) -> Ints:
        """For each shard, the first one that is the identical view: itself, unless it is tied. Empty ones never are."""
        rows = np.arange(len(self))
        places = np.where(self.occupied, self.addresses, -1 - rows)
        if (np.diff(np.sort(places)) > 0).all():
            return rows
        views = np.column_stack([places, self.dtypes, self.sizes, self.strides * (self.sizes > 1)])
        order = np.lexsort(views.T)
        new = np.r_[True, np.diff(views[order], axis=0).any(axis=1)]
        rows[order] = order[new][np.cumsum(new) - 1]
        return rows

    @property
    def distinct(self) -> Ints:
        """The first shard of each view that is not empty."""
        return np.flatnonzero(self.occupied & (self.ties == np.arange(len(self))))

    @cached_property
    def digest(self) -> str:
        """SHA-256 of the encoding before compression, so that it does not depend on the build of zlib."""
        return hashlib.sha256(b"".join(self._serialise())).hexdigest()

    def same_boxes(self, other: "Manifest") -> bool:
        """Whether only addresses and strides differ. They play no part in deciding who writes what."""
        fields = ("dtypes", "ndims", "shapes", "offsets", "sizes", "formats", "ties")
        return self.names == other.names and all(np.array_equal(getattr(self, f), getattr(other, f)) for f in fields)

    def encode(self) -> bytes:
        header, body = self._serialise()
        return header + zlib.compress(body, level=1)

    @classmethod
    def decode(cls, data: bytes) -> Self:
        """The inverse of `encode`, for bytes from a peer: anything else raises `WeightSyncError`."""
        if len(data) < _HEADER.size or data[:4] != _MAGIC:
            raise _malformed("it does not start with a manifest's header")
        _, version, width, count, names_bytes, nbytes = _HEADER.unpack_from(data)
        if version != _FORMAT:
            raise _malformed(f"it has format {version}, and this release reads format {_FORMAT}")
        if not 1 <= width <= MAX_DIMS or count > MAX_SHARDS or names_bytes > MAX_NAMES_BYTES:
            raise _malformed(
                f"it claims {count} shards of {width} dims and {names_bytes} bytes of names, "
                f"where the limits are {MAX_SHARDS}, {MAX_DIMS} and {MAX_NAMES_BYTES}"
            )
        columns = len(_VECTORS) + len(_PADDING) * width
        body = _inflate(data[_HEADER.size :], names_bytes + 8 * columns * count)
        try:
            *names, rest = body[:names_bytes].decode().split("\0", count)
        except UnicodeDecodeError:
            raise _malformed("its names are not UTF-8") from None
        if rest or len(names) != count:
            raise _malformed(f"it does not have one name for each of its {count} shards")
        table = np.frombuffer(body, "<i8", offset=names_bytes).reshape(columns, count)
        dtypes, ndims, addresses, formats = table[: len(_VECTORS)]
        shapes, offsets, sizes, strides = (part.T for part in np.split(table[len(_VECTORS) :], len(_PADDING)))
        try:
            return cls(tuple(names), dtypes, ndims, shapes, offsets, sizes, addresses, strides, formats, nbytes)
        except PlanError as error:
            raise _malformed(error.faults[0]) from None

    def _serialise(self) -> tuple[bytes, bytes]:
        names = "\0".join((*self.names, "")).encode()
        arrays = (getattr(self, field).T.astype("<i8").tobytes() for field in (*_VECTORS, *_PADDING))
        header = _HEADER.pack(_MAGIC, _FORMAT, self.width, len(self), len(names), self.nbytes)
        return header, b"".join((names, *arrays))

    def _check_form(self) -> None:
        count, text = len(self), "".join(self.names)
        if count > MAX_SHARDS or len(text.encode(errors="replace")) + count > MAX_NAMES_BYTES:
            raise PlanError(
                f"a rank has {count} shards with {len(text)} characters of names, and the limits are {MAX_SHARDS} and "
                f"{MAX_NAMES_BYTES}; describe its weights with fewer, larger shards"
            )
        if not text.isprintable():
            raise PlanError([f"{name!r}: not printable; rename it" for name in self.names if not name.isprintable()])
        if not 0 <= self.nbytes <= MAX_BUFFER_BYTES:
            raise PlanError(f"a rank's buffer has {self.nbytes} bytes, outside the range from 0 to {MAX_BUFFER_BYTES}")
        if any(getattr(self, field).shape != (count,) for field in _VECTORS) or any(
            getattr(self, field).shape != (count, self.ndims.max(initial=1)) for field in _PADDING
        ):
            raise PlanError("a manifest's arrays need a row for each name, and a column for each dim of the widest")

    def _check_shards(self) -> None:
        def require(holds: Mask, problem: str) -> None:
            if not holds.all():
                rows = np.flatnonzero(~holds.reshape(len(self), -1).all(axis=1))
                raise PlanError([f"{name}: {problem}" for name in dict.fromkeys(self.names[row] for row in rows)])

        require((self.dtypes >= 0) & (self.dtypes < len(DTYPES)), "unknown dtype")
        require((self.ndims >= 0) & (self.ndims <= MAX_DIMS), f"a tensor may have 0 to {MAX_DIMS} dims; reshape it")
        is_fp8 = (self.dtypes == fp8.DTYPE) & (self.ndims > 1) & fp8.are_codes(self.formats)
        require((self.formats == 0) | is_fp8, "it cannot be quantised as it claims")
        used = np.arange(self.width) < self.ndims[:, None]
        for field, fill in _PADDING.items():
            array = getattr(self, field)
            require(np.where(used, array >= 0, array == fill), f"its {field} are negative, or more than its dims")
        # Products are taken in floats, which cannot wrap, and are exact as far as the limits.
        elements = np.maximum(self.shapes, 1).prod(axis=1, dtype=np.float64)
        require(elements <= MAX_ELEMENTS, f"a tensor may have {MAX_ELEMENTS} elements; split it among several names")
        require(self.sizes <= self.shapes - self.offsets, "its box reaches outside its full shape")
        reach = ((self.sizes - 1.0) * self.strides).sum(axis=1) + ITEMSIZES[self.dtypes]
        inside = (self.addresses >= 0) & (self.addresses + reach * self.occupied <= self.nbytes)
        require(inside, f"it reaches outside the buffer of {self.nbytes} bytes")


def _inflate(stream: bytes, nbytes: int) -> bytes:
    inflater = zlib.decompressobj()
    try:
        body = inflater.decompress(stream, nbytes + 1)
    except zlib.error as error:
        raise _malformed(f"its body is corrupt ({error})") from None
    if len(body) != nbytes or not inflater.eof or inflater.unused_data:
        raise _malformed(f"its body is not the {nbytes} bytes that its header promises")
    return body


def _malformed(reason: str) -> WeightSyncError:
    return WeightSyncError(
        f"cannot read a manifest: {reason}. Check that every rank runs the same release of weightsync, "
        "and that nothing else writes to the channel's keys in the store."
    )

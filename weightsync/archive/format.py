"""An archive's keys and manifests, as docs/archive-format.md states them. `heads.py` has what is inside its files.

Every later release must read what this writes. Nothing here does I/O. Bad bytes raise `ArchiveError`.
"""

import hashlib
import re
from itertools import pairwise
from typing import Annotated, Self, TypeVar

from pydantic import BaseModel, ConfigDict, Field, TypeAdapter, ValidationError, model_validator

from weightsync.archive.settings import MAX_CHAIN
from weightsync.errors import ArchiveError

FORMAT = 1
VERSIONS, DATA = "versions", "data"

MAX_VERSION = 10**12 - 1
MAX_MANIFEST_BYTES = 32 << 20
MAX_FILES = 1 << 17
MAX_FILE_BYTES = 16 << 30
MAX_HEAD_BYTES = 64 << 20
MAX_EXTRA_BYTES = 256 << 20
MAX_EXTRAS = 256

FILE_NAME = r"^[A-Za-z0-9][A-Za-z0-9._-]{0,127}$"

Bytes = bytes | bytearray | memoryview
_Version = Annotated[int, Field(ge=1, le=MAX_VERSION)]
_T = TypeVar("_T")


class NewerFormat(ArchiveError):
    """A later release wrote the manifest."""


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


class Stored(BaseModel):
    """A later release may add fields that readers can do without. Any other change takes a new format number."""

    model_config = ConfigDict(frozen=True, strict=True, extra="ignore")


class File(Stored):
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
            raise damaged(self.name, f"its head has {len(head)} bytes, and the manifest says {self.head_bytes}")
        if hashlib.sha256(head).hexdigest() != self.sha256:
            raise damaged(self.name, "its head does not have the manifest's SHA-256")


class Version(Stored):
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
            raise damaged(key, f"it has more than {MAX_MANIFEST_BYTES} bytes")
        if (found := parse(_STAMP, data, key).format) > FORMAT:
            raise NewerFormat(f"{key} has format {found}, and this release reads format {FORMAT}; upgrade weightsync")
        manifest = parse(TypeAdapter(cls), data, key)
        if manifest.version != version:
            raise damaged(key, f"it is the manifest of version {manifest.version}")
        return manifest

    def check_base(self, base: "Version") -> None:
        """Raises unless this delta was made on `base`."""
        names = [[file.name for file in each.files] for each in (self, base)]
        if self.bases != (*base.bases, base.version) or self.epoch != base.epoch or names[0] != names[1]:
            raise damaged(manifest_key(self.version), f"it is not a delta on the stored version {base.version}")


class _Stamp(Stored):
    format: Annotated[int, Field(ge=1)]


_STAMP = TypeAdapter(_Stamp)


def parse(adapter: TypeAdapter[_T], data: Bytes, name: str) -> _T:
    try:
        return adapter.validate_json(bytes(data))
    except ValidationError as error:
        raise damaged(name, first_fault(error)) from None


def first_fault(error: ValidationError) -> str:
    fault = error.errors()[0]
    place = ".".join(map(str, fault["loc"]))[:200]
    return (f"{place}: " if place else "") + fault["msg"].removeprefix("Value error, ")


def damaged(name: str, reason: str) -> ArchiveError:
    return ArchiveError(f"{name} is damaged: {reason}. Restore it from a copy, or use another version.")

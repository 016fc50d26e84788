"""Writing a version: its files, and then the manifest that makes it visible."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from weightsync._native import deltas, kernels
from weightsync.archive import format as form
from weightsync.archive import heads
from weightsync.archive.assignment import assign
from weightsync.archive.format import Bytes, File, Version
from weightsync.archive.heads import PIECE_BYTES, DeltaHead, Digests, FullHead
from weightsync.archive.objects import PART_BYTES, Exists, Objects
from weightsync.archive.packing import Packing, pack
from weightsync.layout import Layout
from weightsync.plan import Sources
from weightsync.shard import Shard, with_scales

_BATCH = 16
_STEP_BYTES = _BATCH * PIECE_BYTES

Pace = Callable[[int], object]
"""Called between steps of the work, with the bytes that the step sent. It may wait, or raise to end the work."""


@dataclass(eq=False)
class Body:
    """A file's boxes in host memory, and the digests of its pieces once they are known."""

    packing: Packing
    data: NDArray[np.uint8]
    digests: Digests | None = None

    @classmethod
    def empty(cls, packing: Packing) -> "Body":
        return cls(packing, np.empty(packing.nbytes, np.uint8))

    def digested(self, pace: Pace) -> Digests:
        if self.digests is None:
            pieces = self.packing.pieces
            found = np.empty(len(pieces), np.uint64)
            for first in range(0, len(pieces), _BATCH):
                batch = slice(first, first + _BATCH)
                found[batch] = heads.digests(self.data.data, pieces.starts[batch], pieces.lengths[batch])
                pace(0)
            self.digests = found
        return self.digests


def write_file(objects: Objects, folder: str, body: Body, base: Body | None, pace: Pace = bool) -> File:
    """A full file, or with `base` a delta, after which that holds nothing of use."""
    packing = body.packing
    parts: Sequence[Bytes]
    if base:
        head, parts = _delta(body, base, pace)
    else:
        head, parts = FullHead(packing.boxes, packing.pieces, body.digested(pace)).encode(), [body.data.data]
    file = File.of(packing.name, head, sum(map(len, parts)))
    _put(objects, f"{folder}/{file.name}", [head, *parts], pace)
    return file


def write_extras(objects: Objects, folder: str, extras: Mapping[str, bytes], pace: Pace = bool) -> tuple[File, ...]:
    files = tuple(File.of(name, data) for name, data in extras.items())
    for file in files:
        _put(objects, f"{folder}/{file.name}", [extras[file.name]], pace)
    return files


def commit(objects: Objects, manifest: Version) -> None:
    """Makes the version visible, or raises `Exists` if another has its number. It may be called again if it fails."""
    key, data = form.manifest_key(manifest.version), manifest.encode()
    try:
        objects.create(key, data)
    except Exists:
        if objects.get(key) != data:
            raise


def write_version(objects: Objects, version: int, ranks: Sequence[Iterable[Shard]], **options: Any) -> Version:
    """`write_files`, and then `commit`."""
    manifest = write_files(objects, version, ranks, **options)
    commit(objects, manifest)
    return manifest


def write_files(
    objects: Objects,
    version: int,
    ranks: Sequence[Iterable[Shard]],
    *,
    epoch: int = 1,
    step: int | None = None,
    base: tuple[Version, Sequence[Iterable[Shard]]] | None = None,
    extras: Mapping[str, bytes] | None = None,
    pace: Pace = bool,
) -> Version:
    """Stores the shards of all ranks, which are on the host, with one file's worth of memory.

    With `base`, a stored version of this epoch and the shards that it was made of, it is a delta.
    """
    folder = form.folder_key(version, epoch)
    earlier = _bodies(base[1]) if base else None
    files = []
    for body in _bodies(ranks):
        files.append(write_file(objects, folder, body, next(earlier) if earlier else None, pace))
        del body  # Before the next is filled.
    bases = (*base[0].bases, base[0].version) if base else ()
    others = write_extras(objects, folder, extras or {}, pace)
    manifest = Version(version=version, step=step, epoch=epoch, bases=bases, files=tuple(files), extras=others)
    if base:
        manifest.check_base(base[0])
    return manifest


def _bodies(ranks: Sequence[Iterable[Shard]]) -> Iterator[Body]:
    layouts = [Layout.mirrored(with_scales(shards)) for shards in ranks]
    shares = assign(Sources([layout.manifest for layout in layouts]))
    for rank, (layout, share) in enumerate(zip(layouts, shares, strict=True)):
        addresses, _, pointers = layout.table()
        for packing in pack(rank, layout.manifest, share):
            body, copies = Body.empty(packing), packing.copies(layout.manifest)
            copies["src"] += (pointers - addresses)[addresses.searchsorted(copies["src"], "right") - 1]
            kernels.run(copies, 0, body.data.ctypes.data)
            yield body


def _delta(body: Body, base: Body, pace: Pace) -> tuple[bytes, list[Bytes]]:
    pieces, digests = body.packing.pieces, body.digested(pace)
    changed = np.flatnonzero(digests != base.digested(pace))
    base.digests = None
    stored = np.full(len(pieces), heads.digest(b""), np.uint64)
    lengths, parts = np.zeros(len(pieces), np.int64), list[Bytes]()
    scans = deltas.Copies(body.packing.scans(body.data.ctypes.data)) if len(changed) else None
    baselines = base.data.ctypes.data + pieces.starts
    for count, piece in enumerate(changed.tolist()):
        assert scans
        start, length = int(pieces.starts[piece]), int(pieces.lengths[piece])
        patches = scans.scan(piece, piece + 1, baselines)
        if patches and len(patches[0]) < length:
            [patch] = patches
            parts.append(patch)
            stored[piece], lengths[piece] = heads.digest(patch), len(patch)
        else:
            parts.append(body.data.data[start : start + length])
            stored[piece], lengths[piece] = digests[piece], length
        if count % _BATCH == 0:
            pace(0)
    return DeltaHead(digests, stored, lengths).encode(), parts


def _put(objects: Objects, key: str, parts: Sequence[Bytes], pace: Pace) -> None:
    def chunks() -> Iterator[Bytes]:
        gathered = bytearray()
        for part in (memoryview(part) for part in parts):
            for start in range(0, len(part), _STEP_BYTES):
                gathered += part[start : start + _STEP_BYTES]
                if len(gathered) >= _STEP_BYTES:
                    yield gathered
                    pace(len(gathered))
                    gathered = bytearray()
        yield gathered
        pace(len(gathered))

    nbytes = sum(map(len, parts))
    if nbytes > PART_BYTES:
        objects.put(key, chunks(), nbytes=nbytes)
    else:
        objects.put(key, b"".join(parts))
        pace(nbytes)

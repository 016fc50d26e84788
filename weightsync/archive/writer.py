"""Writing a version: its files, and then the manifest that makes it visible."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import obstore
from numpy.typing import NDArray
from obstore.exceptions import AlreadyExistsError
from obstore.store import ObjectStore

from weightsync._native import deltas, kernels
from weightsync.archive import format as form
from weightsync.archive.format import PIECE_BYTES, Bytes, DeltaHead, Digests, File, FullHead, Version
from weightsync.archive.packing import Packing, pack
from weightsync.archive.shares import share_out
from weightsync.errors import ArchiveError
from weightsync.layout import Layout
from weightsync.plan import Sources
from weightsync.shard import Shard, with_scales

# The unit of an upload; S3's least is 5 MiB.
PART_BYTES = 8 << 20
PARTS_IN_FLIGHT = 4
_BATCH = 16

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
                found[batch] = form.digests(self.data.data, pieces.starts[batch], pieces.lengths[batch])
                pace(0)
            self.digests = found
        return self.digests


def write_file(store: ObjectStore, folder: str, body: Body, base: Body | None, pace: Pace = bool) -> File:
    """A full file, or with `base` a delta, after which that holds nothing of use."""
    packing = body.packing
    parts: Sequence[Bytes]
    if base:
        head, parts = _delta(body, base, pace)
    else:
        head, parts = FullHead(packing.boxes, packing.pieces, body.digested(pace)).encode(), [body.data.data]
    file = File.of(packing.name, head, sum(map(len, parts)))
    _put(store, f"{folder}/{file.name}", [head, *parts], pace)
    return file


def write_extras(store: ObjectStore, folder: str, extras: Mapping[str, bytes], pace: Pace = bool) -> tuple[File, ...]:
    files = tuple(File.of(name, data) for name, data in extras.items())
    for file in files:
        _put(store, f"{folder}/{file.name}", [extras[file.name]], pace)
    return files


def commit(store: ObjectStore, manifest: Version) -> None:
    """Makes the version visible, unless another has its number. It may be called again if it fails."""
    key, data = form.manifest_key(manifest.version), manifest.encode()
    try:
        obstore.put(store, key, data, mode="create")
    except AlreadyExistsError:
        if bytes(obstore.get(store, key).bytes()) != data:
            raise ArchiveError(f"the archive already has another version {manifest.version}") from None


def write_version(
    store: ObjectStore,
    version: int,
    ranks: Sequence[Iterable[Shard]],
    *,
    epoch: int = 1,
    step: int | None = None,
    base: tuple[Version, Sequence[Iterable[Shard]]] | None = None,
    extras: Mapping[str, bytes] | None = None,
    pace: Pace = bool,
) -> Version:
    """Stores and commits the shards of all ranks, which are on the host, with one file's worth of memory.

    With `base`, a stored version of this epoch and the shards that it was made of, it is a delta.
    """
    folder = form.folder_key(version, epoch)
    earlier = _bodies(base[1]) if base else None
    files = tuple(write_file(store, folder, body, next(earlier) if earlier else None, pace) for body in _bodies(ranks))
    bases = (*base[0].bases, base[0].version) if base else ()
    others = write_extras(store, folder, extras or {}, pace)
    manifest = Version(version=version, step=step, epoch=epoch, bases=bases, files=files, extras=others)
    if base:
        manifest.check_base(base[0])
    commit(store, manifest)
    return manifest


def _bodies(ranks: Sequence[Iterable[Shard]]) -> Iterator[Body]:
    layouts = [Layout.mirrored(with_scales(shards)) for shards in ranks]
    shares = share_out(Sources([layout.manifest for layout in layouts]))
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
    stored = np.full(len(pieces), form.digest(b""), np.uint64)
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
            stored[piece], lengths[piece] = form.digest(patch), len(patch)
        else:
            parts.append(body.data.data[start : start + length])
            stored[piece], lengths[piece] = digests[piece], length
        if count % _BATCH == 0:
            pace(0)
    return DeltaHead(digests, stored, lengths).encode(), parts


def _put(store: ObjectStore, key: str, parts: Sequence[Bytes], pace: Pace) -> None:
    nbytes = sum(map(len, parts))
    if nbytes <= PART_BYTES:
        obstore.put(store, key, b"".join(parts), use_multipart=False)
        pace(nbytes)
        return
    interruptions: list[BaseException] = []

    def chunks() -> Iterator[Bytes]:
        unpaced = 0
        try:
            for part in map(memoryview, parts):
                for start in range(0, len(part), _BATCH * PIECE_BYTES):
                    yield (chunk := part[start : start + _BATCH * PIECE_BYTES])
                    if (unpaced := unpaced + len(chunk)) >= _BATCH * PIECE_BYTES:
                        pace(unpaced)
                        unpaced = 0
            pace(unpaced)
        except (Exception, KeyboardInterrupt) as error:  # obstore would wrap it in an error of its own.
            interruptions.append(error)
            raise

    try:
        obstore.put(store, key, chunks(), chunk_size=PART_BYTES, max_concurrency=PARTS_IN_FLIGHT)
    except Exception:
        if interruptions:
            raise interruptions[0] from None
        raise

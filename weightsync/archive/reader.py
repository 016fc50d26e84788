"""Reading versions from an archive, through the host's cache. docs/cache.md describes it."""

import os
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from weakref import WeakValueDictionary

import numpy as np

from weightsync import metrics
from weightsync.archive.cache import Cache, Visit, name_of
from weightsync.archive.catalog import Catalog, Record
from weightsync.archive.entries import Entry
from weightsync.archive.fetcher import Fetcher, Layer, Loaded
from weightsync.archive.format import File, Version
from weightsync.archive.heads import Box, DeltaHead, FullHead, Ints
from weightsync.archive.objects import Objects
from weightsync.archive.parallel import gather
from weightsync.archive.settings import ArchiveLike, as_archive
from weightsync.archive.target import Memory, Target
from weightsync.archive.windows import Contents, Reading, Stage, Window, joined
from weightsync.engine import Segments
from weightsync.errors import ArchiveError, PlanError
from weightsync.fp8.quantiser import Quantiser
from weightsync.layout import Layout
from weightsync.manifest import Manifest
from weightsync.places import main_place
from weightsync.shard import Shard, with_scales

__all__ = ["Loaded", "Reader", "Record"]

# Windows at once: from the store, and at most from the disk.
REMOTE_WIDTH, DISK_WIDTH = 16, 8
# Windows that are read from the disk as one, since each costs a mapping and some Python.
MAX_JOINED = 8


@dataclass(frozen=True, eq=False)
class _Full:
    """The full version of the chain that was read last."""

    files: tuple[File, ...]
    heads: list[FullHead]
    headers: list[bytes]
    contents: Contents


# A replica's rank 0 has two readers, one to look and one to load. The second need not decode and plan again.
_FULLS = WeakValueDictionary[tuple[str, tuple[File, ...]], _Full]()


class Reader:
    """One rank's view of an archive, for one thread at a time. `own` is what `load` fills.

    Calls raise `ArchiveError`, and `PlanError` if a version does not fit. A silent store has `patience_s`.
    """

    def __init__(
        self, archive: ArchiveLike, own: Manifest | None = None, *, use_cache: bool = True, patience_s: float = 30.0
    ) -> None:
        self._objects = Objects(as_archive(archive).url, patience_s=patience_s)
        self._cache = Cache.from_environment() if use_cache else Cache(Path(), 0)
        self._catalog = Catalog(self._objects, self._cache, self.is_cached)
        self._own = Manifest.of([], 0) if own is None else own
        self._full: _Full | None = None
        self._planned: tuple[Contents, Manifest, Reading] | None = None
        self._deltas: dict[str, DeltaHead] = {}

    @property
    def fault(self) -> str:
        """Why the store did not answer the last `newest` or `record`, for which the cache may have. Else empty."""
        return self._catalog.fault

    def newest(self) -> Record | None:
        """The newest version whose manifests can be read. While the store is silent, the newest in the cache."""
        return self._catalog.newest()

    def record(self, version: int) -> Record | None:
        return self._catalog.record(version)

    def is_cached(self, record: Record) -> bool:
        """Whether the cache has all that `load` needs, unless it proves damaged."""
        try:
            with self._cache.visit() as visit:
                _, pieces, layers = self._prepare(visit, record, self._own, None, offline=True)
                return all(visit.holds(layers[file][-1].entry, pieces[file]) for file in pieces)
        except (ArchiveError, PlanError):
            return False

    def load(
        self, record: Record, memory: Memory, stop: threading.Event | None = None, *, offline: bool = False
    ) -> Loaded:
        """Fills the shards of `own`. Once it has returned or raised, nothing touches the memory."""
        return self._load(record, self._own, memory, stop, offline=offline)

    def read(self, record: Record, shards: Iterable[Shard]) -> Loaded:
        """Fills those shards, which are on one device."""
        layout = Layout.mirrored(with_scales(shards))
        memory = Segments(*layout.table(), owner=layout, device=main_place(layout.shards))
        return self._load(record, layout.manifest, memory, None, offline=False)

    def prefetch(self, record: Record, stop: threading.Event | None = None) -> None:
        """Brings what `load` will need into the cache, as far as that has room."""
        with self._fetchers(record, self._own, stop, offline=False) as (reading, fetchers, width):
            windows = [each for each in reading.all_windows if fetchers[each.file].has_room(each.pieces)]
            counts = gather(lambda each: fetchers[each.file].feed(each.pieces), windows, width, stop)
        _count([each._replace(disk_bytes=0) for each in counts])

    def boxes(self, record: Record) -> list[Box]:
        """All that a version holds."""
        with self._cache.visit() as visit:
            return [box for head in self._open(visit, record, None, offline=False).heads for box in head.boxes]

    def extras(self, record: Record) -> dict[str, bytes]:
        """Such as `config.json`, by name."""
        files = [(record.manifest, file) for file in record.manifest.extras]
        with Cache(Path(), 0).visit() as visit:
            found = self._catalog.heads(visit, files, None, offline=False)
        return {file.name: data for (_, file), data in zip(files, found, strict=True)}

    def close(self) -> None:
        self._full, self._planned, self._deltas = None, None, {}

    def _load(
        self, record: Record, own: Manifest, memory: Memory, stop: threading.Event | None, *, offline: bool
    ) -> Loaded:
        with self._fetchers(record, own, stop, offline=offline) as (reading, fetchers, width):

            def fill(windows: Sequence[Window], target: Target) -> list[Loaded]:
                def one(window: Window) -> Loaded:
                    return fetchers[window.file].feed(window.pieces, partial(target.digest_and_store, window.copies))

                count = min(MAX_JOINED, len(windows) // (4 * width)) if offline else 0
                return gather(one, joined(windows, count) if count > 1 else windows, width, stop)

            with closing(Target(memory)) as target:
                counts = fill(reading.windows, target)
                for stage in reading.stages:
                    counts += _quantise(stage, fill, target)
        return _count(counts)

    @contextmanager
    def _fetchers(
        self, record: Record, own: Manifest, stop: threading.Event | None, *, offline: bool
    ) -> Iterator[tuple[Reading, dict[int, Fetcher], int]]:
        """The plan, each file that it reads, and how many windows to read at once."""
        with self._cache.visit() as visit:
            try:
                self._catalog.pin(visit, record, record.chain[0].files)
                reading, pieces, layers = self._prepare(visit, record, own, stop, offline=offline)
                self._catalog.pin(visit, record, [each.files[file] for each in record.chain[1:] for file in pieces])
                for *bases, last in layers.values():
                    visit.pin(last.entry.name)
                    held = (base.entry.name for base in reversed(bases) if visit.has(base.entry))
                    if name := next(held, None):
                        visit.pin(name, is_use=False)
                wanted = [(layers[file][-1].entry, pieces[file]) for file in pieces]
                lacking = [pair for pair in wanted if not visit.holds(*pair)]
                if not offline:
                    self._catalog.note(visit, record)
                    if lacking:
                        visit.reserve(lacking)
                fetchers = {file: Fetcher(layers[file], visit, None if offline else self._objects) for file in pieces}
                yield reading, fetchers, REMOTE_WIDTH if lacking else min(DISK_WIDTH, len(os.sched_getaffinity(0)))
            except ArchiveError:
                self._catalog.forget()
                raise

    def _prepare(
        self, visit: Visit, record: Record, own: Manifest, stop: threading.Event | None, *, offline: bool
    ) -> tuple[Reading, dict[int, Ints], dict[int, list[Layer]]]:
        """The plan, and for each file that it reads, the pieces and the layers."""
        full = self._open(visit, record, stop, offline=offline)
        if not self._planned or self._planned[:2] != (full.contents, own):
            self._planned = full.contents, own, full.contents.plan(own)
        reading = self._planned[2]
        pieces = reading.pieces

        deltas = record.chain[1:][-1 if offline else 0 :]
        keys = {(each.files[file].sha256 + full.files[file].sha256): (each, file) for each in deltas for file in pieces}
        new = [key for key in keys if key not in self._deltas]
        files = [(keys[key][0], keys[key][0].files[keys[key][1]]) for key in new]
        for key, (_, file), head in zip(
            new, files, self._catalog.heads(visit, files, stop, offline=offline), strict=True
        ):
            self._deltas[key] = DeltaHead.decode(head, file, full.heads[keys[key][1]].pieces)
        layers = {file: [self._layer(full, each, file) for each in (record.chain[0], *deltas)] for file in pieces}
        return reading, pieces, layers

    def _open(self, visit: Visit, record: Record, stop: threading.Event | None, *, offline: bool) -> _Full:
        first, last = record.chain[0], self._full
        if last and last.files == first.files:
            return last
        found = self._catalog.heads(visit, [(first, file) for file in first.files], stop, offline=offline)
        if not (full := _FULLS.get(key := (self._objects.url, first.files))):
            heads = [FullHead.decode(head, file) for head, file in zip(found, first.files, strict=True)]
            headers = [data[: len(data) - head.digests.nbytes] for data, head in zip(found, heads, strict=True)]
            contents = last.contents if last and last.headers == headers else Contents(heads)
            full = _FULLS[key] = _Full(first.files, heads, headers, contents)
        self._full, self._deltas = full, {}
        return full

    def _layer(self, full: _Full, manifest: Version, number: int) -> Layer:
        file, head = manifest.files[number], full.heads[number]
        key = file.sha256 + full.files[number].sha256
        stored = self._deltas[key] if manifest.bases else head.pieces
        digests, own = (stored.digests, stored.stored_digests) if isinstance(stored, DeltaHead) else (head.digests,) * 2
        entry = Entry(name_of(key) + ".safetensors", full.headers[number], head.pieces, digests)
        return Layer(manifest.key(file), file.head_bytes + stored.starts, stored.lengths, own, entry)


def _quantise(stage: Stage, fill: Callable[[Sequence[Window], Target], list[Loaded]], target: Target) -> list[Loaded]:
    own = stage.quantised
    plain = np.empty(own.plain.nbytes, np.uint8)
    memory = Segments(np.zeros(1, np.int64), np.array([plain.nbytes]), np.array([plain.ctypes.data]), owner=plain)
    counts = fill(stage.windows, Target(memory))
    manifest = own.manifest
    quantiser = Quantiser(None, own.num_blocks, manifest.nbytes - own.start)
    owners, boxes = own.planes(own.whole())
    boxes["src"] += plain.ctypes.data
    boxes["dst"] += manifest.addresses[own.rows[owners]] - own.start
    quantiser.prepare(boxes[:0], boxes).quantise(np.zeros(own.num_blocks, np.uint32))
    target.store(stage.copies, quantiser.pointer)
    return counts


def _count(counts: Sequence[Loaded]) -> Loaded:
    total = Loaded(sum(each.disk_bytes for each in counts), sum(each.remote_bytes for each in counts))
    metrics.CACHE_BYTES.labels("hit").inc(total.disk_bytes)
    metrics.CACHE_BYTES.labels("miss").inc(total.remote_bytes)
    return total

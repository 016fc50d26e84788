"""What an archive has: its manifests, and the heads of its files. The cache answers while the store does not."""

import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, wait
from contextlib import suppress
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, Self

from weightsync.archive import format as form
from weightsync.archive.cache import Cache, Visit, name_of
from weightsync.archive.format import File, NewerFormat, Version
from weightsync.archive.objects import Missing, Objects
from weightsync.archive.parallel import gather
from weightsync.errors import ArchiveError

# How long the store has to answer what the cache could.
ANSWER_S = 2.0
# Requests at once.
WIDTH = 32
# How many unreadable versions `newest` passes over.
MAX_SKIPPED = 8


@dataclass(frozen=True)
class Record:
    """A stored version."""

    chain: tuple[Version, ...]
    """The manifest of a full version, and then of each delta on it, up to this version's."""

    @property
    def manifest(self) -> Version:
        return self.chain[-1]

    @property
    def version(self) -> int:
        return self.manifest.version

    @property
    def epoch(self) -> int:
        return self.manifest.epoch

    @property
    def step(self) -> int | None:
        return self.manifest.step

    def encode(self) -> bytes:
        return b"".join(b"%d " % each.version + each.encode() for each in self.chain)

    @classmethod
    def decode(cls, data: bytes) -> Self:
        lines = (line.partition(b" ") for line in data.splitlines())
        return cls(tuple(Version.decode(text, int(version)) for version, _, text in lines))


class Catalog:
    """`is_cached` says whether a version would load without the store."""

    def __init__(self, objects: Objects, cache: Cache, is_cached: Callable[[Record], bool]) -> None:
        self._objects, self._cache, self._is_cached = objects, cache, is_cached
        self._prefix = name_of(*objects.identity) + "-"
        self.fault = ""
        """Why the store's last answer was lacking, even if the cache gave one."""
        self._last: Record | None = None
        self._unanswered: Future[Any] | None = None
        """A question that the store left unanswered."""

    def newest(self) -> Record | None:
        return self._ask(self._find_newest, None)

    def record(self, version: int) -> Record | None:
        return self._ask(lambda: self._find(version), version) if 1 <= version <= form.MAX_VERSION else None

    def forget(self) -> None:
        """An archive may be emptied, and filled anew."""
        self._last = None

    def heads(
        self, visit: Visit, files: Sequence[tuple[Version, File]], stop: threading.Event | None, *, offline: bool
    ) -> list[bytes]:
        """The cache's, or else the store's."""
        names = [_note(file) for _, file in files]
        found = {name: visit.read(name) for name in dict.fromkeys(names)}
        lacking = {name: pair for name, pair in zip(names, files, strict=True) if found[name] is None}
        if lacking and offline:
            raise ArchiveError(f"the cache lacks part of version {files[-1][0].version}; load it from the archive")
        has_room = bool(lacking) and visit.make_room([file.head_bytes for _, file in lacking.values()])

        def fetch(name: str) -> bytes:
            manifest, file = lacking[name]
            with visit.turn(name):
                if (head := visit.read(name)) is None:
                    head = bytes(self._objects.get_range(manifest.key(file), 0, file.head_bytes))
                    try:
                        file.check(head)
                    except ArchiveError as error:
                        folder = form.folder_key(manifest.version, manifest.epoch)
                        raise ArchiveError(f"{self._objects.url}/{folder}/{error}") from None
                    if has_room:
                        visit.write(name, head)
            return head

        found.update(zip(lacking, gather(fetch, lacking, WIDTH, stop), strict=True))
        return [found[name] or b"" for name in names]

    def pin(self, visit: Visit, record: Record, files: Sequence[File]) -> None:
        for name in (self._name(record.version), *map(_note, files)):
            visit.pin(name)

    def _ask(self, question: Callable[[], Record | None], version: int | None) -> Record | None:
        """The store's word is final, since the archive may have been replaced."""
        earlier, answer = self._unanswered, Future[Record | None]()
        if earlier and not earlier.done() and (cached := self._from_cache(version)):
            return cached
        patience_s = 0 if earlier and earlier.done() and earlier.exception() else ANSWER_S

        def ask() -> None:
            try:
                record, self.fault = question(), ""
                answer.set_result(record)
            except BaseException as error:
                self.fault = str(error)
                answer.set_exception(error)

        threading.Thread(target=ask, name="weightsync-reader", daemon=True).start()
        self._unanswered = None
        if not wait([answer], patience_s).done or answer.exception():
            self._unanswered = answer
            if cached := self._from_cache(version):
                if not answer.done():
                    self.fault = self.fault or f"{self._objects.url} does not answer"
                return cached
        return answer.result()

    def _from_cache(self, version: int | None) -> Record | None:
        """That version, or the newest, if it is in the cache."""
        records = sorted(self._noted(version), key=lambda record: (record.epoch, record.version), reverse=True)
        return next(filter(self._is_cached, records), None)

    def _noted(self, version: int | None) -> Iterator[Record]:
        with self._cache.visit() as visit:
            notes = [visit.read(name) for name in ([self._name(version)] if version else visit.notes(self._prefix))]
        for note in filter(None, notes):
            with suppress(ArchiveError, ValueError):
                yield Record.decode(note)

    def _find_newest(self) -> Record | None:
        listed = {form.version_of(each.key): each.nbytes for each in self._objects.list(form.VERSIONS)}
        versions = sorted(filter(None, listed), reverse=True)
        with self._cache.visit() as visit:
            for name in set(visit.notes(self._prefix)) - set(map(self._name, versions)):
                visit.remove(name)
        faults = []
        for version in versions[:MAX_SKIPPED]:
            try:
                if listed[version] > form.MAX_MANIFEST_BYTES:
                    raise _Unreadable(f"{form.manifest_key(version)} is too large to be a manifest; remove it")
                if record := self._find(version):
                    return record
            except _Unreadable as error:
                faults.append(error)
        if faults:
            raise faults[0]
        return None

    def _find(self, version: int) -> Record | None:
        if not (manifest := self._manifest(version)):
            return None
        last = self._last
        noted = last if last and last.manifest == manifest else next(self._noted(version), None)
        if noted and noted.manifest == manifest:
            self._last = noted
            return noted
        known = {each.version: each for each in last.chain if each.epoch == manifest.epoch} if last else {}
        bases = gather(lambda base: known.get(base) or self._manifest(base), manifest.bases, WIDTH)
        chain = tuple(filter(None, (*bases, manifest)))
        if None in bases:
            lost = manifest.bases[bases.index(None)]
            raise _Unreadable(f"version {version} is a delta on version {lost}, which is gone; use another version")
        try:
            for base, delta in pairwise(chain):
                delta.check_base(base)
            if chain[0].bases:
                raise ArchiveError(f"version {version} is not built on a full one; use another version")
        except ArchiveError as error:
            self.forget()
            raise _Unreadable(str(error)) from None
        record = self._last = Record(chain)
        return record

    def note(self, visit: Visit, record: Record) -> None:
        """Keeps its manifests, for when the store is down."""
        name, data = self._name(record.version), record.encode()
        if visit.read(name) != data and visit.make_room([len(data)]):
            visit.write(name, data)

    def _manifest(self, version: int) -> Version | None:
        try:
            data = self._objects.get(form.manifest_key(version))
        except Missing:
            return None
        try:
            return Version.decode(data, version)
        except NewerFormat as error:  # Not passed over, or a follower would stand still without a word.
            raise NewerFormat(f"{self._objects.url}/{error}") from None
        except ArchiveError as error:
            raise _Unreadable(f"{self._objects.url}/{error}") from None

    def _name(self, version: int) -> str:
        return f"{self._prefix}{version:012d}.note"


class _Unreadable(ArchiveError):
    """The store answered, and what it holds is of no use."""


def _note(file: File) -> str:
    return name_of(file.sha256) + ".note"

"""What a writer finds in an archive, which writer has it, and what is removed when."""

import shutil
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple, Self

from weightsync.archive import format as form
from weightsync.archive.format import Version
from weightsync.archive.objects import Listed, Objects
from weightsync.archive.settings import Archive
from weightsync.archive.writer import commit
from weightsync.errors import ArchiveError, Superseded

# Empty objects. No file of a version can have their names.
_CLAIM, _UNNEEDED = "_claim", "_unneeded"


class Folder(NamedTuple):
    version: int
    """0 for a writer's claim."""
    epoch: int

    @property
    def key(self) -> str:
        return form.folder_key(*self)


@dataclass(frozen=True)
class Inventory:
    versions: list[int]
    """Those that have a manifest, rising."""
    folders: dict[Folder, dict[str, Listed]]
    """The objects of each, by name."""

    @classmethod
    def of(cls, objects: Objects) -> Self:
        listed = (form.version_of(entry.key) for entry in objects.list(form.VERSIONS))
        versions = sorted(version for version in listed if version)
        folders: dict[Folder, dict[str, Listed]] = {}
        for entry in objects.list(form.DATA):
            if found := form.folder_of(entry.key):
                folders.setdefault(Folder(*found), {})[entry.key.split("/", 2)[-1]] = entry
        # A listing leaves out the unfinished files of a writer that was killed, and their folder may have no others.
        for path in Path(objects.url).glob(f"{form.DATA}/*") if objects.is_local else ():
            if found := form.folder_of(f"{form.DATA}/{path.name}"):
                folders.setdefault(Folder(*found), {})
        return cls(versions, folders)

    @property
    def highest(self) -> int:
        """Also of versions that were only begun, which replicas may have had."""
        return max([0, *self.versions, *(folder.version for folder in self.folders)])

    @property
    def epoch(self) -> int:
        return max([0, *(folder.epoch for folder in self.folders)])

    def idle_s(self) -> float | None:
        """Since the last writer stored anything, unless that one has finished."""
        if _CLAIM not in self.folders.get(Folder(0, self.epoch), {}):
            return None
        return max(time.time() - max(e.modified_s for entries in self.folders.values() for e in entries.values()), 0)


class Unfit(ArchiveError):
    """A version cannot be committed as it is, however often that is tried."""


class Keeper:
    """One writer's hold on an archive. The writer with the highest epoch has it. Calls come from one thread."""

    def __init__(self, objects: Objects, settings: Archive, epoch: int, found: Inventory) -> None:
        """`epoch` is raised above all that were `found`, in case another writer's clock was ahead."""
        self.objects, self.epoch = objects, max(epoch, found.epoch + 1)
        self.highest = found.highest
        """Of all versions seen in the archive."""
        self._settings, self._newest = settings, 0
        self._bases: dict[int, tuple[int, ...]] = {}

    def claim(self) -> None:
        """Earlier writers commit nothing that they begin to commit after this."""
        self.objects.put(f"{Folder(0, self.epoch).key}/{_CLAIM}", b"")
        self._look()

    def release(self) -> None:
        """Says that this writer has finished."""
        self.discard(0)

    def check_new(self, version: int) -> None:
        """Raises if that version or a higher one was in the archive at the last look."""
        if self._newest >= version:
            raise Unfit(
                f"{self.objects.url} already has version {self._newest}, from an earlier trainer that was still "
                "running; the next sync will have a higher number"
            )

    def commit(self, manifest: Version) -> None:
        """After any error but `Unfit` and `Superseded` the version may be visible, so its files must stay."""
        found, url, version = self._look(), self.objects.url, manifest.version
        if version in found.versions and self.objects.get(form.manifest_key(version)) == manifest.encode():
            return
        self.check_new(version)
        sizes = {name: entry.nbytes for name, entry in found.folders.get(Folder(version, self.epoch), {}).items()}
        if lost := [file for file in (*manifest.files, *manifest.extras) if sizes.get(file.name) != file.nbytes]:
            raise Unfit(
                f"{url}/{manifest.key(lost[0])} is not there, though it was written; "
                "check that all ranks see the same archive, as a folder on one host's disk is not"
            )
        if gone := set(manifest.bases).difference(found.versions):
            raise Unfit(f"version {min(gone)} has gone from {url}; let only the trainer remove versions")
        commit(self.objects, manifest)
        self._bases[version] = manifest.bases

    def discard(self, version: int) -> None:
        """Removes at once what this writer has stored of a version that was never visible."""
        folder = Folder(version, self.epoch)
        self._remove(folder, [entry.key for entry in self.objects.list(folder.key)], bool)

    def sweep(self, below: int, pulse: Callable[[], object] = bool) -> None:
        """Removes old versions, and data that has been unneeded for long. Own versions from `below` on may be begun."""
        found = self._look()
        kept = self._kept(found.versions)
        for version in sorted(set(found.versions) - kept, reverse=True):  # No delta stays visible without its base.
            self.objects.delete([form.manifest_key(version)])
            pulse()
        unneeded = {
            folder: entries
            for folder, entries in found.folders.items()
            if folder.version not in kept and (folder.epoch < self.epoch or 0 < folder.version < below)
        }
        grace = self._settings.grace
        for folder, entries in list(unneeded.items()):  # Before any mark, for which a full disk may have no room.
            mark = entries.get(_UNNEEDED)
            if not grace or not folder.version or (mark and time.time() - mark.modified_s >= grace):
                self._remove(folder, [entry.key for entry in unneeded.pop(folder).values()], pulse)
        for folder, entries in unneeded.items():
            if _UNNEEDED not in entries:
                self.objects.put(f"{folder.key}/{_UNNEEDED}", b"")
                pulse()

    def _look(self) -> Inventory:
        found = Inventory.of(self.objects)
        self.highest, self._newest = max(self.highest, found.highest), max(found.versions, default=0)
        if found.epoch > self.epoch:
            raise Superseded(
                f"a newer trainer or `weightsync push` has taken the archive {self.objects.url} over, so this one "
                "stores no more versions there; stop it, or give each an archive of its own"
            )
        return found

    def _kept(self, versions: list[int]) -> set[int]:
        """Raises if the manifest of one cannot be read, since any older version may then be its base."""
        keep = self._settings.keep
        if keep is None or len(versions) <= keep:
            return set(versions)
        self._bases = {version: self._bases_of(version) for version in versions[-keep:]}
        return set(self._bases).union(*self._bases.values())

    def _bases_of(self, version: int) -> tuple[int, ...]:
        if version in self._bases:
            return self._bases[version]
        return Version.decode(self.objects.get(form.manifest_key(version)), version).bases

    def _remove(self, folder: Folder, keys: list[str], pulse: Callable[[], object]) -> None:
        for key in sorted(keys, key=lambda key: key.endswith(_UNNEEDED)):
            self.objects.delete([key])
            pulse()
        if self.objects.is_local:
            shutil.rmtree(Path(self.objects.url, folder.key), ignore_errors=True)

"""Which versions stay, and for how long the data of the others does."""

import os
import random
import time

import pytest
import torch

from tests import stored
from weightsync import Archive, ArchiveError, Superseded, shards
from weightsync.archive.objects import Objects
from weightsync.archive.retention import Inventory, Keeper, Unfit
from weightsync.archive.writer import write_files


def weights(version):
    return {"w": torch.arange(64.0).index_fill(0, torch.tensor(version % 64), -1)}


class Writer:
    def __init__(self, where, **settings):
        self.objects = Objects(where)
        self.keeper = Keeper(self.objects, Archive(where, **settings), 1, Inventory.of(self.objects))
        self.keeper.claim()
        self._last = None

    def upload(self, version, is_delta=False):
        base = (self._last, [shards(weights(self._last.version))]) if is_delta else None
        self._last = write_files(self.objects, version, [shards(weights(version))], epoch=self.keeper.epoch, base=base)
        return self._last

    def store(self, version, is_delta=False):
        self.keeper.commit(self.upload(version, is_delta))
        self.keeper.sweep(version + 1)

    def with_data(self):
        return sorted(folder.version for folder in Inventory.of(self.objects).folders if folder.version)


@pytest.mark.parametrize("seed", range(4))
def test_no_removal_leaves_a_visible_version_without_its_bases(tmp_path, monkeypatch, seed):
    rng, delete, keep, chains = random.Random(seed), Objects.delete, seed + 1, {}

    def checked(objects, keys):
        """The writer may be killed after any of these."""
        delete(objects, keys)
        for version in stored.versions(tmp_path):
            stored.assert_holds(tmp_path, version, weights(version))

    monkeypatch.setattr(Objects, "delete", checked)
    for version in range(1, 16):
        if is_new := version == 1 or rng.random() < 0.15:
            writer = Writer(tmp_path, keep=keep, grace=0)
        is_delta = not is_new and rng.random() < 0.7
        chains[version] = [*(chains[version - 1] if is_delta else []), version]
        writer.store(version, is_delta)
        needed = sorted({each for newest in list(chains)[-keep:] for each in chains[newest]})
        assert stored.versions(tmp_path) == writer.with_data() == needed


def test_old_versions_go_from_each_kind_of_store(archive_url):
    writer = Writer(archive_url, keep=1, grace=0)
    for version, is_delta in enumerate([False, True, False, True], 1):
        writer.store(version, is_delta)
    assert Inventory.of(writer.objects).versions == writer.with_data() == [3, 4]
    assert Inventory.of(writer.objects).idle_s() is not None
    writer.keeper.release()
    assert Inventory.of(writer.objects).idle_s() is None


def test_the_grace_counts_from_the_removal_and_across_writers(tmp_path):
    def age(pattern):
        for path in tmp_path.glob(pattern):
            os.utime(path, (time.time() - 901,) * 2)

    writer = Writer(tmp_path, keep=1)
    writer.store(1)
    age("data/*/*")
    writer.store(2)
    writer.store(3)
    assert (stored.versions(tmp_path), writer.with_data()) == ([3], [1, 2, 3])
    age("data/000000000001-*/*")
    Writer(tmp_path, keep=1).store(4)
    assert writer.with_data() == [2, 3, 4]


def test_objects_that_are_not_the_archives_stay(tmp_path):
    others = [tmp_path / name for name in ("notes.txt", "versions/1.json", "data/train/part-0")]
    for path in others:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.touch()
    writer = Writer(tmp_path, keep=1, grace=0)
    writer.store(1), writer.store(2)
    assert writer.with_data() == [2] and all(path.exists() for path in others)


def test_nothing_goes_while_a_kept_manifest_cannot_be_read(tmp_path):
    writer = Writer(tmp_path)
    writer.store(1), writer.store(2, is_delta=True)
    (tmp_path / "versions/000000000002.json").write_text("{")
    successor = Writer(tmp_path, keep=2, grace=0)
    with pytest.raises(ArchiveError, match="is damaged"):
        successor.store(3)
    assert stored.versions(tmp_path) == [1, 2, 3]
    successor.store(4)
    assert stored.versions(tmp_path) == [3, 4]


def test_a_version_that_is_not_whole_is_not_committed(tmp_path):
    writer = Writer(tmp_path)
    writer.store(1)
    delta, full = writer.upload(2, is_delta=True), writer.upload(3)
    (tmp_path / full.key(full.files[0])).unlink()
    with pytest.raises(Unfit, match="all ranks see the same archive"):
        writer.keeper.commit(full)
    (tmp_path / "versions/000000000001.json").unlink()
    with pytest.raises(Unfit, match="version 1 has gone"):
        writer.keeper.commit(delta)
    assert not stored.versions(tmp_path)


def test_a_superseded_writer_removes_nothing(tmp_path):
    old, new = Writer(tmp_path, keep=1, grace=0), Writer(tmp_path)
    new.store(1), new.store(2)
    with pytest.raises(Superseded):
        old.keeper.sweep(3)
    assert stored.versions(tmp_path) == [1, 2]


@pytest.mark.parametrize(
    "settings",
    [{"keep": 0}, {"keep": True}, {"full_every": 0}, {"full_every": 1025}, {"grace": -1}, {"grace": float("nan")}],
)
def test_bad_settings_are_named(settings):
    with pytest.raises(ValueError, match=f"^{next(iter(settings))} is .*; give"):
        Archive("archive", **settings)

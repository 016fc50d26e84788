"""`Receiver(archive=...)`: the disk and object storage, and the order of the tiers."""

import logging
import os
import shutil
from pathlib import Path

import pytest
import torch

import weightsync as ws
from tests import fp8_shards, stored
from tests.channels import (
    BRIEF_S,
    MODES,
    PATIENCE_S,
    SHORT_S,
    Channel,
    assert_blank,
    assert_serves,
    blank,
    deliver,
    eventually,
    split,
    together,
    train,
    trained,
)
from tests.channels import channel as channel
from tests.rollout.loading.rig import Uploader, counter, loads, spoil
from weightsync.archive.fetcher import Fetcher
from weightsync.archive.objects import Objects
from weightsync.channel import station
from weightsync.protocol import loads as searching


@pytest.fixture(autouse=True)
def _prompt(monkeypatch):
    monkeypatch.setattr(searching, "MAX_PAUSE_S", 0.05)
    monkeypatch.setattr(station, "UPKEEP_S", 0.0)


def cached_files():
    return Path(os.environ["WEIGHTSYNC_CACHE"]).rglob("*.safetensors")


def stored_files(folder, version):
    return folder.glob(f"data/{version:012d}-*/*.safetensors")


def failure(receiver, version, words):
    """The first error of a brief wait that has those words."""

    def attempt():
        with pytest.raises(ws.WeightSyncError) as raised:
            receiver.swap(version, timeout=BRIEF_S)
        return words in str(raised.value) and str(raised.value)

    return eventually(attempt)


@pytest.mark.parametrize("mode", MODES)
def test_a_lone_rank_with_neither_a_store_nor_ray_starts_from_the_archive_and_follows_it(archive_url, mode):
    uploader, served = Uploader(archive_url).store(1, 2), blank(dtype=torch.bfloat16)
    with ws.Receiver(served, archive=archive_url, mode=mode) as receiver:
        assert (receiver.swap(1), receiver.step) == (2, 20)
        assert_serves(served, 2, torch.float32)
        uploader.store(3)
        assert (receiver.swap(3), receiver.step) == (3, 30)
        assert_serves(served, 3, torch.float32)


def test_it_may_start_before_the_archive_has_a_version(channel, tmp_path):
    served = blank()
    receiver = channel.receiver(served, archive=tmp_path / "later")
    assert "storage: no version" in failure(receiver, 1, "storage: ")
    Uploader(tmp_path / "later").store(1)
    assert receiver.swap(1) == 1
    assert_serves(served, 1)


@pytest.mark.parametrize("mode", MODES)
def test_the_ranks_of_a_replica_agree_on_each_version_while_a_trainer_stores_deltas(channel, tmp_path, mode):
    shapes = {"embed": (300, 70), "proj": (6, 9)}
    source, served, history = trained(1, shapes), split(blank(shapes), 3, -1), {}
    replica = channel.replica("far", served, archive=tmp_path, mode=mode)
    with Channel() as elsewhere:
        sender = elsewhere.sender(source, archive=tmp_path, min_replicas=0)
        for step in range(6):
            source["embed"][step, ::7] += 1
            history[sender.sync().version] = {name: tensor.clone() for name, tensor in source.items()}
            if step % 2:
                version = replica.swap(replica[0].version + 1)
                for ours, theirs in zip(served, split(history[version], 3, -1), strict=True):
                    assert all(torch.equal(a.tensor, b.tensor) for a, b in zip(ours, theirs, strict=True))
            eventually(lambda: len(history) in stored.versions(tmp_path))
    assert stored.manifest(tmp_path, 6)["bases"] and replica.swap(6) == 6


@pytest.mark.parametrize("mode", MODES)
def test_the_next_version_is_fetched_before_swap_is_called(channel, tmp_path, mode):
    uploader, served = Uploader(tmp_path).store(1), blank()
    receiver = channel.receiver(served, archive=tmp_path, mode=mode)
    receiver.swap(1)
    uploader.store(2)
    assert receiver.wait(2) == 2
    assert_serves(served, 1)
    for path in stored_files(tmp_path, 2):
        path.unlink()
    assert receiver.swap(2) == 2
    assert_serves(served, 2)


@pytest.mark.parametrize("mode", MODES)
def test_fp8_from_the_archive_is_what_a_trainer_would_send(channel, tmp_path, mode):
    shapes = {"w": (32, 24), "experts": (3, 16, 16)}
    tensors, ranks = fp8_shards.weights(1, shapes), fp8_shards.by_rows(2, shapes, block=(4, 8))
    with Channel() as elsewhere:
        elsewhere.sender(tensors, archive=tmp_path, min_replicas=0).sync()
    assert channel.replica("fp8", ranks, archive=tmp_path, mode=mode).swap(1) == 1
    for shards in ranks:
        fp8_shards.assert_holds(shards, tensors)


@pytest.mark.parametrize("mode", MODES)
def test_it_goes_back_to_a_trainer_that_appears_and_then_leaves_the_archive_alone(channel, tmp_path, mode, monkeypatch):
    Uploader(tmp_path).store(1, 2)
    source, served = trained(3), blank()
    receiver = channel.receiver(served, archive=tmp_path, mode=mode)
    assert receiver.swap(1) == 2

    sender = channel.sender(source)
    assert deliver(sender, receiver).version == 3
    assert_serves(served, 3)
    eventually(lambda: not receiver._station.node.machines[-1]._search._is_finding)
    listings = []
    monkeypatch.setattr(Objects, "list", lambda *arguments: listings.append(arguments) or [])
    for seed in range(4, 8):
        train(source, seed)
        deliver(sender, receiver)
        assert_serves(served, seed)
    with pytest.raises(ws.SyncTimeout):
        receiver.swap(8, timeout=3 * BRIEF_S)
    assert not listings


def test_it_goes_on_with_the_archive_when_its_trainer_has_finished(channel, tmp_path):
    served = blank()
    receiver = channel.receiver(served, archive=tmp_path)
    with channel.sender(trained(1), archive=tmp_path) as sender:
        deliver(sender, receiver)
    with pytest.raises(ws.ChannelClosed):
        receiver.swap(2)
    Uploader(tmp_path).store(2)
    eventually(lambda: receiver.swap() == 2)
    assert_serves(served, 2)


def test_the_tiers_are_tried_fastest_first_and_counted(channel, tmp_path, monkeypatch):
    Uploader(tmp_path / "archive").store(1)
    tiers = "disk", "peers", "storage"
    grown = {
        (tier, result): counter("loads_total", tier=tier, result=result) for tier in tiers for result in ("hit", "miss")
    }

    timed = [counter("load_seconds_count", tier=tier) for tier in tiers]
    loaded = [counter("loaded_bytes_total", tier=tier) for tier in tiers]

    def start(name):
        served = blank()
        assert channel.receiver(served, replica=name, archive=tmp_path / "archive").swap(1) == 1
        assert_serves(served, 1)
        return loads(channel, name)

    assert start("first") == [(1, "storage")]
    assert start("neighbour") == [(1, "disk")]
    monkeypatch.setenv("WEIGHTSYNC_CACHE", str(tmp_path / "another host"))
    assert start("stranger") == [(1, "peers")]
    assert [(grown[tier, "hit"](), grown[tier, "miss"]()) for tier in tiers] == [(1, 2), (1, 1), (1, 0)]
    assert [count() for count in timed] == [1, 1, 1]
    assert [nbytes() for nbytes in loaded] == [sum(each.nbytes for each in blank().values())] * 3


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("next_tier", ["peers", "storage"])
def test_a_corrupt_file_on_the_disk_leads_to_the_next_tier(channel, tmp_path, next_tier, mode):
    Uploader(tmp_path).store(1)
    first, served = channel.receiver(blank(), archive=tmp_path), blank()
    first.swap(1)
    if next_tier == "storage":
        first.close()
    spoil(cached_files())
    failures = counter("loads_total", tier="disk", result="failed")
    assert channel.receiver(served, replica="new", archive=tmp_path, mode=mode).swap(1) == 1
    assert_serves(served, 1)
    assert (loads(channel, "new"), failures()) == ([(1, next_tier)], 1)


def test_a_truncated_file_on_the_disk_leads_to_the_next_tier_which_mends_it(channel, tmp_path):
    Uploader(tmp_path).store(1)
    for name, tier in {"first": "storage", "second": "storage", "third": "disk"}.items():
        with channel.receiver(served := blank(), replica=name, archive=tmp_path) as receiver:
            assert (receiver.swap(1), loads(channel, name)) == (1, [(1, tier)])
        assert_serves(served, 1)
        if name == "first":
            spoil(cached_files(), "truncated")


@pytest.mark.parametrize("how", ["flipped", "truncated"])
@pytest.mark.parametrize("mode", MODES)
def test_a_corrupt_version_is_never_served_and_the_one_before_it_is(channel, tmp_path, mode, how, caplog):
    uploader, served = Uploader(tmp_path).store(1, 2), split(blank(), 2)
    spoil(stored_files(tmp_path, 2), how)
    replica = channel.replica("new", served, archive=tmp_path, mode=mode)
    assert replica.swap(1) == 1
    assert_serves(served, 1)
    [warning] = [each.getMessage() for each in caplog.records if each.levelno >= logging.WARNING]
    assert warning.startswith("version 2 could not be loaded from storage")
    uploader.store(3)
    assert replica.swap(3) == 3
    assert_serves(served, 3)


def test_an_archive_of_another_model_changes_nothing_and_the_error_says_why(channel, tmp_path):
    Uploader(tmp_path, {"embed": (11, 6)}).store(1)
    served = blank()
    assert "proj" in failure(channel.receiver(served, archive=tmp_path), 1, "storage: version 1 failed")
    assert_blank(served)


def test_a_wait_without_a_timeout_ends_when_no_tier_has_the_version(tmp_path):
    Uploader(tmp_path).store(1)
    with ws.Receiver(blank(), archive=tmp_path, timeout=SHORT_S) as receiver:
        assert receiver.swap(1) == 1
        with pytest.raises(ws.SyncTimeout, match=r"no trainer has appeared.*storage: its newest is version 1"):
            receiver.swap(2)


def test_a_replica_starts_from_the_disk_or_a_peer_while_the_store_is_dead(channel, s3, tmp_path, monkeypatch):
    Uploader(s3.url).store(1)
    with ws.Receiver(blank(), archive=s3.url) as receiver:
        receiver.swap(1)
    s3.kill()
    for name, tier in {"neighbour": "disk", "stranger": "peers"}.items():
        served = blank()
        assert channel.receiver(served, replica=name, archive=s3.url).swap(1) == 1
        assert_serves(served, 1)
        assert loads(channel, name) == [(1, tier)]
        monkeypatch.setenv("WEIGHTSYNC_CACHE", str(tmp_path / "another host"))


@pytest.mark.slow
def test_a_load_that_the_stores_death_breaks_off_changes_nothing_and_ends_when_that_is_back(s3, monkeypatch):
    uploader, served, feed, kills = Uploader(s3.url).store(1), blank(), Fetcher.feed, []

    def kill_and_feed(self, *rest):
        if not kills:
            kills.append(s3.kill())
        return feed(self, *rest)

    with ws.Receiver(served, archive=s3.url) as receiver:
        receiver.swap(1)
        monkeypatch.setattr(Fetcher, "feed", kill_and_feed)
        uploader.store(2)
        eventually(lambda: kills)
        with pytest.raises(ws.SyncTimeout, match="storage"):
            receiver.swap(2, timeout=SHORT_S)
        assert receiver.swap() == 1
        assert_serves(served, 1)
        s3.start()
        assert receiver.swap(2, timeout=PATIENCE_S) == 2
    assert_serves(served, 2)


def test_an_earlier_runs_version_on_the_disk_does_not_hide_the_trainers_on_a_peer(channel, tmp_path):
    Uploader(tmp_path).store(1, 2)
    with ws.Receiver(blank(), archive=tmp_path) as receiver:
        assert receiver.swap(1) == 2
    deliver(channel.sender(trained(3)), channel.receiver(blank()))
    served = blank()
    assert channel.receiver(served, archive=tmp_path).swap(1) == 1
    assert_serves(served, 3)


def warnings(caplog):
    return [each.getMessage() for each in caplog.records if each.levelno >= logging.WARNING]


def test_versions_that_fail_in_turn_get_one_warning_each(channel, tmp_path, caplog):
    Uploader(tmp_path, {"embed": (11, 6)}).store(1, 2)
    failures = counter("loads_total", tier="storage", result="failed")
    channel.receiver(blank(), archive=tmp_path)
    eventually(lambda: failures() >= 6)
    assert [each[:9] for each in warnings(caplog)] == ["version 2", "version 1"]


@pytest.mark.parametrize("is_cached", [True, False])
def test_a_follower_says_that_its_store_refuses_it(s3, monkeypatch, caplog, is_cached):
    uploader = Uploader(s3.url).store(1)
    if is_cached:
        with ws.Receiver(blank(), archive=s3.url) as receiver:
            receiver.swap(1)
    uploader.store(2)
    caplog.clear()
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "a-wrong-secret")
    with ws.Receiver(blank(), archive=s3.url) as receiver:
        assert not is_cached or receiver.swap(1) == 1
        assert "its newest is" not in failure(receiver, 2, "access was refused")
        [warning] = warnings(caplog)
    assert s3.url in warning and "a-wrong-secret" not in warning


def test_a_follower_says_that_its_archive_was_begun_anew(tmp_path, caplog):
    archive, served = tmp_path / "archive", blank()
    Uploader(archive).store(1, 2)
    with ws.Receiver(served, archive=archive) as receiver:
        assert receiver.swap(1) == 2
        shutil.rmtree(archive)
        Uploader(archive).store(3)
        eventually(lambda: any("begun anew" in each for each in warnings(caplog)))
        assert receiver.swap() == 2
        assert_serves(served, 2)
    with ws.Receiver(served, archive=archive) as receiver:
        assert receiver.swap(1) == 1
        assert_serves(served, 3)


def test_all_ranks_must_have_an_archive_or_none(channel, tmp_path):
    options = {"replica": "a", "world_size": 2}
    first, second = split(blank(), 2)
    calls = [
        lambda: channel.receiver(first, rank=0, archive=tmp_path, **options),
        lambda: channel.receiver(second, rank=1, **options),
    ]
    for future in together(calls):
        with pytest.raises(ValueError, match="and archive=, but rank 1 has"):
            future.result()

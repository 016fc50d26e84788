"""An archive that is damaged, and a store that dies or refuses."""

import itertools
import logging
import os
import socket
import threading
import traceback

import pytest

import weightsync as ws
from tests.archives import NBYTES, Rank, store, weights
from tests.channels import eventually
from weightsync import ArchiveError
from weightsync.archive import cache, reader, windows
from weightsync.archive.format import manifest_key
from weightsync.archive.heads import PIECE_BYTES
from weightsync.archive.objects import Objects
from weightsync.archive.parallel import Stopped

DAMAGES = {
    "head": lambda data: data[:20] + b"?" + data[21:],
    "body": lambda data: data[:-9] + bytes([data[-9] ^ 1]) + data[-8:],
    "short by a byte": lambda data: data[:-1],
    "short by half": lambda data: data[: len(data) // 2],
    "empty": lambda data: b"",
}


@pytest.mark.parametrize("damage", DAMAGES)
@pytest.mark.parametrize("version", [1, 2])
def test_a_damaged_file_is_named_and_leaves_nothing_wrong_in_the_cache(archive_url, version, damage):
    history, objects, rank = store(archive_url, 3), Objects(archive_url), Rank(archive_url)
    manifest = rank.reader.record(version).manifest
    sound = objects.get(key := manifest.key(*manifest.files))
    objects.put(key, DAMAGES[damage](sound))
    with pytest.raises(ArchiveError, match=f"{key}.* (damaged|truncated)"):
        rank.load(3)
    assert not rank.has(3)
    objects.put(key, sound)
    rank.load(3)
    rank.assert_holds(history[3])


@pytest.mark.parametrize("text", [b"", b'{"format": 1, "vers', b"[]"])
def test_the_newest_is_the_last_whose_manifests_are_sound(tmp_path, text):
    store(tmp_path, 3)
    (tmp_path / manifest_key(2)).write_bytes(text)
    rank = Rank(tmp_path)
    assert rank.reader.newest().version == 1
    with pytest.raises(ArchiveError, match=f"{manifest_key(2)} is damaged"):
        rank.load(3)


def test_a_newer_format_is_refused_by_name_and_not_passed_over(tmp_path):
    store(tmp_path)
    rank, refusal = Rank(tmp_path), "has format 2, and this release reads format 1; upgrade"
    (tmp_path / manifest_key(2)).write_bytes(b'{"format": 2, "files": "of another kind"}')
    for ask in rank.reader.newest, lambda: rank.reader.record(2):
        with pytest.raises(ArchiveError, match=refusal):
            ask()
    rank.load(1)
    assert rank.reader.newest().version == 1  # From the cache, and with the reason, which a follower logs.
    assert eventually(lambda: refusal in rank.reader.fault)


def test_the_cache_of_another_format_is_not_read(tmp_path, monkeypatch):
    store(tmp_path)
    Rank(tmp_path).load(1)
    monkeypatch.setattr(cache, "FORMAT", cache.FORMAT + 1)
    assert Rank(tmp_path).load(1) == (0, NBYTES)


def test_a_stopped_load_writes_nothing_when_its_download_arrives(tmp_path, monkeypatch):
    store(tmp_path)
    rank, stop, go, get_range, late = Rank(tmp_path), threading.Event(), threading.Event(), Objects.get_range, []

    def stall(objects, key, start, end):
        if start:
            late.append(threading.current_thread())
            stop.set()
            assert go.wait(60)
        return get_range(objects, key, start, end)

    monkeypatch.setattr(Objects, "get_range", stall)
    with pytest.raises(Stopped):
        rank.load(1, stop)
    go.set()
    late[0].join(60)
    assert not any(shard.tensor.any() for shard in rank.shards)


def secrets_in(text):
    return [name for name in ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY") if os.environ[name] in text]


def test_a_load_that_the_servers_death_ends_goes_on_where_it_was(s3, monkeypatch):
    monkeypatch.setattr(windows, "WINDOW_BYTES", PIECE_BYTES)
    monkeypatch.setattr(reader, "REMOTE_WIDTH", 3)
    history, get_range, calls = store(s3.url), Objects.get_range, itertools.count()

    def deadly(*arguments):
        if next(calls) == 8:  # The other two threads are in their requests.
            os.kill(s3.pid, 9)
        return get_range(*arguments)

    rank = Rank(s3.url, patience_s=2)
    monkeypatch.setattr(Objects, "get_range", deadly)
    try:
        with pytest.raises(ArchiveError, match="check that the store can be reached") as caught:
            rank.load(1)
    finally:
        s3.kill()
    assert not secrets_in("".join(traceback.format_exception(caught.value)))
    s3.start()
    rank = Rank(s3.url)
    disk_bytes, remote_bytes = rank.load(1)
    rank.assert_holds(history[1])
    assert disk_bytes > 0 and disk_bytes + remote_bytes == NBYTES


def test_credentials_reach_no_log_no_error_and_no_file(s3, monkeypatch, cache_folder, caplog, capfd):
    caplog.set_level(logging.DEBUG)
    store(s3.url, 2)
    with ws.Receiver(weights(), archive=s3.url, follow=False) as receiver:
        receiver.swap(version=1)
    assert not secrets_in("".join(path.read_text("latin-1") for path in cache_folder.iterdir()))
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "a-wrong-secret")
    errors = ""
    with ws.Receiver(weights(), archive=s3.url, follow=False) as receiver:
        for timeout in (1, 5, 60):
            if "access was refused" not in errors:
                with pytest.raises(ws.SyncTimeout) as caught:
                    receiver.swap(version=2, timeout=timeout)
                errors += "".join(traceback.format_exception(caught.value))
    assert "access was refused" in errors
    assert not secrets_in("".join([errors, caplog.text, *capfd.readouterr()]))


@pytest.mark.parametrize("method", ["list", "get", "get_range"])
def test_an_error_that_is_no_exception_reaches_the_caller(tmp_path, monkeypatch, method):
    class Panic(BaseException):
        pass

    def panic(*_):
        raise Panic

    store(tmp_path)
    rank = Rank(tmp_path)
    monkeypatch.setattr(Objects, method, panic)
    with pytest.raises(Panic):
        rank.reader.load(rank.reader.newest(), rank.memory)


def test_the_cache_does_not_answer_for_a_bucket_of_that_name_on_another_server(s3, monkeypatch):
    store(s3.url)
    Rank(s3.url).load(1)
    with socket.create_server(("127.0.0.1", 0)) as silent, monkeypatch.context() as elsewhere:
        elsewhere.setenv("AWS_ENDPOINT_URL", f"http://127.0.0.1:{silent.getsockname()[1]}")
        with pytest.raises(ArchiveError, match="can be reached"):
            Rank(s3.url, patience_s=0.1).reader.newest()
    assert Rank(s3.url).has(1)

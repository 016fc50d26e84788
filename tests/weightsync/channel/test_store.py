"""Each kind of store carries a channel."""

import ctypes
import socket

import pytest
import torch
import torch.distributed as dist

import weightsync as ws
from tests.channels import (
    BRIEF_S,
    PATIENCE_S,
    SHORT_S,
    Channel,
    assert_serves,
    blank,
    deliver,
    in_background,
    split,
    train,
    trained,
)
from weightsync.channel.store import open_store, serve


@pytest.fixture(params=["HashStore", "FileStore", "TCPStore", "PrefixStore", "address", "name and port", "Ray"])
def store(request, tmp_path):
    server = serve("127.0.0.1", 0)
    match request.param:
        case "HashStore":
            yield dist.HashStore()
        case "FileStore":
            yield dist.FileStore(str(tmp_path / "store"))
        case "TCPStore":
            yield dist.TCPStore("127.0.0.1", server.port)
        case "PrefixStore":
            yield dist.PrefixStore("job", server)
        case "address":
            yield f"127.0.0.1:{server.port}"
        case "name and port":
            yield f"localhost:{server.port}"
        case "Ray":
            request.getfixturevalue("ray_namespace")
            yield None


def test_a_store_keeps_the_contract_and_carries_a_channel(store):
    opened = open_store(store, PATIENCE_S)
    assert (opened.get("key"), opened.compare_set("key", b"old", b"new"), opened.get("key")) == (None, b"old", None)
    assert (opened.compare_set("key", b"", b"\xff\0"), opened.compare_set("key", b"", b"2")) == (b"\xff\0", b"\xff\0")
    opened.delete("key")
    opened.delete("key")
    assert (opened.get("key"), opened.local_host()) == (None, "127.0.0.1")

    with Channel(store=store) as channel:
        source, served = split(trained(0), 2), split(blank(), 2, dim=-1)
        replica = channel.replica("a", served)
        for version in (1, 2):
            train(source, version)
            assert deliver(channel.trainers(source), replica)[0].version == version
            assert_serves(served, version)


@pytest.fixture
def reserved():
    """A port of our own, on which nothing listens."""
    with socket.socket() as holder:
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        holder.bind(("127.0.0.1", 0))
        yield holder.getsockname()[1]


@pytest.mark.parametrize("end", [ws.Sender, ws.Receiver])
def test_a_missing_store_is_named_with_the_command_that_starts_one(end, reserved, capfd):
    with pytest.raises(ws.SyncTimeout, match=f"weightsync serve --host 127.0.0.1 --port {reserved}"):
        end(blank(), store=f"127.0.0.1:{reserved}", timeout=SHORT_S)
    assert capfd.readouterr() == ("", "")


def test_a_store_may_start_after_its_users(reserved):
    with Channel(store=f"127.0.0.1:{reserved}") as channel:
        receiver = in_background(channel.receiver, served := blank())
        with pytest.raises(TimeoutError):
            receiver.result(BRIEF_S)
        server = serve("127.0.0.1", reserved)
        deliver(channel.sender(trained(1), store=server), receiver.result(PATIENCE_S))
        assert_serves(served, 1)


@pytest.mark.parametrize(("roster", "message"), [("junk", "cannot read"), ('{"protocol": 99}', "speaks protocol 99")])
def test_a_roster_that_this_release_did_not_write_is_refused(roster, message):
    store = dist.HashStore()
    store.set("weightsync/default/roster", roster)
    with pytest.raises(ws.WeightSyncError, match=message):
        ws.Sender(blank(), store=store)


def test_the_level_of_torchs_log_is_raised_only_while_a_tcp_store_is_made():
    """Its warning comes once in a process, and only without DNS, so `test_station.py` looks for that in a new one."""
    level = ctypes.c_int.in_dll(ctypes.CDLL(torch._C.__file__), "FLAGS_caffe2_log_level")
    before = level.value
    server = serve("127.0.0.1", 0)
    assert open_store(f"127.0.0.1:{server.port}", PATIENCE_S).get("key") is None
    assert level.value == before

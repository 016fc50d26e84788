"""`weightsync status`, on live channels."""

import json
import socket
import time
from types import SimpleNamespace

import pytest

import weightsync as ws
from tests.channels import Channel, blank, break_write, deliver, eventually, split, trained
from tests.rollout.loading.rig import Uploader
from weightsync.channel import station, status
from weightsync.channel.directory import Directory
from weightsync.channel.store import open_store, serve
from weightsync.cli import main


@pytest.fixture
def server():
    return serve("127.0.0.1", 0)


@pytest.fixture
def channel(server, monkeypatch):
    monkeypatch.setattr(station, "UPKEEP_S", 0.0)
    with Channel(store=f"127.0.0.1:{server.port}", transport="shm") as opened:
        yield opened


@pytest.fixture
def run(capsys):
    def run(*arguments):
        with pytest.raises(SystemExit) as exited:
            main(["status", *arguments])
        return exited.value.code, *capsys.readouterr()

    return run


@pytest.fixture
def show(run, channel):
    def show(*flags):
        code, out, err = run("--channel", "policy", "--store", channel.options["store"], *flags)
        assert (code, err) == (0, "")
        return json.loads(out) if flags else out

    return show


def columns(report, *keys):
    return {name: [replica[key] for key in keys] for name, replica in report["replicas"].items()}


def test_it_shows_what_each_replica_holds_and_serves(channel, show):
    trainers = channel.trainers(split(trained(1), 2))
    fresh, stale = channel.replica("fresh", split(blank(), 3)), channel.receiver(blank(), replica="stale")
    deliver(trainers, fresh, stale)
    deliver(trainers, fresh, step=40)

    expected = {"fresh": [3, 2, 2, 0, 40, "shm"], "stale": [1, 2, 1, 1, None, "shm"]}
    eventually(lambda: columns(show("--json"), "ranks", "holds", "serves", "lag", "step", "transport") == expected)
    eventually(lambda: "2 ranks, at 127.0.0.1, sent version 2 (step 40)" in show())
    heading, *_, last = show().splitlines()
    assert heading == "Channel 'policy': version 2, 2 replicas"
    assert last.split() == ["stale", "live", "127.0.0.1", "1", "2", "1", "1", "shm"]


def test_it_shows_which_tier_served_each_load_and_the_hit_rates(channel, show, tmp_path):
    Uploader(tmp_path).store(1, 2)
    pinned = channel.receiver(blank(), replica="eval", archive=tmp_path, follow=False)
    for version in 1, 2, 1:
        pinned.swap(version=version)
    channel.receiver(blank(), replica="late", follow=False).swap(version=1)

    eventually(lambda: "Hits: disk 1 of 3 (33%), peers 1 of 3 (33%), storage 2 of 2 (100%)" in show())
    text, report = " ".join(show().split()), show("--json")
    assert "eval live, pinned" in text and "Replica 'late' loaded version 1 from peers in " in text
    loads = [(each["version"], each["tier"]) for each in report["replicas"]["eval"]["loads"]]
    assert loads == [(1, "storage"), (2, "storage"), (1, "disk")]
    assert report["tiers"]["storage"] == {"hits": 2, "misses": 0, "failures": 0, "hit_rate": 1.0}


def test_the_last_errors_outlive_a_recovery(channel, show, monkeypatch):
    sender, receiver = channel.sender(trained(1)), channel.receiver(blank(), replica="a")
    break_write(monkeypatch, 1)
    with pytest.raises(ws.TransportError):
        sender.sync()
    deliver(sender, receiver)
    eventually(lambda: show("--json")["trainers"]["version"] == 2)
    text = " ".join(show().split())
    assert "Last error of the trainers, at version 1: version 1 reached 0 replicas" in text
    assert "Last error of replica 'a', at version 1: trainer rank 0 could not write: the link broke" in text


@pytest.mark.parametrize(("later_s", "state"), [(30, "silent"), (3600, "gone")])
def test_a_group_that_stops_posting_is_silent_and_then_gone(channel, show, monkeypatch, later_s, state):
    with pytest.raises(ZeroDivisionError), channel.sender(trained(1)):
        raise ZeroDivisionError
    monkeypatch.setattr(status, "time", SimpleNamespace(time=lambda: time.time() + later_s))
    assert show("--json")["trainers"]["state"] == state
    assert f"Trainers: {state} for " in show()


def test_trainers_that_closed_have_finished(channel, show):
    channel.receiver(blank())
    assert "Trainers: none has joined" in show()
    with channel.sender(trained(1)) as sender:
        sender.sync()
    trainers = show("--json")["trainers"]
    assert (trainers["state"], trainers["version"]) == ("finished", 1)


def test_a_replica_that_leaves_or_is_replaced_leaves_no_post(channel, server):
    directory = Directory(open_store(server, 10), "policy")

    def join():
        receiver = channel.receiver(blank(), replica="a")
        key = f"weightsync/policy/status/{directory.roster().replicas['a'].lead.key}"
        eventually(lambda: server.check([key]))
        return receiver, key

    (old, replaced), (new, withdrawn) = join(), join()
    old.close(), new.close()
    assert not server.check([replaced]) and not server.check([withdrawn])


def test_an_unknown_channel_is_named(run, server):
    code, _, err = run("--channel", "polcy", "--store", f"127.0.0.1:{server.port}")
    assert (code, "there is no channel 'polcy'" in err) == (1, True)


def test_a_store_that_is_not_there_is_named(run):
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{unused.getsockname()[1]}"
        code, _, err = run("--store", address)
    assert (code, f"the store at {address} does not answer" in err) == (1, True)


@pytest.mark.parametrize("flags", ["", "--store a:1 --namespace rl", "--store nowhere"])
def test_flags_that_name_no_one_store_are_bad_usage(run, flags):
    code, _, err = run(*flags.split())
    assert (code, "host:port" in err) == (2, True)

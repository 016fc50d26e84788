"""What a user is told, and when, while the other side, another rank or the store is not there."""

import socket
import time

import pytest

import weightsync as ws
from tests.channels import PATIENCE_S, blank, eventually, in_background, trained
from tests.channels import channel as channel
from weightsync.channel import directory, long_wait, station
from weightsync.channel.status import live_status

OTHERS = "; the store also has channel 'policy'"


@pytest.fixture(autouse=True)
def _every_wait_is_long(monkeypatch):
    monkeypatch.setattr(long_wait, "LONG_WAIT_S", 0)
    monkeypatch.setattr(station, "UPKEEP_S", 0)
    monkeypatch.setattr(station, "MAX_TICK_S", 0.01)


def only_warning(caplog):
    eventually(lambda: caplog.messages)
    time.sleep(0.1)  # For a second one.
    [message] = caplog.messages
    return message


def test_a_replica_on_a_mistyped_channel_says_so_once_and_names_the_others(channel, caplog):
    channel.sender(trained(1))
    receiver = channel.receiver(blank(), channel="polcy", replica="a")
    waits = "replica 'a' on channel 'polcy' is still waiting for its first version"
    assert only_warning(caplog) == f"{waits}: no trainer has appeared{OTHERS}"
    for method in receiver.swap, receiver.wait:
        with pytest.raises(ws.SyncTimeout, match=f"no trainer has appeared on channel 'polcy'.*{OTHERS}"):
            method(1, timeout=0)


def test_trainers_that_have_yet_to_sync_are_mentioned_only_to_a_call_that_waits(channel, caplog, monkeypatch):
    monkeypatch.setattr(long_wait, "LONG_WAIT_S", PATIENCE_S)
    sender, receiver = channel.sender(trained(1)), channel.receiver(blank())
    eventually(lambda: not receiver._lead.is_alone)
    monkeypatch.setattr(long_wait, "LONG_WAIT_S", 0)
    time.sleep(0.1)
    assert not caplog.messages
    swap = in_background(receiver.swap, 1)
    assert only_warning(caplog).endswith("it comes with their next sync()")
    assert sender.sync().version == swap.result(PATIENCE_S)


def test_a_constructor_says_which_ranks_it_waits_for(channel, caplog):
    first = in_background(channel.sender, trained(1), rank=0, world_size=2)
    assert only_warning(caplog) == "the trainer group on channel 'policy' is still waiting: rank 1 of 2 did not join"
    channel.sender(trained(1), rank=1, world_size=2)
    first.result(PATIENCE_S)


def test_a_constructor_says_that_its_store_is_not_there(channel, caplog):
    with socket.socket() as holder:
        holder.bind(("127.0.0.1", 0))
        with pytest.raises(ws.SyncTimeout):
            channel.receiver(blank(), store=f"127.0.0.1:{holder.getsockname()[1]}", timeout=0.5)
    assert "is still waiting: the store at 127.0.0.1" in only_warning(caplog)


def test_the_store_remembers_only_the_latest_channels(channel, monkeypatch):
    monkeypatch.setattr(directory, "MAX_LISTED_CHANNELS", 2)
    for name in "first", "a b/c", "é", "é":
        channel.sender(trained(1), channel=name).close()
    with pytest.raises(ws.WeightSyncError, match=r"no channel 'other'.*also has channels 'a b/c', 'é'$"):
        live_status(channel.options["store"], "other")

"""A fault that passes leaves nothing wrong behind."""

import threading
from functools import partial

import pytest

import weightsync as ws
from tests.channels import (
    PATIENCE_S,
    SHORT_S,
    assert_serves,
    blank,
    break_write,
    eventually,
    split,
    together,
    train,
    trained,
)
from tests.channels import channel as channel
from weightsync.channel.store import StoreDown
from weightsync.protocol import trainer_lead
from weightsync.rollout import modes


def down(_call):
    raise StoreDown("the store is down")


def test_an_error_that_only_one_rank_raises_does_not_leave_it_a_sync_behind(channel, monkeypatch):
    source, served = split(trained(0), 2), blank()
    trainers, receiver = channel.trainers(source), channel.receiver(served)
    break_write(monkeypatch, 1)
    failing = [sender.sync_async() for sender in trainers]
    assert isinstance(failing[0].exception(PATIENCE_S), ws.TransportError)  # Rank 1 does not read its own.

    train(source, 1)
    first, second = (future.exception() for future in trainers.attempt("sync"))
    assert "trainer rank 1" in str(first)
    assert "the link broke" in str(second)
    for seed in (2, 3):
        train(source, seed)
        receiver.swap(trainers.sync()[0].version)
        assert_serves(served, seed)


def test_ranks_at_different_steps_send_nothing(channel):
    trainers, receiver = channel.trainers(split(trained(0), 2)), channel.receiver(blank())
    for future in together(partial(sender.sync, step) for step, sender in enumerate(trainers, 7)):
        with pytest.raises(ws.PlanError, match="at steps 7 and 8"):
            future.result()
    assert receiver.swap() == 0
    assert receiver.swap(trainers.sync(9)[0].version) == 1


@pytest.mark.parametrize("mode", ["flip", "copy"])
def test_a_replica_that_could_not_replace_its_spare_comes_back_when_there_is_memory(channel, monkeypatch, mode):
    def no_memory():
        raise ws.TransportError("no memory just now")

    served = blank()
    sender, receiver = channel.sender(trained(1), min_replicas=0), channel.receiver(served, replica="r", mode=mode)
    with monkeypatch.context() as patch:
        patch.setattr(modes, "_advising_inplace", no_memory)
        break_write(patch, 1)
        eventually(lambda: "no memory just now" in sender.sync().failed["r"])
    eventually(lambda: sender.sync().delivered)
    receiver.swap()
    assert_serves(served, 1)


def test_a_replica_that_pauses_while_the_store_is_down_comes_back(channel, monkeypatch):
    sender = channel.sender(trained(1), min_replicas=0, timeout=SHORT_S)
    receiver = channel.receiver(blank(), replica="r")
    eventually(lambda: sender.sync().delivered)
    monkeypatch.setattr(sender._station.directory.store, "_call", down)
    with receiver._station.lock:
        eventually(lambda: "silent" in sender.sync().failed["r"])
    assert eventually(lambda: sender.sync().delivered) == ("r",)


def test_a_replica_that_registers_again_while_it_is_being_evicted_can_be_planned(channel, monkeypatch):
    monkeypatch.setattr(trainer_lead, "TIMEOUTS_TO_EVICT", 1)
    sender = channel.sender(trained(1), min_replicas=0, timeout=SHORT_S)
    receiver = channel.receiver(blank(), replica="r")
    directory, deleting, listed = sender._station.directory, threading.Event(), []
    delete = directory.delete_group

    def delete_and_look(key):
        listed.append("r" in directory.roster().replicas)
        delete(key)
        deleting.set()

    monkeypatch.setattr(directory, "delete_group", delete_and_look)
    with receiver._station.lock:
        assert "r" in sender.sync().failed
        assert deleting.wait(PATIENCE_S)
        eventually(lambda: not sender._lead.long_gone())
    assert listed[0]  # So it cannot have put its group back yet.
    assert eventually(lambda: sender.sync().delivered) == ("r",)


def test_a_store_whose_calls_time_out_delays_only_one_sync(channel, monkeypatch):
    sender, _ = channel.sender(trained(1)), channel.receiver(blank())
    sender.sync()
    turns = threading.Semaphore(0)

    def hang(call):
        turns.acquire(timeout=PATIENCE_S)
        down(call)

    monkeypatch.setattr(sender._station.directory.store, "_call", hang)
    monkeypatch.setattr(trainer_lead, "STORE_PATIENCE_S", 0.1)
    sender.sync()
    turns.release(2)  # The reservation, and an upkeep that may be ahead of it.
    eventually(lambda: sender._lead._reserving_since is None)
    monkeypatch.setattr(trainer_lead, "STORE_PATIENCE_S", 10 * PATIENCE_S)
    try:
        assert sender.sync_async().result(PATIENCE_S / 2).delivered
    finally:
        turns.release(100)

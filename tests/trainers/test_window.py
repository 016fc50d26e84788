"""The limit on the patches that wait at a rank that is written in place."""

import threading

import pytest
import torch

import weightsync as ws
from tests.channels import PATIENCE_S, blank, deliver, eventually, in_background, split
from tests.channels import channel as channel
from tests.drift import assert_holds, load, nbytes, nudge
from weightsync.deltas import notes
from weightsync.engine import MAX_MESSAGE_BYTES, Link
from weightsync.rollout.streams import Streams
from weightsync.trainers.deltas import streams

SHAPES = {"w": (4096, 2048)}
WINDOW_BYTES = 2 * MAX_MESSAGE_BYTES
CHANGED = 0.5


@pytest.fixture(autouse=True)
def small_window(monkeypatch):
    monkeypatch.setattr(streams, "WINDOW_BYTES", WINDOW_BYTES)


def weights():
    return blank(SHAPES, torch.bfloat16)


def test_a_slow_rank_holds_a_window_for_each_writer_and_delays_no_other_replica(channel, transport, monkeypatch):
    whole, source, served, other = weights(), split(weights(), 2), weights(), weights()
    trainers = channel.trainers(source, delta=True, min_replicas=2)
    slow, quick = channel.receiver(served, mode="inplace"), channel.receiver(other)
    deliver(trainers, slow, quick)
    apply, may_apply, waiting_bytes = Streams._apply, threading.Event(), []

    def apply_late(streams, arrival):
        if streams._station is slow._station:
            assert may_apply.wait(PATIENCE_S)
            waiting_bytes.append(sum(len(patch) for _, _, some, _ in list(arrival.patches) for patch in some))
        return apply(streams, arrival)

    def have_ended():
        """Each stream's notes have all been sent or held back."""
        return all([each._left for each in sender._writer._tally.sent] == [0, 0] for sender in trainers)

    monkeypatch.setattr(Streams, "_apply", apply_late)
    for version in 2, 3:
        nudge(whole, version, CHANGED)
        load(source, whole)
        may_apply.clear()
        syncing = in_background(deliver, trainers, slow)
        try:
            assert quick.swap(version) == version
            eventually(have_ended)
        finally:
            may_apply.set()
        assert 4 * WINDOW_BYTES < sum(each.nbytes for each in syncing.result(PATIENCE_S)) / 2 < nbytes(whole) / 2
        assert_holds([served, other], whole)
        assert 0 < max(waiting_bytes) <= len(trainers) * WINDOW_BYTES


def test_a_rank_whose_patches_do_not_fit_still_answers_and_gets_a_dense_copy(channel):
    whole, served = weights(), weights()
    sender, receiver = channel.sender(whole, delta=True), channel.receiver(served, mode="inplace")
    deliver(sender, receiver)
    served["w"][0, 0] += 1
    nudge(whole, 2, CHANGED)
    assert deliver(sender, receiver).nbytes > nbytes(whole) + 2 * WINDOW_BYTES
    assert_holds(served, whole)


def test_a_rank_that_cannot_answer_says_so_and_gets_the_next_version(channel, monkeypatch):
    whole, served, send = weights(), weights(), Link.send
    sender, receiver = channel.sender(whole, delta=True), channel.receiver(served, mode="inplace")
    deliver(sender, receiver)

    def send_no_answer(link, message):
        if message.startswith(notes.ANSWER_PREFIX):
            link.close()
        return send(link, message)

    nudge(whole, 2, CHANGED)
    swap = in_background(receiver.swap, 2)
    with monkeypatch.context() as patch, pytest.raises(ws.TransportError, match="cannot ask a trainer rank"):
        patch.setattr(Link, "send", send_no_answer)
        sender.sync()
    assert sender.sync().version == swap.result(PATIENCE_S) == 3
    assert_holds(served, whole)

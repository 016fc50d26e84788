"""`Sender(verify=True)`, from the trainers' digests to the replica's refusal."""

import threading
from functools import partial

import numpy as np
import pytest
import torch

import weightsync as ws
from tests.channels import (
    BRIEF_S,
    MODES,
    PATIENCE_S,
    assert_serves,
    blank,
    deliver,
    in_background,
    split,
    together,
    train,
    trained,
)
from tests.channels import channel as channel
from weightsync import plan
from weightsync._native import kernels
from weightsync._native.copies import COPY
from weightsync.engine import Batch, Link
from weightsync.plan.parts import Part
from weightsync.rollout.verification import Checklist
from weightsync.trainers import verify as verifying
from weightsync.verify import claims


@pytest.mark.parametrize("mode", MODES)
def test_right_weights_pass(channel, transport, mode):
    sources = [*split(trained(0), 2), trained(0)]  # Each element is on two ranks.
    served = split(blank(dtype=torch.bfloat16), 2, dim=-1)
    trainers, replica = channel.trainers(sources, verify=True), channel.replica("a", served, mode=mode)
    for seed in (1, 2, 3):
        train(sources, seed)
        assert deliver(trainers, replica)[0].delivered == ("a",)
        assert_serves(served, seed, torch.float32)


@pytest.mark.parametrize("mode", MODES)
def test_strided_tied_and_odd_destinations_pass(channel, mode):
    source = trained(0, {"q": (4, 6), "k": (2, 6), "t": (5, 7), "embed": (3, 2), "scalar": (), "none": (0, 4)})
    source["head"], source["unwanted"] = source["embed"], torch.ones(2, 2, 2)
    fused, tied = torch.zeros(6, 13, dtype=torch.float16), torch.zeros(3, 2)
    served = {"q": fused[:4, 1::2], "k": fused[4:, :6], "t": torch.zeros(7, 5).T, "embed": tied, "head": tied}
    served |= blank({"scalar": (), "none": (0, 4)})
    sender, receiver = channel.sender(source, verify=True), channel.receiver(served, mode=mode)
    for seed in (1, 2):
        train(source, seed)
        deliver(sender, receiver)
        assert all(torch.equal(tensor, source[name].to(tensor.dtype)) for name, tensor in served.items())


def test_a_trainer_rank_that_holds_nothing_wanted_is_heard_too(channel):
    served = blank()
    trainers = channel.trainers([{"critic": torch.ones(3)}, trained(1)], verify=True)
    deliver(trainers, channel.receiver(served))
    assert_serves(served, 1)


def test_claims_that_need_several_messages_pass(channel, transport):
    count = 5000
    source, served = torch.randn(count), torch.zeros(count)
    shards = [ws.Shard("w", source[index : index + 1], (count,), (index,)) for index in range(count)]
    deliver(channel.sender(shards, verify=True), channel.receiver({"w": served}))
    assert torch.equal(served, source)


def test_an_async_sync_is_checked_against_its_snapshot(channel):
    source, served = trained(1), blank()
    sender = channel.sender(source, verify=True)
    pending = sender.sync_async()
    train(source, 2)
    channel.receiver(served).swap(min_version=1)
    assert pending.result(PATIENCE_S).version == 1
    assert_serves(served, 1)


def test_weights_that_were_reallocated_are_followed(channel):
    source, served = trained(1), blank()
    sender, receiver = channel.sender(source, verify=True), channel.receiver(served)
    deliver(sender, receiver)
    source.update(trained(2))
    source["proj"] = source["proj"].T.contiguous().T
    deliver(sender, receiver)
    assert_serves(served, 2)


def flip_a_bit_before_the_check(monkeypatch, name, offset):
    """In what lands first on the rank whose shard of `name` has this offset."""
    digests, flipped = Checklist.digests, []

    def flip_and_digest(checklist, memory, digester):
        manifest = checklist._manifest
        row = manifest.names.index(name)
        if not flipped and manifest.offsets[row].tolist() == offset:
            address = int(manifest.addresses[row]) + 5
            flipped.append(address)
            memoryview(memory.mapping)[address] ^= 4
        return digests(checklist, memory, digester)

    monkeypatch.setattr(Checklist, "digests", flip_and_digest)


@pytest.mark.parametrize("mode", ["flip", "copy"])
def test_a_flipped_bit_is_named_and_never_served(channel, transport, mode, monkeypatch):
    source, served, others = trained(1), split(blank(), 2), blank()
    sender, replica = channel.sender(source, verify=True), channel.replica("a", served, mode=mode)
    other = channel.receiver(others, replica="b")
    flip_a_bit_before_the_check(monkeypatch, "proj", [3, 0])

    report = sender.sync()
    assert report.delivered == ("b",)
    assert "rollout rank 1: version 1 failed verification: proj[3:6, 0:9] is not as on" in report.failed["a"]
    assert (replica.swap(1), other.swap()) == (1, 1)  # It has loaded the version from "b".
    assert_serves(served, 1)

    train(source, 2)
    assert deliver(sender, replica, other).delivered == ("a", "b")
    assert_serves([served, others], 2)


def move_no_bytes(patch):
    submit = Batch.submit
    patch.setattr(Batch, "submit", lambda batch, imm: submit(batch._link.prepare(np.zeros(0, COPY)), imm=imm))


@pytest.mark.parametrize("mode", MODES)
def test_a_transport_that_only_counts_is_caught(channel, transport, mode, monkeypatch):
    served = blank()
    sender, receiver = channel.sender(trained(1), verify=True), channel.receiver(served, mode=mode)
    swap = in_background(receiver.swap, 1)
    with monkeypatch.context() as patch:
        move_no_bytes(patch)
        with pytest.raises(ws.TransportError, match=r"embed\[0:11, 0:6\].*proj.*bias\[0:9\]"):
            sender.sync()
    assert receiver.version == 0
    assert sender.sync().version == swap.result(PATIENCE_S) == 2
    assert_serves(served, 1)


@pytest.mark.parametrize("dissenter", range(3))
def test_a_trainer_rank_that_disagrees_is_named_whoever_writes(channel, dissenter):
    sources, served = [trained(1) for _ in range(3)], blank()
    trainers, receiver = channel.trainers(sources, verify=True), channel.receiver(served)
    sources[dissenter]["bias"][4] += 1
    for attempt in trainers.attempt("sync"):
        with pytest.raises(ws.TransportError, match=rf"disagree on bias\[0:9\] \(trainer rank {dissenter} against"):
            attempt.result()
    assert receiver.swap() == 0
    train(sources, 2)
    deliver(trainers, receiver)
    assert_serves(served, 2)


def test_many_faults_are_counted_and_a_few_named(channel, monkeypatch):
    shapes = {f"w{index}": (3,) for index in range(50)}
    sender = channel.sender(trained(1, shapes), verify=True)
    channel.receiver(blank(shapes))
    move_no_bytes(monkeypatch)
    with pytest.raises(ws.TransportError, match=r"w3\[0:3\][^;]*; and 46 more"):
        sender.sync()


def test_claims_that_leave_elements_out_prove_nothing(channel, monkeypatch):
    table = claims.table
    monkeypatch.setattr(claims, "table", lambda *arguments: table(*arguments)[:-1])
    channel.receiver(blank())
    with pytest.raises(ws.TransportError, match="cover 120 of its 129 elements"):
        channel.sender(trained(1), verify=True).sync()


class HeldDigester:
    """Digests only once it is released or stopped."""

    def __init__(self, started, released):
        self._started, self._released, self._real = started, released, kernels.Digester()

    def run(self, copies):
        self._started.set()
        assert self._released.wait(PATIENCE_S)
        return self._real.run(copies)

    def stop(self):
        self._real.stop()
        self._released.set()


@pytest.fixture
def held(monkeypatch):
    """Events: the trainer has begun to digest, and it may go on."""
    started, released = threading.Event(), threading.Event()
    monkeypatch.setattr(verifying, "Digester", partial(HeldDigester, started, released))
    return started, released


def test_a_version_waits_for_slow_claims_beyond_the_timeout(channel, held):
    started, released = held
    receiver = channel.receiver(blank())
    sync = in_background(channel.sender(trained(1), verify=True, timeout=1.0).sync)
    assert started.wait(PATIENCE_S)
    with pytest.raises(ws.SyncTimeout, match="still writing"):
        receiver.wait(1, timeout=1.0 + BRIEF_S)
    released.set()
    assert sync.result(PATIENCE_S).version == receiver.swap() == 1


def test_a_sync_that_fails_stops_reading_the_weights(channel, held):
    started, released = held
    receiver = channel.receiver(blank())
    sync = in_background(channel.sender(trained(1), verify=True).sync)
    assert started.wait(PATIENCE_S)
    receiver.close()
    with pytest.raises(ws.WeightSyncError):
        sync.result(PATIENCE_S)
    assert released.is_set()


def test_stray_claims_harm_nothing(channel, monkeypatch, caplog):
    encode = claims.encode

    def encode_with_strays(table, *, key, version, rank):
        wrong = table.copy()
        wrong[:, -1] += 1
        return [
            claims.PREFIX,
            *encode(wrong, key=key ^ 1, version=version, rank=rank),
            *encode(wrong, key=key, version=version + 1, rank=rank),
            *encode(wrong, key=key, version=version, rank=rank + 1),
            *encode(table, key=key, version=version, rank=rank),
        ]

    monkeypatch.setattr(claims, "encode", encode_with_strays)
    assert deliver(channel.sender(trained(1), verify=True), channel.receiver(blank())).version == 1
    assert "ignored: claims are not in format" in caplog.text


def count_calls(monkeypatch, owner, name):
    calls, function = [], getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *arguments: calls.append(arguments) or function(*arguments))
    return calls


def test_like_replicas_are_planned_once_and_share_their_digests(channel, monkeypatch):
    held, landed = count_calls(monkeypatch, Part, "readings"), count_calls(monkeypatch, plan, "read_landed")
    digested = count_calls(monkeypatch, claims, "table")
    sender, receivers = channel.sender(trained(1), verify=True), [channel.receiver(blank()) for _ in range(2)]
    for _ in range(3):
        deliver(sender, *receivers)
    assert (len(held), len(landed), len(digested)) == (2, 2, 3)


def test_without_verify_no_claim_is_planned_or_sent(channel, monkeypatch):
    planned, sent = count_calls(monkeypatch, Part, "readings"), count_calls(monkeypatch, Link, "send")
    deliver(channel.sender(trained(1)), channel.receiver(blank()))
    assert sent and not planned
    assert not any(message.startswith(claims.PREFIX) for _, message in sent)


def test_all_trainer_ranks_must_ask_for_it(channel):
    make = partial(channel.sender, trained(1), world_size=2, timeout=1.0)
    first, _ = together([partial(make, rank=0, verify=True), partial(make, rank=1)])
    with pytest.raises(ValueError, match="verify=True"):
        first.result()

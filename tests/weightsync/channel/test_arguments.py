"""What a user gets for a mistake."""

import math
from functools import partial

import pytest
import torch

import weightsync as ws
from tests.channels import SHORT_S, assert_blank, blank, deliver, split, together, trained
from tests.channels import channel as channel
from tests.transports import require

both_ends = pytest.mark.parametrize("end", ["sender", "receiver"])


@both_ends
@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"channel": ""}, ValueError, "channel must be a name"),
        ({"channel": 3}, ValueError, "channel must be a name"),
        ({"rank": 2, "world_size": 2}, ValueError, "rank must be less than world_size=2"),
        ({"rank": -1, "world_size": 2}, ValueError, "rank must be at least 0"),
        ({"rank": "0", "world_size": 1}, TypeError, "rank must be an integer"),
        ({"rank": 0, "world_size": 1.0}, TypeError, "world_size must be an integer"),
        ({"rank": 0, "world_size": 0}, ValueError, "world_size must be at least 1"),
        ({"rank": 0, "world_size": 10**6}, ValueError, "world_size must be at most"),
        ({"timeout": 0}, ValueError, "timeout must be a positive"),
        ({"timeout": math.inf}, ValueError, "timeout must be a positive and finite"),
        ({"timeout": math.nan}, ValueError, "timeout must be a number"),
        ({"timeout": None}, TypeError, "timeout must be a number"),
        ({"transport": "pigeon"}, ValueError, "transport must be"),
        ({"transport": ()}, ValueError, "transport must be"),
        ({"store": "127.0.0.1"}, ValueError, "host:port"),
        ({"store": "127.0.0.1:70000"}, ValueError, "host:port"),
        ({"store": "tcp://127.0.0.1:1"}, ValueError, "host:port"),
        ({"store": {}}, TypeError, "store must be"),
        ({"store": None}, ws.WeightSyncError, r"ray\.init\(\).*weightsync serve"),
    ],
    ids=str,
)
def test_a_bad_argument_is_named(channel, end, options, error, message):
    with pytest.raises(error, match=message):
        getattr(channel, end)(blank(), **options)


@pytest.mark.parametrize(
    ("end", "options", "error", "message"),
    [
        ("sender", {"rank": 0}, ValueError, "both rank and world_size"),
        ("sender", {"min_replicas": -1}, ValueError, "min_replicas must be at least 0"),
        ("sender", {"min_replicas": 1.5}, TypeError, "min_replicas must be an integer"),
        ("sender", {"min_replicas": 10**6}, ValueError, "min_replicas must be at most"),
        ("receiver", {"world_size": 2}, ValueError, "needs a name"),
        ("receiver", {"replica": 0}, ValueError, "replica must be a printable name"),
        ("receiver", {"replica": "x" * 65}, ValueError, "replica must be a printable name"),
        ("receiver", {"mode": "swap"}, ValueError, "mode must be"),
        ("receiver", {"frozen": None}, TypeError, "frozen must be glob patterns"),
        ("receiver", {"frozen": [1]}, TypeError, "frozen must be glob patterns"),
    ],
    ids=str,
)
def test_a_bad_argument_of_one_end_is_named(channel, end, options, error, message):
    with pytest.raises(error, match=message):
        getattr(channel, end)(blank(), **options)


@pytest.mark.parametrize("method", ["swap", "wait"])
def test_a_bad_argument_of_a_call_is_named_and_does_no_harm(channel, method):
    sender, replica = channel.sender(trained(1)), channel.replica("a", split(blank(), 2))
    sender.sync()
    for options, error in [
        ({"min_version": -1}, ValueError),
        ({"min_version": 2**63}, ValueError),
        ({"min_version": 1.0}, TypeError),
        ({"timeout": "1"}, TypeError),
        ({"timeout": math.nan}, ValueError),
    ]:
        with pytest.raises(error, match=next(iter(options))):
            getattr(replica[1], method)(**{"min_version": 1} | options)
    assert replica.swap(1, timeout=math.inf) == 1


@both_ends
def test_weights_on_the_meta_device_are_refused(channel, end):
    with pytest.raises(ws.PlanError, match="w: it is on the meta device"):
        getattr(channel, end)({"w": torch.empty(2, device="meta")})


def test_a_rank_with_part_of_a_tensor_cannot_be_a_nameless_replica(channel):
    with pytest.raises(ValueError, match="holds only part of embed"):
        channel.receiver(split(blank(), 2)[0])


@pytest.mark.parametrize(("weights", "frozen"), [({}, ()), (blank(), "*")], ids=["no weights", "all frozen"])
def test_a_lone_rank_that_wants_nothing_is_refused(channel, weights, frozen):
    with pytest.raises(ws.PlanError, match="nothing to receive"):
        channel.receiver(weights, frozen=frozen)


def test_a_misspelt_channel_is_suspected_on_both_sides(channel):
    sender = channel.sender(trained(1), timeout=SHORT_S)
    receiver = channel.receiver(served := blank(), channel="polcy", timeout=SHORT_S)
    sync, *waits = together([sender.sync, partial(receiver.swap, 1), partial(receiver.wait, 1)])
    with pytest.raises(ws.SyncTimeout, match="same channel name"):
        sync.result()
    for attempt in waits:
        with pytest.raises(TimeoutError, match="no trainer has appeared on channel 'polcy'"):
            attempt.result()
    assert_blank(served)


def test_ends_with_no_transport_in_common_are_told_why(channel, transport):
    other = require("tcp" if transport == "shm" else "shm")
    sender = channel.sender(trained(1))
    with channel.receiver(blank(), transport=other), pytest.raises(ws.TransportError, match="no transport reaches"):
        sender.sync()
    receiver = channel.receiver(blank(), transport=(other, transport))
    assert deliver(sender, receiver).transports == {receiver.replica: transport}

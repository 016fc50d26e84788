import itertools
import threading
import time
from concurrent.futures import FIRST_COMPLETED, wait
from functools import partial

import pytest
import torch

import weightsync as ws
from tests.channels import (
    BRIEF_S,
    MODES,
    PATIENCE_S,
    SHAPES,
    assert_blank,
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

# ---- swap ----


def test_a_swap_with_nothing_new_keeps_the_weights(channel):
    receiver = channel.receiver(served := blank())
    assert receiver.swap() == receiver.swap(0) == receiver.wait(0) == 0
    assert_blank(served)
    deliver(channel.sender(trained(1)), receiver)
    assert receiver.swap() == receiver.swap(1) == 1
    assert_serves(served, 1)


@pytest.mark.parametrize("mode", ["flip", "copy"])
def test_weights_change_only_in_a_swap_and_then_to_the_newest_version(channel, transport, mode):
    source, served = trained(0), blank()
    sender, receiver = channel.sender(source), channel.receiver(served, mode=mode)
    deliver(sender, receiver)
    for before, seeds in [(0, (1, 2, 3)), (3, (4, 5))]:
        for seed in seeds:
            train(source, seed)
            version = sender.sync().version
            assert_serves(served, before)
        assert receiver.swap(min_version=2) == receiver.version == version
        assert_serves(served, seeds[-1])


@pytest.mark.parametrize("method", ["swap", "wait"])
@pytest.mark.parametrize("timeout", [0, BRIEF_S])
def test_a_wait_that_runs_out_changes_nothing(channel, method, timeout):
    sender, replica = channel.sender(trained(1)), channel.replica("a", served := split(blank(), 2))
    deliver(sender, replica)
    for attempt in replica.attempt(method, 2, timeout=timeout):
        with pytest.raises(ws.SyncTimeout, match=r"version 2 did not arrive.*nothing newer than version 1"):
            attempt.result()
    assert_serves(served, 1)
    assert deliver(sender, replica).version == 2


def test_a_live_trainer_may_take_longer_than_the_timeout_over_a_step(channel):
    timeout_s = 2.0
    trainers = channel.trainers(source := split(trained(1), 2), timeout=timeout_s)
    replica = channel.replica("a", served := split(blank(), 2), timeout=timeout_s)
    deliver(trainers, replica)
    train(source, 2)
    swap, early = in_background(replica.swap, 2), in_background(trainers[1].sync)
    time.sleep(1.5 * timeout_s)  # Rank 0's step.
    assert trainers[0].sync().version == early.result(PATIENCE_S).version == swap.result(PATIENCE_S) == 2
    assert_serves(served, 2)


def test_a_second_thread_may_not_swap_at_the_same_time(channel):
    receiver = channel.receiver(served := blank())
    swaps = [in_background(receiver.swap, 1) for _ in range(2)]
    [refused], [waiting] = wait(swaps, PATIENCE_S, FIRST_COMPLETED)
    with pytest.raises(ws.WeightSyncError, match="another thread"):
        refused.result()
    assert channel.sender(trained(1)).sync().version == waiting.result(PATIENCE_S)
    assert_serves(served, 1)


# ---- wait, and the hold ----


def test_any_rank_may_wait_from_any_thread_while_the_replica_goes_on_swapping(channel):
    source, served = trained(0), split(blank(), 2)
    sender, replica = channel.sender(source), channel.replica("a", served)
    deliver(sender, replica)
    for version, rank in [(2, 1), (3, 0)]:
        waiting = in_background(replica[rank].wait, version)
        assert replica.swap() == version - 1
        train(source, version - 1)
        sender.sync()
        assert waiting.result(PATIENCE_S) == version
        assert_serves(served, version - 2)
        assert replica.swap() == version
        assert_serves(served, version - 1)


class Flood:
    """Trainer ranks that sync without a pause. Each version's step is its seed."""

    def __init__(self, channel, world_size):
        self._source = split(trained(0), world_size)
        self._trainers, self._stop = channel.trainers(self._source), threading.Event()

    def __enter__(self):
        self._running = in_background(self._run)

    def __exit__(self, *_):
        self._stop.set()
        self._running.result(PATIENCE_S)

    def _run(self):
        for step in itertools.takewhile(lambda _: not self._stop.is_set(), itertools.count()):
            train(self._source, step)
            self._trainers.sync(step)


def test_a_version_that_wait_returned_is_held_for_the_next_swap(channel):
    receiver = channel.receiver(served := blank())
    with Flood(channel, 1):
        for _ in range(20):
            assert receiver.wait(receiver.version + 1) <= receiver.swap()
            assert_serves(served, receiver.step)


def test_a_held_version_that_nobody_swaps_in_does_not_stop_the_trainer(channel):
    sender, receiver = channel.sender(source := trained(1)), channel.receiver(served := blank())
    sender.sync()
    assert receiver.wait(1) == 1
    train(source, 2)
    assert sender.sync().version == receiver.swap() == 2
    assert_serves(served, 2)


@pytest.mark.parametrize("mode", ["flip", "copy"])
def test_ranks_swap_together_and_are_not_starved_by_a_trainer_that_never_pauses(channel, transport, mode):
    served = split(blank(), 3, dim=-1)
    replica, forward = channel.replica("a", served, mode=mode), threading.Barrier(3)

    def decode(receiver, shards):
        versions = [receiver.swap(min_version=1)]
        while len(set(versions)) < 10:
            assert_serves(shards, receiver.step)
            forward.wait(PATIENCE_S)
            versions.append(receiver.swap())
        return versions

    with Flood(channel, 2):
        seen = [each.result() for each in together(map(partial, [decode] * 3, replica, served))]
    assert seen[0] == seen[1] == seen[2] == sorted(seen[0])


# ---- Replicas ----


def test_replicas_of_different_layouts_share_a_channel(channel, transport):
    source = split(trained(0), 3)
    transposed = {name: tensor.t().contiguous().t() for name, tensor in blank(dtype=torch.float16).items()}
    served = {
        "columns": split(blank(dtype=torch.bfloat16), 2, dim=-1),
        "rows": split(blank(), 2),
        "stages": [blank({name: shape}) for name, shape in SHAPES.items()],
        "transposed": [transposed],
    }
    trainers = channel.trainers(source, min_replicas=4)
    modes = ["inplace", "copy", "flip", "flip"]
    replicas = [channel.replica(name, served[name], mode=mode) for name, mode in zip(served, modes, strict=True)]
    for version in (1, 2, 3):
        train(source, version)
        assert deliver(trainers, *replicas)[0].delivered == tuple(served)
        assert_serves(served.values(), version, torch.float32)


def test_a_replica_whose_constructors_have_returned_is_in_the_next_sync(channel):
    sender, names = channel.sender(source := trained(0), min_replicas=0), []
    for version in range(1, 6):
        names.append(f"replica {version}")
        replica = channel.replica(names[-1], served := split(blank(), 1 + version % 2))
        train(source, version)
        assert sender.sync().delivered == tuple(names)
        assert replica.swap() == version
        assert_serves(served, version)


def test_a_replica_that_has_closed_is_no_longer_reported(channel):
    sender, staying, leaving = channel.sender(trained(1)), channel.receiver(blank()), channel.receiver(blank())
    assert set(sender.sync().delivered) == {staying.replica, leaving.replica}
    leaving.close()
    report = sender.sync()
    assert (report.delivered, report.failed) == ((staying.replica,), {})


def test_a_new_replica_takes_over_its_name(channel):
    sender, old = channel.sender(source := trained(1)), channel.receiver(before := blank(), replica="a")
    deliver(sender, old)
    new = channel.receiver(after := blank(), replica="a")
    train(source, 2)
    assert deliver(sender, new).delivered == ("a",)
    with pytest.raises(ws.Superseded, match="taken the name 'a'"):
        old.swap(2)
    old.close()
    assert deliver(sender, new).delivered == ("a",)
    assert_serves(before, 1)
    assert_serves(after, 2)


def test_a_replica_with_a_closed_rank_is_reported_and_keeps_its_version(channel):
    sender, replica = channel.sender(trained(1), min_replicas=0), channel.replica("a", served := split(blank(), 2))
    deliver(sender, replica)
    replica[1].close()
    assert sender.sync().delivered == ()
    with pytest.raises(ws.WeightSyncError, match="rank 1"):
        replica[0].swap(2)
    assert_serves(served, 1)


# ---- frozen ----


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("frozen", ["visual.*", ["visual.a", "*.b"]])
def test_frozen_tensors_are_left_alone_even_if_a_trainer_has_them(channel, mode, frozen):
    source, served, tower = trained(0) | trained(0, {"visual.a": (3,)}), blank(), blank({"visual.a": (3,)})
    tower |= blank({"visual.b": (2,)})
    sender, receiver = channel.sender(source), channel.receiver(served | tower, frozen=frozen, mode=mode)
    for version in (1, 2):
        train(source, version)
        deliver(sender, receiver)
        assert_serves(served, version)
        assert_blank(tower)


# ---- close ----


@pytest.mark.parametrize("method", ["swap", "wait"])
def test_closing_ends_the_calls_that_wait_and_refuses_new_ones(channel, method):
    receiver = channel.receiver(blank())
    waiting = in_background(getattr(receiver, method), 1)
    with pytest.raises(ws.SyncTimeout):
        receiver.wait(1, timeout=BRIEF_S)
    receiver.close()
    receiver.close()
    for attempt in (waiting, in_background(getattr(receiver, method), 1)):
        with pytest.raises(ws.WeightSyncError, match=r"Receiver.*closed"):
            attempt.result(PATIENCE_S)

"""What a channel costs its process: threads, descriptors, output, and the answer to Ctrl-C."""

import gc
import os
import signal
import subprocess
import sys
import threading
import time
import traceback
import weakref
from collections import Counter
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path

import pytest

import weightsync as ws
from tests.channels import (
    BRIEF_S,
    MODES,
    PATIENCE_S,
    Channel,
    assert_serves,
    blank,
    deliver,
    eventually,
    split,
    train,
    trained,
)
from tests.channels import channel as channel
from tests.rollout.loading.rig import Uploader
from weightsync import plan
from weightsync.channel.worker import Worker
from weightsync.engine import Engine, Link
from weightsync.layout import Layout
from weightsync.plan.parts import Part
from weightsync.rollout.loading.lender import Lender


def resources():
    """This process's threads, native ones included, and its descriptors with what they lead to."""
    found = {task.name for task in Path("/proc/self/task").iterdir()}
    for descriptor in Path("/proc/self/fd").iterdir():
        with suppress(FileNotFoundError):
            found.add(f"{descriptor.name} {descriptor.readlink()}")
    return found


def exchange(channel, mode, syncs=2):
    source, served = split(trained(0), 2), split(blank(), 2, dim=-1)
    trainers, replica = channel.trainers(source), channel.replica("a", served, mode=mode)
    for version in range(syncs):
        train(source, version)
        deliver(trainers, replica)
    assert_serves(served, syncs - 1)
    return trainers, replica


@pytest.fixture
def baseline(transport):
    """The resources in use, once the libraries have opened what they keep for good."""
    with Channel(transport=transport) as channel:
        exchange(channel, "flip")
    return resources()


def assert_nothing_left(baseline, collect=bool):
    """A thread that was joined takes a moment to go."""
    deadline = time.monotonic() + 10
    while left := resources() - baseline:
        assert time.monotonic() < deadline, left
        collect()
        time.sleep(0.01)


# ---- Leaks ----


@pytest.mark.parametrize("mode", MODES)
def test_close_leaves_no_thread_or_descriptor(channel, transport, baseline, mode):
    for ranks in exchange(channel, mode):
        ranks.close()
    assert_nothing_left(baseline)


@pytest.mark.parametrize("mode", MODES)
def test_loads_leave_no_thread_or_descriptor(transport, mode, tmp_path):
    def load_from_each_tier(archive):
        with Channel(transport=transport) as channel:
            first = channel.receiver(blank(), archive=archive, mode=mode, follow=False)
            assert [first.swap(version=version) for version in (1, 2, 1)] == [1, 2, 1]
            assert channel.replica("late", split(blank(), 2), mode=mode).swap(1) == 1

    archives = [Uploader(tmp_path / name).store(1, 2).url for name in "ab"]
    load_from_each_tier(archives[0])
    gc.collect()
    baseline = resources()
    load_from_each_tier(archives[1])
    assert_nothing_left(baseline)


def test_a_loan_or_a_workers_call_that_fails_frees_its_memory_without_the_collector():
    class Memory:
        def fail(self):
            raise ws.TransportError("the link broke")

    def lend(memory):
        (write := Future()).set_exception(ws.TransportError("the link broke"))
        with suppress(ws.TransportError):
            Lender._see_through(None, links=[], tell=None, futures=[write])

    gc.disable()
    try:
        for use in Memory.fail, lend:
            worker, memory = Worker("test"), Memory()
            worker.submit(partial(use, memory))
            worker.stop(PATIENCE_S)
            memory = weakref.ref(memory)
            assert not memory()
    finally:
        gc.enable()


def test_dropped_ends_leave_no_thread_or_descriptor(channel, transport, baseline):
    deliver(ws.Sender(trained(1), **channel.options), ws.Receiver(blank(), **channel.options))
    assert_nothing_left(baseline, collect=gc.collect)


def test_a_constructor_that_fails_leaves_no_thread_or_descriptor(channel, transport, baseline):
    for options in [{"rank": 1, "world_size": 2, "timeout": BRIEF_S}, {"transport": "pigeon"}]:
        with pytest.raises((ws.SyncTimeout, ValueError)):
            channel.sender(blank(), **options)
        with pytest.raises((ws.SyncTimeout, ValueError)):
            channel.receiver(blank(), replica="a", **options)
    assert_nothing_left(baseline)


def test_replicas_that_come_and_go_leave_nothing_in_the_store(channel):
    sender, keys = channel.sender(trained(1)), []
    status = f"weightsync/policy/status/{sender._station.node.me.key}"
    eventually(lambda: channel.options["store"].check([status]))  # It comes in the background.
    for index in range(3):
        replica = channel.replica(f"replica {index}", split(blank(), 2))
        assert deliver(sender, replica).version == index + 1
        replica.close()
        channel.receiver(blank()).close()
        keys.append(channel.options["store"].num_keys())
    assert keys == keys[:1] * 3


@pytest.mark.parametrize("mode", MODES)
def test_the_steady_state_plans_registers_and_opens_nothing(channel, transport, mode, monkeypatch):
    trainers, replica = exchange(channel, mode)
    calls, before = Counter(), resources()

    def count(owner, name):
        original = getattr(owner, name)
        monkeypatch.setattr(owner, name, lambda *args, **kwargs: calls.update([name]) or original(*args, **kwargs))

    spied = {
        plan.Planner: ["plan"],
        plan.Plan: ["brief"],
        Part: ["routes"],
        Engine: ["register", "connect"],
        Link: ["prepare"],
        Layout: ["mirrored"],
    }
    for owner, names in spied.items():
        for name in names:
            count(owner, name)
    for _ in range(10):
        deliver(trainers, replica)
    assert not calls
    assert_nothing_left(before)


def test_the_library_prints_and_warns_of_nothing(transport, capfd, caplog, recwarn):
    with Channel(transport=transport) as channel:
        for mode in MODES:
            for ranks in exchange(channel, mode):
                ranks.close()
    assert (*capfd.readouterr(), caplog.text, list(recwarn)) == ("", "", "", [])


def test_a_script_that_closes_nothing_exits_quietly_and_needs_neither_ray_nor_transformers():
    script = """
import sys, torch, weightsync as ws
from weightsync.channel.store import serve
server = serve("127.0.0.1", 0)
store, served = f"127.0.0.1:{server.port}", torch.zeros(2)
sender, receiver = ws.Sender({"w": torch.ones(2)}, store=store), ws.Receiver({"w": served}, store=store)
print(receiver.swap(sender.sync().version), served.tolist(), {"ray", "transformers"} & set(sys.modules))
sender.sync_async()
"""
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, timeout=PATIENCE_S)
    assert (result.returncode, result.stdout, result.stderr) == (0, "1 [1.0, 1.0] set()\n", "")


# ---- Ctrl-C ----


@contextmanager
def interrupted_in(waiting):
    """Sends SIGINT once the main thread sleeps below the function with that name, and expects it to be raised."""
    main = threading.main_thread().ident

    def is_asleep():
        names = [frame.f_code.co_name for frame, _ in traceback.walk_stack(sys._current_frames()[main])]
        return "__enter__" not in names and names[0] in ("wait", "until") and waiting in names[1:]

    def interrupt():
        eventually(is_asleep)
        os.kill(os.getpid(), signal.SIGINT)

    with pytest.raises(KeyboardInterrupt):
        threading.Thread(target=interrupt, daemon=True).start()
        yield


@pytest.mark.parametrize("rank", [0, 1])
def test_ctrl_c_ends_a_constructors_wait_for_its_siblings(channel, rank):
    with interrupted_in("meet"):
        channel.sender(blank(), rank=rank, world_size=2)
    with interrupted_in("meet"):
        channel.receiver(blank(), replica="a", rank=rank, world_size=2)
    exchange(channel, "auto")


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("method", ["swap", "wait"])
def test_ctrl_c_ends_a_receivers_wait_and_leaves_it_usable(channel, transport, method, mode):
    sender, receiver = channel.sender(trained(1)), channel.receiver(served := blank(), mode=mode)
    with interrupted_in(method):
        getattr(receiver, method)(1)
    deliver(sender, receiver)
    assert_serves(served, 1)


@pytest.mark.parametrize("waiting_for", ["a replica to join", "a grant"])
def test_ctrl_c_ends_a_sync_and_leaves_the_sender_usable(channel, transport, waiting_for):
    sender, served = channel.sender(trained(1)), blank()
    receiver = channel.receiver(served, mode="inplace") if waiting_for == "a grant" else None
    with interrupted_in("sync"):
        sender.sync()
    deliver(sender, receiver or channel.receiver(served))
    assert_serves(served, 1)


def test_ctrl_c_ends_a_wait_for_the_other_trainer_ranks(channel):
    trainers = channel.trainers(split(trained(1), 2))
    with interrupted_in("sync"):
        trainers[1].sync()
    with pytest.raises(ws.WeightSyncError, match=r"rank 1 left the sync|gave this sync up"):
        trainers[0].sync()
    deliver(trainers, channel.receiver(served := blank()))
    assert_serves(served, 1)


def test_ctrl_c_ends_the_waits_for_an_async_sync(channel):
    sender = channel.sender(trained(1))
    future = sender.sync_async()
    for method in ("sync", "sync_async", "close"):
        with interrupted_in(method):
            getattr(sender, method)()
    assert "closed" in str(future.exception(PATIENCE_S))


def test_ctrl_c_just_as_a_wait_lets_go_of_the_lock_is_still_ctrl_c(channel, monkeypatch):
    sender = channel.sender(trained(1))
    changed = sender._station._changed

    def release_and_be_interrupted():
        sender._station.lock.release()
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(changed, "_release_save", release_and_be_interrupted)
        sender.sync()
    deliver(sender, channel.receiver(served := blank()))
    assert_serves(served, 1)

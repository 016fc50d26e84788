"""Ctrl-C at the worst moments."""

import gc
import re
import signal
import sys
from contextlib import contextmanager

import pytest

from tests.faults.players import PATIENCE_S
from tests.faults.roles import Rollout
from tests.faults.stage import Stage, serves
from weightsync import SyncTimeout
from weightsync._native import engine as native
from weightsync.engine import Engine

MARK = "rollout rank {}: its swap() was interrupted"


class Interruptible(Rollout):
    def wait(self, version, timeout):
        return self._receiver.wait(version, timeout=timeout)

    def swap_until_decided(self, version):
        """Ctrl-C comes when the lead's decision is in, and before the weights change."""
        with interrupt_at(lambda frame, value: frame.f_code.co_name == "verdict" and value is not None):
            self._receiver.swap(version)
        return self._receiver.version

    def swap_until_entered(self, version):
        """Ctrl-C comes as soon as the call has begun to count, and before anything is decided."""
        with interrupt_at(lambda frame, _: frame.f_code.co_name == "_swap" and self._receiver._rank._meeting):
            self._receiver.swap(version)
        return self._receiver.version


@contextmanager
def interrupt_at(is_the_moment, events=("return", "c_return")):
    """Sends this thread SIGINT at the first of these events of the profiler for which that is true."""

    def watch(frame, event, value):
        if event in events and is_the_moment(frame, value):
            sys.setprofile(None)
            signal.raise_signal(signal.SIGINT)

    sys.setprofile(watch)
    try:
        with pytest.raises(KeyboardInterrupt):
            yield
    finally:
        sys.setprofile(None)


@pytest.mark.parametrize("rank", [0, 1])
@pytest.mark.parametrize("moment", ["swap_until_entered", "swap_until_decided"])
def test_an_interrupted_swap_is_named_without_a_wait_and_the_next_swap_ends_it(stage, moment, rank):
    healthy, replica = stage.replica("healthy"), stage.cast(stage.group("a", 2), Interruptible, replica="a")
    trainers = stage.trainers()
    first = stage.sync(trainers)
    assert replica[rank].call(moment, first.version) == 0
    assert serves(replica[1 - rank], first)

    synced = stage.sync(trainers)  # Its timeout is longer than the test.
    assert synced.failed["a"].startswith(MARK.format(rank))
    assert serves(healthy, synced)
    with pytest.raises(SyncTimeout, match=re.escape(MARK.format(rank))):
        replica[1 - rank].call("wait", synced.version, timeout=0)

    assert replica.call("swap") == (first.version, first.step)
    assert serves(replica, stage.sync_until(trainers, "a"))


@pytest.mark.parametrize("kind", ["Link", "Inbox"])
def test_an_open_link_or_inbox_that_ctrl_c_drops_is_not_freed_under_the_progress_thread(transport, kind):
    with Stage() as stage:
        assert stage.player("clumsy").run(_drop_and_go_on, transport, kind) == (1, b"hello")


def _drop_and_go_on(transport, kind):
    """Gives how many native objects outlived the call that made them, and what a later write left in its region."""
    target, source, memory = Engine(transport), Engine(transport), bytearray(5)  # Closed by this process's end.
    region, cls = target.register(memory), getattr(native, kind)
    before = _count(cls)
    # At the very next call or return, so that nothing has stored it yet that could close it.
    with interrupt_at(lambda *_: _count(cls) > before, ("call", "c_call", "return", "c_return")):
        source.connect(region.descriptor) if kind == "Link" else target.register(bytearray(5))
    gc.collect()
    kept = _count(cls) - before
    source.connect(region.descriptor).write(b"hello", imm=1)
    target.counter.wait(1, timeout=PATIENCE_S)
    return kept, bytes(memory)


def _count(cls):
    return sum(type(each) is cls for each in gc.get_objects())

"""Calls with bad arguments, or at a bad time, get an error: never a hang, a crash or a silent loss."""

import math
import os
import queue
import signal
import threading

import numpy as np
import pydantic
import pytest

from tests.weightsync.engine.suite import PATIENCE_S
from weightsync import TransportError
from weightsync._native.engine import MAX_MESSAGE_BYTES
from weightsync.engine import COPY, Descriptor, Engine, Pages, Progress, Segments, Share, Watcher


@pytest.fixture
def link(engine):
    return engine.connect(engine.register(bytearray(64)).descriptor)


def test_a_message_is_measured_in_bytes(link):
    with pytest.raises(ValueError, match=f"not {8 * MAX_MESSAGE_BYTES}"):
        link.send(np.zeros(MAX_MESSAGE_BYTES, np.int64))


def test_a_fraction_is_not_rounded_to_a_place_or_a_count(engine, link):
    whole = Pages([0, 1], 2)
    for call in (
        lambda: link.write(b"x", 2.5),
        lambda: link.write(b"x", imm=2.5),
        lambda: link.write_pages(b"abcd", 1.5, whole, whole),
        lambda: link.write_pages(b"abcd", 1, whole, Pages([0, 1], 0.5)),
        lambda: link.write_pages(b"abcd", 1, Pages([0, 1], 1, 0.5), whole),
        lambda: engine.counter.expect(1, 0.5),
    ):
        with pytest.raises(TypeError, match="float"):
            call()


def test_numpy_integers_will_do(engine, link):
    for share in Share.whole(np.uint8(7)).split(np.int32(3)):
        link.write(b"x", np.uint8(63), imm=share)
    engine.counter.wait(np.int64(7), np.int8(1), timeout=PATIENCE_S)
    assert engine.counter.arrived(np.uint32(7)) == 0


def test_a_share_cannot_be_divided_into_nothing_or_into_more_than_it_is():
    share = Share.whole(1).part(3)
    for divide in share.split, share.part:
        for number in 0, 4:
            with pytest.raises(ValueError, match=f"1 to 3.* not {number}"):
                divide(number)


def test_the_cpu_will_do_as_a_device():
    memory, copies = np.zeros(8, np.uint8), np.zeros(0, COPY)
    segments = Segments(np.array([0]), np.array([8]), np.array([memory.ctypes.data]), memory, device="cpu")
    with Engine("shm", device="cpu") as engine:
        engine.connect(engine.register(segments).descriptor).prepare(copies, device="cpu").submit(imm=1)
        engine.counter.wait(1, timeout=PATIENCE_S)
    (progress := Progress("cpu")).advance(2)
    assert progress.word[0] == 2


def test_a_descriptor_is_checked_alone_and_inside_a_model(engine):
    model, text = pydantic.create_model("Card", to=(Descriptor, ...)), engine.mailbox.to_json()
    for read in Descriptor.from_json, lambda text: model.model_validate_json(f'{{"to":{text}}}').to:
        assert read(text) == engine.mailbox
        with pytest.raises(ValueError, match="nbytes"):
            read(text.replace('"nbytes":0', '"nbytes":-1'))


def test_a_wait_may_have_no_deadline_but_a_count_has_a_limit(engine, link):
    threading.Timer(0.05, link.write, [b"x"], {"imm": 1}).start()
    engine.counter.wait(1, timeout=math.inf)
    with pytest.raises(ValueError, match="a count 64"):
        engine.counter.expect(1, 1 << 64)


def test_an_immediate_is_void_until_it_is_forgotten(engine):
    """The parts of a write come before its count, so the first count to fail need not be the one at fault."""
    memory = np.zeros(8, np.uint8)
    region = engine.register(Segments(np.array([8]), np.array([8]), np.array([memory.ctypes.data]), memory))
    link = engine.connect(region.descriptor)
    for offset in (0, 8):
        link.write(b"x", offset, imm=1)
        with pytest.raises(TransportError, match="left its region"):
            engine.counter.wait(1, timeout=PATIENCE_S)
    engine.counter.forget(1)
    link.write(b"x", 8, imm=1)
    engine.counter.wait(1, timeout=PATIENCE_S)


def test_a_closed_engine_expects_nothing(engine):
    earlier = engine.counter.expect(1)
    engine.close()
    assert isinstance(earlier.exception(0), TransportError)
    for call in (lambda: engine.counter.expect(1), lambda: engine.counter.wait(1, timeout=PATIENCE_S)):
        with pytest.raises(TransportError, match="closed"):
            call()


def test_a_callback_that_waits_for_a_count_is_refused(engine, link):
    errors = queue.Queue()

    def wait(_):
        try:
            engine.counter.wait(2, timeout=PATIENCE_S)
        except RuntimeError as error:
            errors.put(error)

    engine.counter.expect(1).add_done_callback(wait)
    link.write(b"x", imm=1)
    assert "use `expect`" in str(errors.get(timeout=PATIENCE_S))


def test_a_write_fails_if_a_signals_handler_closes_its_link_and_port_halfway(engine, link, monkeypatch):
    write = link._rails._write

    def close_and_write(*arguments):
        for each in [*engine._core.open, *engine._core.transports.ports.values()]:
            each.close()
        write(*arguments)

    monkeypatch.setattr(link._rails, "_write", close_and_write)
    page = Pages([0], 1)
    assert isinstance(link.write_pages(b"x", 1, page, page).exception(PATIENCE_S), TransportError)


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_forked_child_can_close_what_it_inherits_but_not_use_it(engine):
    region, pin = engine.register(bytearray(8)), engine.pin(bytearray(8))
    link = engine.connect(region.descriptor)
    link.write(b"x").result(PATIENCE_S)
    if not (child := os.fork()):
        try:
            signal.signal(signal.SIGALRM, signal.SIG_DFL)
            signal.alarm(PATIENCE_S)
            with region, pin, link:
                for call in (lambda: link.write(b"x"), lambda: engine.counter.wait(1, timeout=0)):
                    with pytest.raises(TransportError, match="forked"):
                        call()
            os._exit(0)
        finally:
            os._exit(1)
    assert os.waitpid(child, 0)[1] == 0
    link.write(b"x", imm=1)
    engine.counter.wait(1, timeout=PATIENCE_S)


def test_a_watcher_survives_a_bad_expectation_and_may_be_closed_by_its_callback():
    word = np.zeros(1, np.int64)
    with Watcher(word, lambda old, new: watcher.close()) as watcher:
        with pytest.raises(TypeError):
            watcher.expect(None)
        seen, unseen = watcher.expect(1), watcher.expect(2)
        word[0] = 1
        assert seen.result(PATIENCE_S) == 1
        assert isinstance(unseen.exception(PATIENCE_S), TransportError)


def test_the_wrong_type_of_argument_is_named(engine, link):
    with pytest.raises(TypeError, match="takes a Descriptor, not str"):
        engine.connect(engine.mailbox.to_json())
    with pytest.raises(TypeError, match="must each be a Pages"):
        link.write_pages(b"ab", 1, [0], [1])
    with pytest.raises(ValueError, match="beyond any memory"):
        Pages(np.array([1 << 63], np.uint64), 1)


def test_a_signals_handler_may_close_the_engine_in_the_middle_of_a_call(engine, link):
    with engine._core.lock:
        engine.close()
    assert isinstance(link.broken.exception(PATIENCE_S), TransportError)


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_child_can_close_a_link_that_another_thread_was_using_at_the_fork(engine, link):
    holds, forked = threading.Event(), threading.Event()

    def use():
        with engine._core.lock:
            holds.set()
            forked.wait(PATIENCE_S)

    threading.Thread(target=use).start()
    holds.wait(PATIENCE_S)
    if not (child := os.fork()):
        signal.signal(signal.SIGALRM, signal.SIG_DFL)
        signal.alarm(PATIENCE_S)
        link.close()
        os._exit(0)
    forked.set()
    assert os.waitpid(child, 0)[1] == 0

"""Locked memory, many links, memory that is out of reach, and bad input."""

import ctypes
import logging
import mmap
import os
import queue
import resource
import socket
import struct
from contextlib import ExitStack
from dataclasses import replace
from logging.handlers import BufferingHandler

import numpy as np
import pytest

from tests.rdma.rig import PATIENCE_S, Route, descriptors, eventually, pinned_bytes, queue_pairs
from tests.transports import listening_at
from weightsync import TransportError
from weightsync._native import engine as native
from weightsync.engine import MAX_MESSAGE_BYTES, Engine, barrier, region
from weightsync.engine.memory import Stretch
from weightsync.engine.transports import RECEIVE_BYTES

MIB = 1 << 20
NOBODY = 65534
CARD = struct.Struct("<8sQ16sIIHBBiQQ")  # verbs_card, in verbs.h.


def limit_locked(nbytes):
    resource.setrlimit(resource.RLIMIT_MEMLOCK, (nbytes, nbytes))
    if not os.geteuid():
        os.setuid(NOBODY)


def refusal(call, *args, **kwargs):
    with pytest.raises(TransportError) as raised:
        call(*args, **kwargs)
    return str(raised.value)


def test_too_little_locked_memory_is_explained_and_auto_falls_back(engine, child):
    def main(pipe):
        limit_locked(8 * MIB)
        pipe.send(refusal(Engine, "verbs"))
        logging.getLogger("weightsync").addHandler(log := BufferingHandler(100))
        with Engine() as auto:
            # As if the peer were another user's, which rules shm out.
            remote = replace(auto.mailbox, scope=auto.mailbox.scope + "0")
            links = [auto.connect(remote) for _ in range(2)]
            barrier(links, imm=1).result(PATIENCE_S)
            pipe.send(([link.transport for link in links], [record.getMessage() for record in log.buffer]))

    limited = child(main)
    error = limited.receive().removeprefix("verbs is unavailable: ")
    assert "needs 320 MiB more of locked memory" in error and "0 of its 8 MiB" in error and "ulimit -l" in error
    transports, log = limited.receive()
    assert transports == ["tcp", "tcp"]
    assert [line for line in log if "verbs" in line] == [f"using tcp, which is slower than verbs: {error}"]


def test_a_registration_that_the_second_nic_refuses_is_undone(nics, child, monkeypatch):
    if len(nics) < 2:
        pytest.skip("needs two RDMA NICs")
    monkeypatch.setenv("WEIGHTSYNC_NICS", ",".join(nics[:2]))

    def main(pipe):
        limit_locked(256 * MIB)
        with Engine("verbs", ring_bytes=8 * MIB) as engine:
            memory, before = bytearray(16 * MIB), pinned_bytes()
            limit_locked(before + 24 * MIB)
            pipe.send(refusal(engine.register, memory))
            region.require_locked = lambda nbytes: None  # As when another thread takes the room after the check.
            pipe.send([refusal(engine.register, memory), refusal(engine.pin, memory)])
            pipe.send(pinned_bytes() - before)
            Route(engine, engine).check()
            pipe.send("usable")

    limited = child(main)
    assert "needs 32 MiB more of locked memory" in limited.receive()
    assert all("locked memory" in error and "ulimit -l" in error for error in limited.receive())
    assert limited.receive() == 0
    assert limited.receive() == "usable"


def test_many_links_lock_no_more_at_their_target_and_a_flood_loses_nothing(engine, child):
    def main(pipe):
        with Engine("verbs") as source:
            links = [source.connect(target.mailbox) for _ in range(300)]
            barrier(links, imm=1).result(PATIENCE_S)
            floods = [link.send(bytes(MAX_MESSAGE_BYTES // 8)) for link in links]
            link = source.connect(descriptor)
            floods += [link.write(bytes(600), imm=2) for _ in range(500)]
            pipe.send([str(each.exception()) for each in floods if each.exception(PATIENCE_S)])
            pipe.recv()

    messages, before = queue.Queue(), pinned_bytes()
    target = engine(on_message=messages.put)
    descriptor = target.register(bytearray(600)).descriptor
    assert child(main).receive() == []
    target.counter.wait(1, 300, timeout=PATIENCE_S)
    target.counter.wait(2, 500, timeout=PATIENCE_S)
    eventually(lambda: messages.qsize() == 300)
    assert queue_pairs() == 301
    # A real NIC's queue pairs lock a page or two each.
    assert pinned_bytes() - before <= RECEIVE_BYTES + 301 * 2 * mmap.PAGESIZE


def test_a_gpu_that_the_nic_cannot_reach_is_not_direct_and_cannot_be_pinned(engine):
    """To a kernel without peermem, a GPU's addresses are just such a stretch without pages."""
    [port] = engine()._core.transports.ports.values()
    with mmap.mmap(-1, MIB) as reserved, socket.socket() as no_dmabuf:
        pointer = np.frombuffer(reserved, np.uint8).ctypes.data
        assert not ctypes.CDLL(None).mprotect(ctypes.c_void_p(pointer), MIB, 0)
        for dmabuf in -1, no_dmabuf.fileno():
            stretch = Stretch(pointer, MIB, on_device=True, dmabuf=dmabuf)
            inbox = native.Inbox(port, 1, np.array([[0, MIB, pointer]]), stretch, -1, 0)
            inbox.close()
            assert not inbox.direct
            with pytest.raises(OSError, match="not supported"):
                native.Pin(port, stretch)


def call(stack, descriptor):
    host, port = listening_at(descriptor)
    assert host == descriptor.host == "127.0.0.1"
    return stack.enter_context(socket.create_connection((host, port), PATIENCE_S))


def test_a_wrong_card_gets_no_queue_pair(engine):
    target = engine()
    fields = {"magic": b"wsverbs1", "key": target.mailbox.key, "gid": bytes(16), "qp": 99, "packet": 0, "lid": 0}
    fields |= {"mtu": 3, "layer": 1, "error": 0, "base": 0, "rkey": 0}
    with ExitStack() as stack:
        for change in {"magic": b"GET / HT"}, {"key": target.mailbox.key ^ 1}:
            (caller := call(stack, target.mailbox)).sendall(CARD.pack(*(fields | change).values()))
            assert caller.recv(100) == b""
        for change in {}, {"qp": 1}, {"qp": 1 << 24}, {"packet": 1 << 24}, {"mtu": 0}, {"mtu": 6}, {"layer": 2}:
            (caller := call(stack, target.mailbox)).sendall(CARD.pack(*(fields | change).values()))
            answer = dict(zip(fields, CARD.unpack(caller.recv(CARD.size, socket.MSG_WAITALL)), strict=True))
            assert answer["error"] and not answer["qp"] and caller.recv(100) == b""
    assert not queue_pairs()


def test_callers_that_never_finish_their_card_are_bounded_and_keep_nobody_out(engine):
    target = engine()
    route, before = Route(target, target), descriptors()
    with ExitStack() as stack:
        callers = [call(stack, target.mailbox) for _ in range(200)]
        for caller in callers:
            caller.sendall(b"w")
        route.check()
        assert descriptors() - before <= len(callers) + 64 + 2
    eventually(lambda: descriptors() - before == 2)


def test_an_address_that_is_none_breaks_its_link(engine):
    source = engine()
    for address in "", "02", "00" * 16, "ff" * 64:
        door = source.mailbox._doors[0]._replace(address=address)
        link = source.connect(replace(source.mailbox, _doors=(door,)))
        assert "family" in str(link.send(b"x").exception(PATIENCE_S))


@pytest.mark.parametrize(("name", "value"), [("TRAFFIC_CLASS", "256"), ("SERVICE_LEVEL", "gold"), ("TIMEOUT", "0")])
def test_a_bad_setting_is_named(monkeypatch, name, value):
    monkeypatch.setenv(f"WEIGHTSYNC_VERBS_{name}", value)
    assert f"WEIGHTSYNC_VERBS_{name} must be a whole number from" in refusal(Engine, "verbs")


def test_a_traffic_class_is_taken(engine, monkeypatch):
    monkeypatch.setenv("WEIGHTSYNC_VERBS_TRAFFIC_CLASS", "106")
    Route(engine(), engine()).check()

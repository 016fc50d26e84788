"""How rails pair up, and how a link copes with those that do not work."""

import os
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from tests.transports import rails_of, require
from tests.weightsync.engine.suite import PATIENCE_S
from weightsync.engine import Engine, topology
from weightsync.engine.rails import pair


@pytest.mark.parametrize(
    ("ours", "theirs", "pairs"),
    [
        (["", ""], ["", ""], [(0, 0), (1, 1)]),
        ([""], ["", "", ""], [(0, 0), (0, 1), (0, 2)]),
        (["", "", "", ""], ["", ""], [(0, 0), (1, 1), (2, 0), (3, 1)]),
        (["10.0.1.1", "10.0.2.1"], ["10.0.2.9", "10.0.1.9"], [(0, 1), (1, 0)]),
        (["10.0.0.4", "10.0.0.130"], ["10.0.0.5", "10.0.0.6"], [(0, 0), (1, 1)]),
        (["10.0.0.1", "10.0.0.5"], ["10.0.0.6", "10.0.0.2"], [(0, 1), (1, 0)]),
        (["fd00:1::1", "fd00:2::1"], ["fd00:2::2", "fd00:1::2"], [(0, 1), (1, 0)]),
    ],
)
def test_every_nic_gets_a_partner_in_its_own_subnet(ours, theirs, pairs):
    assert pair(ours, theirs) == pairs


@pytest.mark.parametrize(("ours", "theirs"), [(1, 3), (4, 2), (2, 3)])
def test_the_two_ends_may_have_different_numbers_of_rails(ours, theirs):
    nics, values = [f"127.0.0.{last}" for last in range(1, 5)], np.arange(500_001, dtype=np.int64)
    landed = np.zeros_like(values)
    with Engine(require("tcp"), nics=nics[:ours]) as source, Engine("tcp", nics=nics[:theirs]) as target:
        link = source.connect(target.register(landed).descriptor)
        link.write(values, imm=1)
        target.counter.wait(1, timeout=PATIENCE_S)
        assert np.array_equal(landed, values)
        link.cancel().result(PATIENCE_S)
        assert target.counter.arrived(1) == 0


@pytest.mark.parametrize("dead", [0, 1])
def test_a_rail_that_does_not_answer_carries_nothing(dead, inbox):
    nics, values = ["127.0.0.1", "127.0.0.2"], np.arange(500_001, dtype=np.int64)
    landed = np.zeros_like(values)
    with Engine(require("tcp"), nics=nics) as source, Engine("tcp", nics=nics, on_message=inbox.put) as target:
        with target.register(bytearray(1)) as gone:
            live = target.register(landed).descriptor
        doors = list(live._doors)
        doors[dead] = gone.descriptor._doors[dead]
        link = source.connect(replace(live, _doors=tuple(doors)))
        link.send(b"first")
        link.write(values, imm=1).result(PATIENCE_S)
        target.counter.wait(1, timeout=PATIENCE_S)
        assert np.array_equal(landed, values) and inbox.get(timeout=PATIENCE_S) == b"first"
        assert rails_of(link) == 1


def test_a_rails_thread_runs_on_its_nics_cpus_and_the_callers_stays_free(monkeypatch):
    before, choose = os.sched_getaffinity(0), topology.choose
    near = frozenset({max(before)})
    monkeypatch.setattr(topology, "choose", lambda *a, **k: [replace(nic, cpus=near) for nic in choose(*a, **k)])
    tasks = set(Path("/proc/self/task").iterdir())
    with Engine("shm"):
        new = set(Path("/proc/self/task").iterdir()) - tasks
        (thread,) = (int(task.name) for task in new if "ws-progress" in (task / "comm").read_text())
        assert os.sched_getaffinity(thread) == near
    assert os.sched_getaffinity(0) == before

"""Queue pairs that really fail."""

from concurrent.futures import wait
from dataclasses import replace

import numpy as np
import pytest

from tests.rdma.rig import PATIENCE_S, Route, eventually, indirect, queue_pairs
from tests.transports import rails_of


def test_a_remote_access_error_breaks_that_link_alone(engine):
    source, target = engine(), engine()
    route = Route(source, target).check()
    wrong = source.connect(replace(route.region.descriptor, nbytes=1 << 20))
    # The NIC's refusal races the peer's word that its queue pair has failed.
    error = str(wrong.write(bytes(1000), route.landed.nbytes - 999, imm=1).exception(PATIENCE_S))
    assert "left its region" in error or "queue pair failed" in error
    assert wrong.broken.exception(PATIENCE_S)
    route.check()
    Route(source, target).check()
    assert target.counter.arrived(1) == 0


def test_a_path_that_loses_everything_breaks_its_busy_link_alone(cable, engine):
    source, near, far = engine(0), engine(0), engine(1)
    busy, idle, other = (Route(source, target).check() for target in (far, far, near))
    cable.lose_packets()
    lost = busy.link.write(busy.values, imm=1)
    other.check()
    assert "no answer" in str(lost.exception(PATIENCE_S))
    assert busy.link.broken.exception(PATIENCE_S)
    cable.mend()
    for route in idle, other, Route(source, far):
        route.check()
    assert far.counter.arrived(1) == 0


def test_a_short_loss_is_not_noticed(cable, engine, monkeypatch):
    monkeypatch.delenv("WEIGHTSYNC_VERBS_TIMEOUT")
    route = Route(engine(0), far := engine(1)).check()
    cable.lose_packets()
    write = route.link.write(route.values, imm=1)
    with pytest.raises(TimeoutError):
        write.result(0.3)
    cable.mend()
    write.result(PATIENCE_S)
    route.check()
    assert far.counter.arrived(1) == 1


def test_a_port_that_goes_down_and_comes_back_costs_only_the_links_that_were_used(cable, engine):
    source, target = engine(0), engine(1)
    busy, idle = Route(source, target).check(), Route(source, target).check()
    cable.unplug()
    assert busy.link.write(busy.values, imm=1).exception(PATIENCE_S)
    assert "port is down" in str(source.connect(target.mailbox).send(b"x").exception(PATIENCE_S))
    cable.mend()
    idle.check()
    Route(source, target).check()


@pytest.mark.parametrize("end", [0, 1], ids=["writer", "target"])
def test_an_idle_queue_pair_that_is_ruined_is_made_again_unnoticed(cable, engine, end):
    route = Route(engine(0), engine(1)).check()
    assert queue_pairs() == 2
    cable.set_address(end, present=False)
    try:
        eventually(lambda: not queue_pairs())
    finally:
        cable.set_address(end, present=True)
    route.check()
    assert not route.link.broken.done()


def test_ends_with_different_mtus_use_the_lower(cable, engine):
    cable.lower_mtu()
    small, large = engine(1), engine(0)
    Route(large, small).check()
    Route(small, large).check()


def test_links_that_die_in_the_middle_of_a_frame_give_their_receives_back(cable, engine, monkeypatch):
    """Without acknowledgements, Soft-RoCE stops after 128 packets, which at this MTU are half of each frame."""
    monkeypatch.setenv("WEIGHTSYNC_VERBS_TIMEOUT", "26")
    cable.lower_mtu()
    source, target, values = engine(0), engine(1), np.ones(1 << 18, np.uint8)
    descriptor = target.register(indirect(np.zeros(values.nbytes + 1, np.uint8))).descriptor
    route = Route(target, target).check()
    cable.lose_packets(sent_by=1)
    links = [source.connect(descriptor) for _ in range(100)]
    for link in links:
        link.write(values)
    eventually(lambda: wait([route.link.write(b"")], 1).not_done)
    target.connect(target.mailbox).send(b"has receives of its own").result(PATIENCE_S)
    for link in links:
        link.close()
    route.check()


@pytest.mark.parametrize(("ours", "theirs"), [((0,), (0, 1)), ((0, 1), (1,))])
def test_the_two_ends_may_have_different_numbers_of_rails(engine, ours, theirs):
    route = Route(engine(*ours), engine(*theirs), nbytes=(1 << 20) + 1).check()
    eventually(lambda: rails_of(route.link) == 2)
    route.check()


def test_a_new_link_does_without_a_rail_that_has_failed(cable, engine):
    source, target = engine(0), engine(0, 1)
    route = Route(source, target)
    eventually(lambda: rails_of(route.link) == 2)
    cable.lose_packets()
    assert route.link.write(route.values, imm=1).exception(PATIENCE_S)
    assert rails_of(Route(source, target).check().link) == 1
    assert target.counter.arrived(1) == 0

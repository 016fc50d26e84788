"""Several tcp rails between two network namespaces. The interfaces' own counters say where the bytes went."""

import random
from contextlib import ExitStack

import pytest

from tests.faults.players import PATIENCE_S, eventually
from tests.transports import rails_of, require
from tests.veth import RAILS, two_hosts
from weightsync import SyncTimeout, TransportError
from weightsync.engine import Engine, SharedMemory

NBYTES = (8 << 20) + 5


class Pair:
    """A source on the near host, and a target on the far one."""

    def __init__(self, stack, near, far):
        self.near, self.far, self._stack = near, far, stack
        self._rng = random.Random(0)

    def start(self, ours=RAILS, theirs=RAILS):
        for host, rails in (self.near, ours), (self.far, theirs):
            host.keep_only(rails)
        self.source, self.target = (
            self._stack.enter_context(host.call(Engine, "tcp", host=host.address("store"), nics=host.rails))
            for host in (self.near, self.far)
        )
        self.memory = SharedMemory(NBYTES)
        self.region = self.far.call(self.target.register, self.memory)

    def connect(self, rails):
        """A link, once that many of its rails have answered."""
        link = self.near.call(self.source.connect, self.region.descriptor)
        eventually(lambda: rails_of(link) == rails, f"{rails} rails")
        return link

    def shares_of_a_write(self, link, imm=1):
        """What part of one large write each rail carried. The write must be exact, and count once."""
        payload = self._rng.randbytes(NBYTES)
        with self.far.metered() as nbytes:
            sent = link.write(payload, imm=imm)
            self.target.counter.wait(imm, timeout=PATIENCE_S)
            assert self.holds(payload)
        sent.result(PATIENCE_S)
        assert not self.is_counted(imm)
        return pytest.approx([each / NBYTES for each in nbytes], abs=0.04)

    def holds(self, payload):
        return bytes(memoryview(self.memory.mapping)[: len(payload)]) == payload

    def is_counted(self, imm):
        try:
            self.target.counter.wait(imm, timeout=0.02)
        except SyncTimeout:
            return False
        return True


@pytest.fixture
def pair(monkeypatch):
    for name in "WEIGHTSYNC_NICS", "WEIGHTSYNC_HOST":
        monkeypatch.delenv(name, raising=False)
    require("tcp")
    with two_hosts() as (near, far), ExitStack() as stack:
        yield Pair(stack, near, far)


def evenly(rails):
    return [1 / len(rails) if rail in rails else 0 for rail in RAILS]


@pytest.mark.parametrize("count", [2, 3, 4])
def test_a_large_write_is_striped_evenly_and_counts_once(pair, count):
    pair.start(RAILS[:count], RAILS[:count])
    assert pair.shares_of_a_write(pair.connect(count)) == evenly(RAILS[:count])


def test_small_writes_are_spread(pair):
    pair.start()
    link, payload, size = pair.connect(4), random.Random(1).randbytes(2 << 20), 16 << 10
    with pair.far.metered() as nbytes:
        for offset in range(0, len(payload), size):
            link.write(payload[offset : offset + size], offset, imm=1)
        pair.target.counter.wait(1, len(payload) // size, timeout=PATIENCE_S)
    assert pair.holds(payload) and not pair.is_counted(1)
    assert [each / sum(nbytes) for each in nbytes] == pytest.approx(evenly(RAILS), abs=0.04)


def test_rails_pair_up_by_subnet_whatever_their_order(pair):
    pair.start(RAILS, ("rail2", "rail0", "rail3", "rail1"))
    # Linux would accept a packet for one rail's address from another rail's.
    for rail in RAILS:
        pair.far.run("nft", f'add rule inet faults input iifname "{rail}" ip saddr != {pair.near.address(rail)} drop')
    assert pair.shares_of_a_write(pair.connect(4)) == evenly(RAILS)


@pytest.mark.parametrize(
    ("ours", "theirs"), [(RAILS, ("rail3", "rail1")), (("rail1", "rail2"), RAILS), (("rail2",), RAILS[:3])]
)
def test_ends_with_different_numbers_of_rails_use_the_subnets_that_both_have(pair, ours, theirs):
    pair.start(ours, theirs)
    common = set(ours) & set(theirs)
    assert pair.shares_of_a_write(pair.connect(len(common))) == evenly(common)


@pytest.mark.parametrize("rail", ["rail0", "rail2"])
@pytest.mark.parametrize("fault", ["unplugged here", "unplugged there", "silent"])
def test_a_new_link_avoids_a_rail_that_is_down_until_it_is_repaired(pair, rail, fault):
    pair.start()
    {"unplugged here": pair.near.unplug, "unplugged there": pair.far.unplug, "silent": pair.far.drop}[fault](rail)
    assert pair.shares_of_a_write(pair.connect(3)) == evenly(set(RAILS) - {rail})
    pair.near.repair()
    pair.far.repair()
    assert pair.shares_of_a_write(pair.connect(4)) == evenly(RAILS)


@pytest.mark.parametrize(("rail", "unplugged"), [("rail0", False), ("rail0", True), ("rail3", False)])
def test_a_write_that_loses_a_rail_halfway_is_not_counted_and_the_next_link_works(pair, rail, unplugged):
    pair.start()
    link, index = pair.connect(4), RAILS.index(rail)
    pair.far.drop(rail, after_bytes=NBYTES // 16)
    link.write(bytes(NBYTES), imm=1)

    def all_that_can_has_landed():
        return all(each > NBYTES // (16 if at == index else 4) for at, each in enumerate(pair.far.received()))

    eventually(all_that_can_has_landed, "the other stripes")
    if unplugged:
        pair.far.unplug(rail)
    assert not pair.is_counted(1)
    link.close()
    assert isinstance(link.broken.exception(PATIENCE_S), TransportError)

    # The same immediate: the stripes that did land must not add up with those of the next write.
    assert pair.shares_of_a_write(pair.connect(3), imm=1) == evenly(set(RAILS) - {rail})


def test_an_engine_starts_while_one_of_its_interfaces_is_down(pair):
    pair.near.unplug("rail0")
    pair.far.unplug("rail1")
    pair.start()
    assert pair.shares_of_a_write(pair.connect(2)) == evenly(RAILS[2:])

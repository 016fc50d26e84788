import threading

import pytest
import torch

from tests.channels import Channel, blank, deliver, split
from tests.drift import SHAPES, assert_holds, load, nbytes, nudge, start
from tests.transports import on_each
from weightsync.rollout.relay import Relay

transport = on_each("tcp")


@pytest.fixture
def channel(transport):
    with Channel(transport=transport, timeout=4) as opened:
        yield opened


def fleet(channel, count, **options):
    served = [split(blank(SHAPES, torch.bfloat16), 2, dim=-1) for _ in range(count)]
    return served, [channel.replica(f"r{index}", each, **options) for index, each in enumerate(served)]


def copies(reports, whole):
    return sum(report.nbytes for report in reports) / nbytes(whole)


@pytest.mark.parametrize(("delta", "mode"), [(False, "flip"), (True, "flip"), (True, "copy")])
def test_like_replicas_cost_the_trainers_one_copy(channel, delta, mode):
    whole, source = start(), split(start(torch.float32), 2)
    (served, replicas), trainers = fleet(channel, 3, mode=mode), channel.trainers(source, delta=delta, min_replicas=3)
    for version in (1, 2, 3):
        nudge(whole, version)
        load(source, whole)
        sent = copies(deliver(trainers, *replicas), whole)
        assert_holds(served, whole)
        assert sent < 1 / 80 if delta and version > 1 else sent == 1


def test_other_layouts_and_replicas_written_in_place_are_not_in_the_chain(channel):
    whole, other = start(), blank(SHAPES, torch.bfloat16)
    served, replicas = fleet(channel, 2)
    in_place = [blank(SHAPES, torch.bfloat16) for _ in range(2)]
    replicas += [channel.receiver(other), *(channel.receiver(each, mode="inplace") for each in in_place)]
    assert copies([deliver(channel.sender(whole, min_replicas=5), *replicas)], whole) == 4
    assert_holds([served, other, in_place], whole)


def test_a_wrong_relay_does_not_make_those_behind_it_go_dense(channel):
    whole = start()
    (served, replicas), sender = fleet(channel, 3), channel.sender(whole, min_replicas=3)
    deliver(sender, *replicas)
    for wrong in served:
        wrong[1][0].tensor[3, 3] += 1
        nudge(whole, sender._lead.highest)
        assert 1 < copies([deliver(sender, *replicas)], whole) < 1.02
        assert_holds(served, whole)


@pytest.mark.parametrize("delta", [False, True])
@pytest.mark.parametrize("fault", ["closes", "stalls"])
def test_those_behind_a_failed_relay_get_the_version_in_the_same_sync(channel, monkeypatch, fault, delta):
    whole = start()
    (served, replicas), sender = fleet(channel, 3), channel.sender(whole, min_replicas=2, delta=delta)
    deliver(sender, *replicas)
    relays = {rank._landing._streams._relay: index for index, replica in enumerate(replicas) for rank in replica}
    pass_on, notes, victim = Relay.pass_on, [], []

    def fail_once(relay, note):
        """The head of the chain gets the first notes."""
        notes.append(relay)
        if len(notes) >= 3 and not victim and relays[relay] == relays[notes[0]]:
            victim.append(relays[relay])
            relay._hop = None
            if fault == "closes":
                threading.Thread(target=replicas[victim[0]].close).start()
        pass_on(relay, note)

    monkeypatch.setattr(Relay, "pass_on", fail_once)
    for version in (2, 3):
        nudge(whole, version)
        report = sender.sync()
        for index in set(range(3)) - set(victim if fault == "closes" else ()):
            assert f"r{index}" in report.delivered
            assert replicas[index].swap() == version
            assert_holds(served[index], whole)
    assert victim

"""Seeded fuzzing of what is read from peers: first bytes, then messages that are well formed but senseless."""

import json
import random
from collections import Counter
from unittest.mock import Mock

import pytest
from pydantic import ValidationError

from tests.simulator.process import Process
from tests.simulator.world import World
from tests.weightsync.protocol.bench import Bench, peer
from weightsync.engine import MAX_MESSAGE_BYTES, Descriptor
from weightsync.engine.descriptor import Door
from weightsync.errors import WeightSyncError
from weightsync.protocol import messages
from weightsync.protocol.delivery import Proof
from weightsync.protocol.messages import Envelope, Failure, Offer, Outcome, Swap, decode, encode
from weightsync.protocol.relays import Site
from weightsync.protocol.roster import Entry, Roster
from weightsync.protocol.trainer_lead import TrainerLead

STRANGER = 1 << 40
DOORS = (Door("tcp", "10.0.0.1", "02001f90", True),)
DESCRIPTOR = Descriptor(host="10.0.0.1", scope="a/b/0", _doors=DOORS, key=7, nbytes=64)
ODD_VALUES = [None, True, -1, 0, 1 << 63, 1 << 64, 10**400, 0.5, 1e308, float("nan"), float("inf"), "", "1", "\0"]
ODD_VALUES += ["\ud800", "x" * 300, "order", [], [[]], [0] * 9, {}, {"kind": "status"}, {"": ""}]
ODD_BYTES = [b'"', b"\\", b"\\u", b"{", b"}", b"[" * 500, b"]", b",", b":", b"\xff", b"\0", b"-", b"e999", b"9" * 5000]


def any_message(generator, peers):
    choice = generator.choice

    def count():
        return choice([0, 1, 2, 3, generator.randrange(30), (1 << 63) - 1])

    def some(make):
        return tuple(make() for _ in range(generator.randrange(4)))

    def key():
        return choice(peers).key

    text = choice(["", "why", "a\nb", "\x01" * 9])
    failure = Failure(choice(messages.Kind.__args__), text)
    maybe_failure, flag = choice([None, None, failure]), choice([False, True])
    attempt, counts = generator.randint(0, messages.MAX_ATTEMPT), some(lambda: generator.randrange(3))
    load = count(), count(), choice([None, *messages.Tier.__args__])
    offer = choice([None, Offer(count(), choice([None, -5]), counts, 0, attempt, *load)])
    targets, named = some(lambda: choice(peers)), some(lambda: ("a", key()))
    state = choice(messages.State.__args__)
    writes = some(key), some(lambda: (key(), failure)), maybe_failure, some(lambda: (key(), attempt)), some(key)
    landing = flag, count() % (1 << 48), count(), count()
    meeting = count(), count(), choice([False, True]), flag
    return choice(
        [
            messages.Progress(count(), flag, count(), *writes),
            messages.Round(some(key), Outcome(count(), count(), named, (("a", text),), named, maybe_failure)),
            messages.Write(
                count(), count(), key(), targets, choice([None, 0.0, 1e300]), attempt, count(), some(key), flag
            ),
            messages.Request(count(), choice(peers), offer, count(), maybe_failure, count()),
            messages.Reply(count(), count(), count(), state, targets, count(), text, maybe_failure, attempt, count()),
            messages.Order(offer, count(), count(), Swap(count(), None, count()), flag, maybe_failure, offer, text),
            messages.Status(count(), choice(peers), count(), (count(), text), 1e300, *meeting, None, *landing),
        ]
    )


def with_odd_bytes(generator, data):
    start = generator.randrange(len(data))
    insert = generator.choice([b"", generator.randbytes(2), generator.choice(ODD_BYTES), data[start // 2 : start]])
    return data[:start] + insert + data[start + generator.choice([0, 1, 4, len(data)]) :]


def with_an_odd_value(generator, value):
    if not value or not isinstance(value, dict | list) or generator.random() < 0.1:
        return generator.choice(ODD_VALUES)
    where = generator.choice(list(value) if isinstance(value, dict) else range(len(value)))
    if generator.random() < 0.1:
        del value[where]
    else:
        value[where] = with_an_odd_value(generator, value[where])
    return value


def mangle(generator, data):
    if generator.random() < 0.5:
        return with_odd_bytes(generator, data)
    header, brace, rest = data.partition(b"{")
    return header + json.dumps(with_an_odd_value(generator, json.loads(brace + rest))).encode()


def test_decode_refuses_or_gives_what_can_be_sent_on():
    generator, results = random.Random(0), Counter()
    for _ in range(5000):
        data = mangle(generator, encode(Envelope(1, 1, 60.0, any_message(generator, [DESCRIPTOR]))))
        try:
            envelope = decode(data)
        except WeightSyncError:
            results["refused"] += 1
        else:
            results["read"] += 1
            assert decode(encode(envelope)) == envelope
    assert min(results["refused"], results["read"]) > 200


def test_a_descriptor_is_refused_or_within_its_bounds():
    generator, results = random.Random(0), Counter()
    for _ in range(8000):
        try:
            read = Descriptor.from_json(mangle(generator, DESCRIPTOR.to_json().encode()))
        except ValidationError:
            results["refused"] += 1
        else:
            results["read"] += 1
            assert 0 <= read.key < 1 << 64 and 0 <= read.nbytes < 1 << 62
            assert all(len(bytes.fromhex(door.address)) <= 64 for door in read._doors)
            assert Descriptor.from_json(read.to_json()) == read
    assert min(results["refused"], results["read"]) > 200


def test_a_failure_that_fills_a_message_leaves_room_to_be_passed_on():
    data = encode(Envelope(1, 1, 60.0, messages.Request(1, DESCRIPTOR, failure=Failure("PlanError", "why"))))
    request = decode(data.replace(b"why", b"x" * (MAX_MESSAGE_BYTES - len(data)))).message
    assert len(request.failure.text) <= messages.MAX_TEXT_BYTES


def busy_world(seed):
    world = World(seed)
    world.add_replica("a", size=2, pause_s=0.05)
    world.add_replica("b", size=2, mode="inplace", pause_s=0.01)
    world.add_trainers(size=2, min_replicas=2, pause_s=0.05)
    world.run(1)
    return world, list(world.network.processes.values())


@pytest.mark.parametrize("seed", range(3))
def test_a_strangers_messages_harm_nothing(seed):
    world, processes = busy_world(seed)
    generator, group, stranger = random.Random(seed), world.groups[0], Process(world, "stranger", 1.0).node.me
    before = len(group.syncs)
    for sequence in range(1, 1000):
        message, victim = any_message(generator, [stranger]), generator.choice(processes)
        # Whoever names a newer epoch is the newer trainer.
        if not (isinstance(message, messages.Request) and message.epoch >= group.entry.epoch):
            victim.input(victim.node.receive, Envelope(stranger.key, sequence, 4.0, message))
        world.run(0.003)
    assert len(group.syncs) > before + 5
    assert all(sync.delivered == {"a", "b"} for sync in group.syncs)


@pytest.mark.parametrize("seed", range(12))
def test_no_message_makes_a_machine_raise_whoever_it_claims_to_be_from(seed):
    world, processes = busy_world(seed)
    generator, sent = random.Random(seed), []
    world.run(generator.random())
    peers = [peer(STRANGER), *(each.node.me for each in processes)]
    for process in processes:  # From here on the machines hear only nonsense.
        process.node._send = lambda _, envelope: sent.append(encode(envelope))
    for sequence in range(1 << 30, (1 << 30) + 400):
        node, sender = generator.choice(processes).node, generator.choice(peers)
        timeout_s = generator.choice([1e-300, 4.0, 1e300])
        node.now += generator.choice([0, 0, 0.01, 1])
        node.receive(decode(encode(Envelope(sender.key, sequence, timeout_s, any_message(generator, peers)))))
        node.forget_strangers()
        node.step()
    assert 0 < max(map(len, sent)) <= MAX_MESSAGE_BYTES


@pytest.mark.parametrize("seed", range(8))
def test_no_reply_about_the_open_version_makes_the_lead_raise_or_offer_what_cannot_be_sent(seed):
    """Random numbers seldom name the open version, so these replies do, and reach the rules of chains and attempts."""
    generator, bench, coordinator = random.Random(seed), Bench(1), Mock()
    lead = bench.add(TrainerLead(bench.node, [peer(2)], coordinator, epoch=1, min_replicas=0))
    coordinator.reserve.side_effect = lambda above, done: done(None)
    coordinator.prove.side_effect = lambda key, done: done(Proof((1,), Site("layout", str(key), 1, 1)))
    keys, attempts = range(10, 16), Counter()
    lead.update(Roster(replicas={str(key): Entry(epoch=1, lead=peer(key)) for key in keys}))
    for _ in range(400):
        bench.hear(2, messages.Progress(lead.outcome.round + 1, waiting=True))
        key, state = generator.choice(keys), generator.choice(["granted"] * 9 + ["misfit"] * 3 + ["whole", "dropped"])
        attempt = attempts[key] if generator.random() < 0.9 else generator.randint(0, messages.MAX_ATTEMPT)
        moved = generator.randrange(3)
        bench.hear(key, messages.Reply(1, lead.highest, lead.highest, state, (peer(99),), attempt=attempt, moved=moved))
        bench.wait(generator.choice([0, 0.1, 0.6]))
        for to, envelope in bench.sent:
            assert decode(encode(envelope)) == envelope
            if isinstance(envelope.message, messages.Request) and envelope.message.offer:
                attempts[to] = envelope.message.offer.attempt
        bench.sent.clear()
    assert lead.outcome.round > 1

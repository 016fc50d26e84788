"""The largest messages that the machines can make fit in one message of the engine."""

import json
from dataclasses import replace
from unittest.mock import Mock

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.weightsync.protocol.bench import Bench, peer
from weightsync._native.engine import MAX_ADDRESS_BYTES
from weightsync.deltas import notes
from weightsync.engine import MAX_MESSAGE_BYTES, Descriptor
from weightsync.engine.descriptor import MAX_DESCRIPTOR_BYTES, Door
from weightsync.errors import WeightSyncError
from weightsync.protocol import messages
from weightsync.protocol.messages import MAX_NAME_BYTES, MAX_REPLICA_RANKS, MAX_REPLICAS, Envelope, Failure, clip
from weightsync.protocol.relays import MAX_CHAIN
from weightsync.protocol.roster import Entry, Roster
from weightsync.protocol.trainer_lead import TrainerLead
from weightsync.protocol.trainer_rank import TrainerRank

COUNT, KEY, STEP, SECONDS = (1 << 63) - 1, (1 << 64) - 1, -(1 << 63), 1.2345678901234567e-300
ATTEMPT = messages.MAX_ATTEMPT
KEYS = range(KEY - MAX_REPLICAS, KEY)
# Four EFA rails with the longest addresses, shm and tcp, and a host name that takes up the rest of the limit.
DOORS = (
    *[Door("efa", "", "ff" * MAX_ADDRESS_BYTES, False)] * 4,
    Door("shm", "", "ff" * 8, False),
    Door("tcp", "", "ff" * 28, False),
)
DESCRIPTOR = Descriptor(host="", scope=f"{'f' * 12}/{'f' * 16}/{1 << 32}", _doors=DOORS, key=KEY, nbytes=(1 << 62) - 1)
DESCRIPTOR = replace(DESCRIPTOR, host="h" * (MAX_DESCRIPTOR_BYTES - len(DESCRIPTOR.to_json())))
OFFER = messages.Offer(COUNT, STEP, (messages.MAX_TRAINER_RANKS,) * MAX_REPLICA_RANKS, messages.MAX_TRAINER_RANKS)
OFFER = replace(OFFER, attempt=ATTEMPT, number=COUNT, epoch=COUNT, tier="storage")

texts = pytest.mark.parametrize("character", ["x", '"', "\n", "\x01", "\U0001f600", "\ud800"], ids=ascii)


def assert_fits(message):
    envelope = Envelope(KEY, COUNT, SECONDS, message)
    data = messages.encode(envelope)
    assert len(data) <= MAX_MESSAGE_BYTES
    assert messages.decode(data) == envelope


def test_a_grant_for_the_largest_replica_fits():
    targets = (DESCRIPTOR,) * MAX_REPLICA_RANKS
    assert_fits(messages.Reply(COUNT, COUNT, COUNT, "granted", targets, attempt=ATTEMPT, moved=COUNT))
    assert_fits(messages.Write(COUNT, COUNT, KEY, targets, SECONDS, ATTEMPT, COUNT, (KEY,) * (MAX_CHAIN - 1)))


def test_the_start_of_a_stream_along_the_longest_chain_fits():
    body = notes.encode_start(COUNT, [DESCRIPTOR] * MAX_CHAIN)
    note = notes.Note(notes.Kind.START, ATTEMPT, messages.MAX_TRAINER_RANKS - 1, 0, COUNT, body)
    assert len(note.encode()) <= MAX_MESSAGE_BYTES


@texts
def test_messages_with_the_longest_failures_fit(character):
    failure = Failure("TransportError", character * 200_000)
    swap = messages.Swap(COUNT, STEP, COUNT, COUNT)
    assert_fits(messages.Request(COUNT, DESCRIPTOR, OFFER, COUNT, failure, COUNT))
    assert_fits(messages.Reply(COUNT, COUNT, COUNT, "dropped", (), COUNT, failure.text, failure))
    assert_fits(messages.Order(OFFER, COUNT, COUNT, swap, False, failure, OFFER, failure.text))
    status = messages.Status(COUNT, DESCRIPTOR, COUNT, (COUNT, failure.text), SECONDS, COUNT, COUNT)
    assert_fits(replace(status, failure=failure, moved=(1 << 48) - 1, awaited=COUNT, prefetched=COUNT))


@texts
def test_the_outcome_fits_when_every_replica_is_unplannable(character):
    bench, coordinator = Bench(1), Mock()
    lead = bench.add(TrainerLead(bench.node, [peer(2)], coordinator, epoch=1, min_replicas=1))
    # Names are printable, so at worst each of their bytes is escaped to two.
    names = (f"{index:0{MAX_NAME_BYTES}b}".translate({48: '"', 49: "\\"}) for index in range(MAX_REPLICAS))
    replicas = {name: Entry(epoch=1, lead=peer(key)) for name, key in zip(names, KEYS, strict=True)}
    bench.hear(2, messages.Progress(1, waiting=True))
    coordinator.reserve.call_args.args[-1](Roster(version=COUNT, replicas=replicas))
    fault = Failure("PlanError", character * 200_000)
    for call in coordinator.prove.call_args_list:
        call.args[-1](fault)
    bench.node.step()

    assert len(lead.outcome.unplannable) == len(lead.outcome.failed) == MAX_REPLICAS
    assert_fits(messages.Round(tuple(KEYS), lead.outcome))


@texts
def test_a_ranks_progress_fits_when_every_write_has_failed(character):
    bench, writer, failure = Bench(2), Mock(), Failure("TransportError", character * 200_000)
    rank = bench.add(TrainerRank(bench.node, peer(1), writer))
    rank.enter(STEP)
    rank.failure = failure
    for key in KEYS:
        rank.receive(1, messages.Write(1, 1, key, (), attempt=ATTEMPT))
        writer.write.call_args.args[-1](failure)

    progress = bench.last_said(messages.Progress)
    assert len(progress.unwritable) == len(progress.attempts) == MAX_REPLICAS
    assert_fits(replace(progress, round=COUNT, preparing=tuple(KEYS)))


def test_a_step_beyond_64_bits_is_refused():
    with pytest.raises(WeightSyncError, match="malformed"):
        messages.decode(messages.encode(Envelope(1, 1, 1.0, messages.Progress(step=1 << 63))))


@given(st.text(), st.integers(8, 40))
def test_clip_keeps_what_fits_and_marks_what_does_not(text, nbytes):
    def size(each):
        return len(json.dumps(each, ensure_ascii=False).encode()) - 2

    clipped = clip(text, nbytes)
    assert size(clipped) <= nbytes
    if size(text) <= nbytes:
        assert clipped == text
    else:
        assert clipped.endswith(" [...]") and text.startswith(clipped.removesuffix(" [...]"))

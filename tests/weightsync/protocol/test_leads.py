from unittest.mock import Mock

import pytest

from tests.weightsync.protocol.bench import TIMEOUT_S, Bench, peer
from weightsync.protocol.delivery import Proof
from weightsync.protocol.messages import Progress, Reply, Request, Round, Status, Write
from weightsync.protocol.node import MIN_BEAT_S
from weightsync.protocol.replica_lead import ReplicaLead
from weightsync.protocol.roster import Entry, Roster
from weightsync.protocol.trainer_lead import TrainerLead

RANK, REPLICA = 2, 7
TRAINERS = Entry(epoch=5, lead=peer(1))


def trainer_lead():
    bench, coordinator = Bench(1), Mock()
    return bench, coordinator, bench.add(TrainerLead(bench.node, [peer(RANK)], coordinator, epoch=5, min_replicas=0))


def replica_lead():
    bench = Bench(1)
    return bench, bench.add(ReplicaLead(bench.node, [peer(1)], "policy", Mock(), inplace=False))


def test_a_round_that_follows_an_interrupted_one_reserves_its_own_version():
    bench, coordinator, lead = trainer_lead()
    bench.hear(RANK, Progress(1, waiting=True))
    bench.hear(RANK, Progress(1, waiting=False))
    bench.hear(RANK, Progress(2, waiting=True))
    roster = Roster().listing(None, TRAINERS)
    for calls in 1, 2:
        assert (coordinator.reserve.call_count, lead.outcome.round) == (calls, 1)
        above, done = coordinator.reserve.call_args.args
        done(roster := roster.reserving(5, above))
        bench.node.step()
    assert (lead.outcome.round, lead.outcome.version) == (2, roster.version)


def test_the_rounds_that_a_rank_has_passed_are_given_up_all_at_once():
    bench, _, lead = trainer_lead()
    bench.hear(RANK, Progress(1 << 40, waiting=True))
    assert lead.outcome.round == (1 << 40) - 1
    assert "left the sync" in lead.outcome.failure.text


def test_the_ranks_that_have_not_entered_a_round_are_known():
    bench = Bench(1)
    lead = bench.add(TrainerLead(bench.node, [peer(2), peer(3), peer(4)], Mock(), epoch=5, min_replicas=0))
    assert lead.absent_ranks == []
    bench.hear(3, Progress(1, waiting=True))
    assert lead.absent_ranks == [0, 2]


def test_replicas_are_kept_when_the_trainers_are_first_on_both_the_old_roster_and_the_new():
    bench, coordinator, lead = trainer_lead()
    lead.update(Roster().listing(None, TRAINERS).listing("a", Entry(epoch=6, lead=peer(REPLICA))))
    coordinator.prove.call_args.args[-1](Proof((1,)))
    lead.update(Roster().listing(None, TRAINERS))
    assert bench.last_said(Round).replicas == (REPLICA,)


def test_a_replica_stops_answering_a_superseded_trainer_that_has_gone():
    bench, _ = replica_lead()
    bench.hear(8, Request(2, peer(8)))
    bench.hear(9, Request(1, peer(9)))
    assert bench.sent[-1][0] == 9
    for _ in range(int(TIMEOUT_S) + 1):
        bench.wait(1.0)
    bench.sent.clear()
    for _ in range(3 * int(TIMEOUT_S)):
        bench.wait(1.0)
    assert {key for key, _ in bench.sent} == {8}


def test_a_request_cannot_have_a_replica_argue_with_itself():
    bench, lead = replica_lead()
    bench.hear(9, Request(2, bench.node.me))
    assert lead.epoch == 0


def test_nobody_can_speak_for_a_node_to_itself():
    bench, lead = replica_lead()
    bench.hear(1, Status(meeting=1))
    assert not lead._decided


def test_a_peers_tiny_timeout_does_not_make_a_node_spin():
    bench, _ = replica_lead()
    bench.hear(9, Status(), timeout_s=1e-300)
    assert bench.node.beat_s == MIN_BEAT_S


@pytest.mark.parametrize(("is_proven", "targets"), [(False, 2), (True, 1), (True, 3)])
def test_a_grant_that_does_not_answer_the_offer_starts_no_write(is_proven, targets):
    bench, coordinator, lead = trainer_lead()
    bench.hear(RANK, Progress(1, waiting=True))
    coordinator.reserve.call_args.args[-1](Roster(version=1, replicas={"a": Entry(epoch=6, lead=peer(REPLICA))}))
    if is_proven:
        coordinator.prove.call_args.args[-1](Proof((1, 1)))
    bench.node.step()
    bench.hear(REPLICA, Reply(5, 1, 1, "granted", (peer(99),) * targets))
    assert not any(isinstance(envelope.message, Write) for _, envelope in bench.sent)
    assert [name for name, _ in lead.outcome.failed] == ["a"]


def test_a_replica_may_apply_its_patches_for_longer_than_the_timeout_but_not_stand_still():
    bench, coordinator, lead = trainer_lead()
    bench.hear(RANK, Progress(1, waiting=True))
    coordinator.reserve.call_args.args[-1](Roster(version=1, replicas={"a": Entry(epoch=6, lead=peer(REPLICA))}))
    coordinator.prove.call_args.args[-1](Proof((1,)))
    bench.node.step()
    seconds = int(TIMEOUT_S)
    for moved in [*range(3 * seconds), *[3 * seconds] * seconds]:
        assert not lead.outcome.round
        bench.hear(REPLICA, Reply(5, 1, 1, "granted", (peer(99),), moved=moved))
        bench.hear(RANK, Progress(1, waiting=True, written=(REPLICA,)))
        bench.wait(1.0)
    assert "its count is not full" in dict(lead.outcome.failed)["a"]

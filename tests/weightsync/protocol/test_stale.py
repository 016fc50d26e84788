"""What was said or done in an earlier epoch or attempt says nothing of this one, even if the version is the same."""

from dataclasses import replace
from unittest.mock import Mock

import pytest

from tests.weightsync.protocol.bench import Bench, peer
from weightsync.protocol.delivery import Proof
from weightsync.protocol.loads import Load
from weightsync.protocol.messages import Failure, Offer, Order, Progress, Reply, Request, Status, Write
from weightsync.protocol.replica_lead import ReplicaLead
from weightsync.protocol.roster import Entry, Roster
from weightsync.protocol.trainer_lead import TrainerLead
from weightsync.protocol.trainer_rank import TrainerRank

RANK, REPLICA, OLD, NEW = 2, 7, 8, 9
OFFER = Offer(1, None, (1,))


class Trainers(Bench):
    """Their lead, which has offered version 1 to one replica."""

    def __init__(self):
        super().__init__(1)
        self.coordinator = Mock()
        self.lead = self.add(TrainerLead(self.node, [peer(RANK)], self.coordinator, epoch=5, min_replicas=0))
        self.roster = Roster(replicas={"a": Entry(epoch=6, lead=peer(REPLICA))})
        self.enter(1)
        self.coordinator.prove.call_args.args[-1](Proof((1,)))
        self.node.step()

    def enter(self, number):
        self.hear(RANK, Progress(number, waiting=True))
        self.coordinator.reserve.call_args.args[-1](self.roster.knowing(5, number))
        self.node.step()

    def reply(self, version, state, attempt=0, target=99):
        self.hear(REPLICA, Reply(5, version, version, state, (peer(target),), attempt=attempt))


class Replica(Bench):
    """Its lead, whose one rank the test plays."""

    def __init__(self, *, inplace=False):
        super().__init__(1)
        self.finder = Mock()
        self.lead = self.add(ReplicaLead(self.node, [peer(RANK)], "policy", self.finder, inplace=inplace))

    def find(self, version, epoch):
        self.node.step()
        self.finder.find.call_args.args[-1](Load(Offer(version, None, (1,), epoch=epoch, tier="storage"), ("storage",)))
        self.node.step()

    def land(self):
        self.hear(RANK, Status(opened=self.last_said(Order).offer.number, target=peer(99), landed_after=0))


def test_the_grant_of_an_earlier_attempt_starts_no_write():
    trainers = Trainers()
    trainers.reply(1, "granted")
    trainers.reply(1, "misfit")
    trainers.reply(1, "granted")
    assert trainers.last_said(Write).attempt == 0
    trainers.reply(1, "granted", attempt=1, target=100)
    write = trainers.last_said(Write)
    assert (write.attempt, write.targets) == (1, (peer(100),))


def test_a_write_that_failed_in_an_earlier_attempt_does_not_fail_this_one():
    trainers = Trainers()
    trainers.reply(1, "granted")
    trainers.reply(1, "misfit")
    trainers.hear(RANK, Progress(1, waiting=True, unwritable=((REPLICA, Failure("TransportError", "closed")),)))
    trainers.reply(1, "granted", attempt=1)
    trainers.reply(1, "whole", attempt=1)
    assert trainers.lead.outcome.delivered == (("a", REPLICA),)


def test_the_end_of_an_aborted_write_does_not_end_the_next_attempt():
    bench, writer = Bench(RANK), Mock(**{"moved.return_value": 0})
    bench.add(TrainerRank(bench.node, peer(1), writer)).enter(None)
    for attempt in 0, 1:
        bench.hear(1, Write(1, 1, REPLICA, (peer(99),), attempt=attempt))
    first, second = (call.args[-1] for call in writer.write.call_args_list)
    first(None)
    bench.wait(1.0)
    assert bench.last_said(Progress).written == ()
    second(None)
    bench.wait(1.0)
    assert bench.last_said(Progress).written == (REPLICA,)


def test_a_retry_that_crosses_the_acknowledgement_leaves_the_version_whole():
    replica = Replica()
    replica.hear(OLD, Request(1, peer(OLD), OFFER))
    replica.land()
    replica.hear(OLD, Request(1, peer(OLD), replace(OFFER, attempt=1)))
    assert (replica.last_said(Reply).state, replica.last_said(Order).ready) == ("whole", 1)


def test_a_version_is_no_base_for_patches_once_another_has_been_written():
    trainers, bases = Trainers(), []
    for version, end in enumerate(["whole", "dropped", "whole"], start=1):
        trainers.reply(version, "granted")
        bases.append(trainers.last_said(Write).base)
        trainers.reply(version, end)
        trainers.enter(version + 1)
    assert bases == [0, 1, 0]


@pytest.mark.parametrize("is_loaded", [False, True])
def test_the_same_number_from_older_trainers_is_not_acknowledged(is_loaded):
    replica = Replica()
    if is_loaded:
        replica.find(1, epoch=1)
    else:
        replica.hear(OLD, Request(1, peer(OLD), OFFER))
    replica.land()
    replica.hear(NEW, Request(2, peer(NEW), OFFER))
    assert replica.last_said(Reply) == Reply(epoch=2, highest=1)


def test_a_higher_number_from_older_trainers_is_not_loaded():
    replica = Replica()
    replica.find(1, epoch=2)
    replica.land()
    replica.find(5, epoch=1)
    assert replica.last_said(Order).offer.version == 1
    replica.wait(1.0)
    replica.find(2, epoch=2)
    assert replica.last_said(Order).offer.version == 2


def test_weights_stay_torn_if_a_load_from_the_archive_fails_before_all_ranks_have_opened():
    """A rank fills its spare from the archive as soon as it has opened it, and waits for no grant."""
    replica = Replica(inplace=True)
    replica.hear(RANK, Status(meeting=1, wants=1))
    replica.find(1, epoch=1)
    replica.hear(RANK, Status(meeting=1, wants=1, refusal=(1, "a file is corrupt")))
    order = replica.last_said(Order)
    assert order.torn and not order.offer

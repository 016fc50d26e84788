"""A trainer rank dies or freezes while another waits for its FP8 maxima."""

import threading

import pytest

from tests.channels import PATIENCE_S, in_background
from tests.faults.stage import SHORT_TIMEOUT_S
from tests.fp8_shards import assert_holds, by_rows, load, weights, whole
from tests.transports import on_each
from weightsync import Receiver, Sender, SyncTimeout, TransportError
from weightsync.fp8.quantiser import Job

transport = on_each("tcp")


class Trainer:
    def __init__(self, rank, world_size, **options):
        self._shards = by_rows(world_size)[rank]
        self._sender = Sender(self._shards, rank=rank, world_size=world_size, **options)

    def sync(self, step):
        load([self._shards], weights(step))
        return self._sender.sync(step).version

    def sync_until_the_exchange(self, step):
        reached, self._released, measure = threading.Event(), threading.Event(), Job.measure

        def hold(job):
            reached.set()
            self._released.wait(PATIENCE_S)
            return measure(job)

        Job.measure = hold
        self._syncing = in_background(self.sync, step)
        assert reached.wait(PATIENCE_S)

    def finish_sync(self):
        self._released.set()
        return self._syncing.result(PATIENCE_S)

    def close(self):
        self._sender.close()


@pytest.mark.parametrize(("rank", "fault"), [(1, "crash"), (0, "freeze")])
def test_it_is_named_and_no_version_has_its_old_maxima(stage, rank, fault):
    served, options = whole((8, 8)), {"timeout": SHORT_TIMEOUT_S} if fault == "freeze" else {}
    with Receiver(served, **stage.options) as receiver:
        trainers = stage.cast(stage.group("trainer", 2), Trainer, **options)
        assert receiver.swap(trainers.call("sync", 1)) == 1

        survivor = trainers[1 - rank].start("sync", 2)
        trainers[rank].call("sync_until_the_exchange", 2)
        getattr(trainers[rank], fault)()
        with pytest.raises(SyncTimeout, match=f"trainer rank {rank}"):
            survivor.result()
        assert receiver.swap() == 1
        assert_holds(served, weights(1))

        if fault == "freeze":
            trainers[rank].thaw()
            with pytest.raises((SyncTimeout, TransportError)):  # It may first hear that the survivor has left.
                trainers[rank].call("finish_sync")
        else:
            trainers = stage.cast(stage.group("trainer", 3), Trainer)
        receiver.swap(trainers.call("sync", 3))
        assert_holds(served, weights(3))

"""Syncs between two hosts over several rails, of which one fails."""

import os
from concurrent.futures import wait

import pytest

from tests.faults.players import eventually
from tests.faults.roles import COLUMNS, ROWS
from tests.faults.stage import SHORT_TIMEOUT_S, Stage, serves
from tests.transports import require
from tests.veth import RAILS, two_hosts
from weightsync import WeightSyncError, cli
from weightsync.bench.hosts import enter

MODEL_BYTES = 2 * ROWS * COLUMNS * 4


class TwoHostStage(Stage):
    """The store and the trainers are on the near host, and replicas on the far one."""

    def __init__(self, near, far):
        address = near.address("store")
        super().__init__(transport=require("tcp"), store=f"{address}:29600")
        self.near, self.far = near, far
        self.player("store").submit(cli.main, ["serve", f"--host={address}"], timeout_s=None)

    def player(self, name):
        player = super().player(name)
        host = self.near if name.startswith(("store", "trainer")) else self.far
        player.run(_move_in, host.namespace, host.rails)
        return player


def _move_in(namespace, rails):
    enter(namespace)
    os.environ.pop("WEIGHTSYNC_HOST", None)
    os.environ["WEIGHTSYNC_NICS"] = ",".join(rails)


@pytest.fixture
def stage():
    with two_hosts() as (near, far), TwoHostStage(near, far) as stage:
        yield stage


def sync_until_on(rails, stage, trainers, replica):
    """Every sync must arrive. The first may use fewer rails, since a new link does not wait long for them."""

    def is_on_them():
        with stage.far.metered() as nbytes:
            synced = stage.sync(trainers)
        assert synced.failed == {}
        assert serves(replica, synced)
        return {rail for rail, each in zip(RAILS, nbytes, strict=True) if each > MODEL_BYTES / 16} == set(rails)

    # A replica's two buffers have a link each.
    eventually(lambda: is_on_them() and is_on_them(), f"syncs over {rails}")


@pytest.mark.parametrize(("near", "far"), [(RAILS, RAILS), (RAILS, ("rail3", "rail1")), (("rail2",), RAILS)])
def test_a_sync_uses_the_rails_that_both_hosts_have(stage, near, far):
    stage.near.keep_only(near)
    stage.far.keep_only(far)
    replica, trainers = stage.replica("replica", 2), stage.trainers(2, delta=False)
    sync_until_on(set(near) & set(far), stage, trainers, replica)


@pytest.mark.parametrize(
    ("rail", "fault", "mid_sync"),
    [("rail0", "unplug", False), ("rail0", "drop", True), ("rail2", "unplug", True), ("rail2", "drop", False)],
)
def test_a_rail_that_fails_costs_at_most_one_sync(stage, rail, fault, mid_sync):
    stage.options["timeout"] = SHORT_TIMEOUT_S
    replica, trainers, far = stage.replica("replica"), stage.trainers(delta=False), stage.far
    sync_until_on(RAILS, stage, trainers, replica)
    before = replica.call("serve")

    passing_bytes = MODEL_BYTES // 16 if mid_sync else 0
    mark = far.received()[RAILS.index(rail)] + passing_bytes
    if mid_sync or fault == "drop":
        far.drop(rail, after_bytes=passing_bytes)
    else:
        far.unplug(rail)
    (syncing,) = trainers.start("sync", next(stage.steps))
    if mid_sync:
        eventually(lambda: far.received()[RAILS.index(rail)] > mark, "the rail to stall")
        if fault == "unplug":
            far.unplug(rail)
    wait([syncing])
    assert isinstance(syncing.exception(), WeightSyncError | None)
    assert replica.call("swap") == (before if syncing.exception() else syncing.result()[:2])

    sync_until_on(set(RAILS) - {rail}, stage, trainers, replica)

    far.repair()
    trainers.close()
    sync_until_on(RAILS, stage, stage.trainers(delta=False), replica)

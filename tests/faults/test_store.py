"""The store dies or freezes, and comes back empty."""

import logging
import os

import psutil
import pytest

from tests.faults.players import eventually
from tests.faults.stage import SHORT_TIMEOUT_S, Stage, serves
from weightsync import Superseded
from weightsync.channel.ray_store import ACTOR_NAME


@pytest.mark.parametrize("fault", ["crash", "freeze"])
def test_syncs_go_on_without_the_store_and_both_sides_register_with_the_next(stage, fault):
    replica, trainers = stage.replica("early", 2), stage.trainers(2, timeout=SHORT_TIMEOUT_S)
    before = stage.sync(trainers)

    getattr(stage.store, fault)()
    for count in 1, 2:
        during = stage.sync(trainers)
        assert during.version == before.version + count
        assert serves(replica, during)

    stage.store.crash()
    stage.start_store()
    _assert_channel_recovers(stage, trainers, replica, during)


def test_an_empty_store_does_not_revive_a_superseded_trainer(stage):
    replica, old = stage.replica("only"), stage.trainers()
    stage.sync(old)
    old[0].freeze()
    new = stage.trainers()
    newest = stage.sync(new)

    # The old trainer wakes to a store that has never heard of its successor.
    new[0].freeze()
    replica[0].freeze()
    stage.store.crash()
    stage.start_store()
    old[0].thaw()
    eventually(lambda: stage.roster().trainer, "the old trainer to register")
    replica[0].thaw()
    with pytest.raises(Superseded):
        stage.sync(old)
    assert serves(replica, newest)

    new[0].thaw()
    synced = stage.sync(new)
    assert synced.version > newest.version
    assert serves(replica, synced)


def test_a_trainer_that_starts_at_an_empty_store_continues_from_the_replicas_version(stage):
    replica, old = stage.replica("only"), stage.trainers()
    last = [stage.sync(old) for _ in range(3)][-1]
    old.close()
    stage.store.crash()
    stage.start_store()

    synced = stage.sync(stage.trainers())
    assert synced.version > last.version
    assert serves(replica, synced)


def test_syncs_go_on_while_the_ray_actor_is_frozen_and_a_new_one_follows_its_death(ray_head, ray_namespace):
    import ray

    with RayStage(ray_head, ray_namespace) as stage:
        replica, trainers = stage.replica("early"), stage.trainers(timeout=2 * SHORT_TIMEOUT_S)
        before = stage.sync(trainers)

        actor = psutil.Process(ray.get(ray.get_actor(ACTOR_NAME).__ray_call__.remote(lambda _: os.getpid())))
        actor.suspend()
        try:
            during = stage.sync(trainers)
            assert during.version == before.version + 1
            assert serves(replica, during)
        finally:
            actor.kill()
        _assert_channel_recovers(stage, trainers, replica, during)


def test_a_ray_actor_that_exits_with_an_open_sender_does_not_crash(ray_namespace, tmp_path):
    import ray

    @ray.remote(num_cpus=0)
    class Trainer:
        def open(self, proof):
            import weakref

            import torch

            import weightsync as ws

            weakref.finalize(ws, proof.touch)  # At exit the newest runs first, so this one follows the Sender's.
            ws.kept = ws.Sender({"w": torch.ones(2)})
            # Ray also ends a worker on the spot if any thread is in a call to it just then.
            ws.kept._station.keep_up(lambda: None)
            ws.kept._station.ask_store(bool)

    trainer = Trainer.remote()
    ray.get(trainer.open.remote(tmp_path / "exited"))
    del trainer
    eventually((tmp_path / "exited").exists, "the actor's last finalizer to run")


def _assert_channel_recovers(stage, trainers, early, last):
    def has_both_sides():
        roster = stage.roster()
        return roster.trainer and "early" in roster.replicas and roster.version >= last.version

    eventually(has_both_sides, "both sides to register again")
    late = stage.replica("late")
    synced = stage.sync_until(trainers, "late")
    assert synced.version > last.version
    assert serves(early, synced) and serves(late, synced)


class RayStage(Stage):
    """Its players are drivers in one Ray namespace, so they meet at the default store."""

    def __init__(self, head, namespace):
        super().__init__()
        self._head, self._namespace = head, namespace

    def player(self, name):
        player = super().player(name)
        player.run(_join_ray, self._head.environment, self._namespace)
        return player


def _join_ray(environment, namespace):
    os.environ.update(environment)
    import ray

    ray.init(namespace=namespace, logging_level=logging.ERROR, log_to_driver=False)

"""What goes through the store as groups grow, and what each trainer rank does without it."""

from collections import Counter

import pytest
import torch.distributed as dist

import weightsync as ws
from tests.channels import PATIENCE_S, Channel, assert_serves, blank, deliver, eventually, split, train, trained
from tests.channels import channel as channel
from weightsync import plan
from weightsync.channel import store as stores
from weightsync.channel.directory import live_manifests
from weightsync.trainers import briefs
from weightsync.trainers.deltas import prescan

SHAPES = {f"layers.{layer}.weight": (24, 24) for layer in range(12)}


class Meter:
    """Counts the calls that carry a value, by the key's first word. Waiting takes time, and so any number of polls."""

    def __init__(self, monkeypatch):
        self.calls, self.nbytes, self.largest_poll = Counter(), Counter(), 0
        for method in "get", "set":
            monkeypatch.setattr(stores._TorchStore, method, self._counting(getattr(stores._TorchStore, method)))

    def _counting(self, method):
        def counted(store, key, *value):
            found = method(store, key, *value)
            _, _, kind, *rest = key.split("/")
            nbytes = len(found or b"") + sum(map(len, value))
            if kind == "forming" and not rest[0].isdigit():
                self.largest_poll = max(self.largest_poll, nbytes)
            elif nbytes and kind not in ("roster", "status"):  # Leads renew those two every second.
                self.calls[kind] += 1
                self.nbytes[kind] += nbytes
            return found

        return counted


def join_just_before_sync_async(channel, trainers, source, weights):
    trainers[0]._station.keep_up(lambda: None)  # Or its rank 0 might hear of the replica first.
    replica = channel.replica("late", weights, mode="copy")
    train(source, 2)
    futures = [each.sync_async() for each in trainers]
    train(source, 3)
    assert {each.result().version for each in futures} == {replica.swap()} == {2}
    assert_serves(weights, 2)


def test_traffic_through_the_store_grows_only_as_the_ranks_do(monkeypatch):
    monkeypatch.setattr(prescan, "ROSTER_PATIENCE_S", PATIENCE_S)

    def traffic(ranks):
        with monkeypatch.context() as patch, Channel(transport="shm") as channel:
            meter, served = Meter(patch), [split(blank(SHAPES), ranks, 1) for _ in range(2)]
            replicas = [channel.replica(name, each, mode="copy") for name, each in zip("ab", served, strict=True)]
            source = split(trained(1, SHAPES), ranks)
            deliver(trainers := channel.trainers(source, min_replicas=2, delta=True), *replicas)
            assert_serves(served, 1)
            join_just_before_sync_async(channel, trainers, source, split(blank(SHAPES), ranks, 1))
        return meter

    small, large = traffic(2), traffic(8)
    # Four times the ranks are seven times as many that are not leads. The square would be sixteen times.
    for kind in small.calls:
        assert large.calls[kind] <= 7.5 * small.calls[kind], kind
    assert large.calls.total() <= 5 * small.calls.total()
    assert large.nbytes.total() <= 5 * small.nbytes.total()
    assert large.nbytes["group"] <= 4.2 * small.nbytes["group"]
    assert large.largest_poll <= small.largest_poll + 64


def manifest_keys(store):
    return sum("/manifest/" in key for key in store.list_keys())


def test_like_replicas_share_their_manifests_until_the_last_has_left(channel, monkeypatch):
    store, planned = channel.options["store"], []
    make_plan = plan.Planner.plan
    monkeypatch.setattr(plan.Planner, "plan", lambda *arguments: planned.append(1) or make_plan(*arguments))
    served = {name: split(blank(), 2) for name in "abc"}
    first, *others = (channel.replica(name, weights, mode="copy") for name, weights in served.items())
    assert manifest_keys(store) == 2

    first.close()
    deliver(channel.trainers(split(trained(1), 3), min_replicas=2), *others)
    assert_serves([served["b"], served["c"]], 1)
    assert (manifest_keys(store), len(planned)) == (2 + 3, 1)
    for replica in others:
        replica.close()
    assert manifest_keys(store) == 3


def test_a_store_that_lost_everything_gets_each_layout_back_once(channel):
    store = channel.options["store"]
    channel.trainers(split(trained(1), 2))
    for name in "ab":
        channel.replica(name, split(blank(), 2, 0), mode="copy")
    before = live_manifests(store, "policy")

    fresh = dist.HashStore()
    for end in channel._ends:
        end._station.directory.store._store = fresh

    def is_back():
        try:
            return live_manifests(fresh, "policy") == before
        except ws.WeightSyncError:
            return False

    eventually(is_back)
    assert manifest_keys(fresh) == len({*before[0]}) + 2


def test_only_rank_0_needs_the_store_and_a_brief_may_take_many_messages(channel, transport, monkeypatch):
    def down(_call):
        raise stores.StoreDown("the store is down")

    monkeypatch.setattr(briefs, "_ROOM_BYTES", 500)
    source, served = split(trained(0, SHAPES), 3), split(blank(SHAPES), 2, 1)
    trainers, replica = channel.trainers(source, verify=True), channel.replica("a", served)
    for sender in trainers[1:]:
        monkeypatch.setattr(sender._station.directory.store, "_call", down)
    for seed in 1, 2:
        train(source, seed)
        deliver(trainers, replica)
        assert_serves(served, seed)


def test_a_brief_that_never_comes_fails_one_sync_and_is_asked_for_again(channel, monkeypatch):
    trainers, served = channel.trainers(split(trained(1), 2), timeout=1.0), blank()
    with monkeypatch.context() as patch:
        patch.setattr(briefs.BriefServer, "_send", lambda *_: None)
        receiver = channel.receiver(served)
        for attempt in trainers.attempt("sync"):
            with pytest.raises(ws.TransportError, match=r"trainer rank 1.*trainer rank 0 has not sent the plan"):
                attempt.result()
    deliver(trainers, receiver)
    assert_serves(served, 1)

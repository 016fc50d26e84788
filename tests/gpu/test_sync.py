"""Sender and Receiver with weights on a GPU."""

import gc
import weakref
from contextlib import suppress
from pathlib import Path

import pytest
import torch

import weightsync as ws
from tests import drift
from tests.channels import (
    BRIEF_S,
    PATIENCE_S,
    SHAPES,
    assert_blank,
    assert_serves,
    blank,
    break_write,
    deliver,
    eventually,
    in_background,
    split,
    trained,
)
from tests.channels import channel as channel
from tests.transports import on_each
from weightsync.channel import station
from weightsync.engine import gpus
from weightsync.engine.device import reading
from weightsync.rollout.verification import Checklist

transport = on_each("shm", "tcp", "efa-shuffled")


def put(gpu, weights, names=SHAPES):
    return {name: gpu.put(tensor) if name in names else tensor for name, tensor in weights.items()}


def get(gpu, weights):
    return {name: gpu.get(tensor) for name, tensor in weights.items()}


def train(gpu, weights, seed):
    """On the current stream, for the weights that are on the GPU."""
    for name, values in put(gpu, trained(seed)).items():
        if gpus.holding(weights[name]):
            gpu.assign(weights[name], values)
        else:
            weights[name].copy_(trained(seed)[name])


@pytest.mark.parametrize("mode", ["auto", "inplace"])
def test_a_sync_follows_the_streams_of_both_sides(channel, gpu, transport, mode):
    source, served = put(gpu, trained(0)), blank(dtype=torch.bfloat16)
    served = put(gpu, served | {"proj": served["proj"].t().contiguous().t()})
    sender, receiver = channel.sender(source), channel.receiver(served, mode=mode)
    assert receiver.mode == mode.replace("auto", "copy")
    for seed in (1, 2):
        train(gpu, source, seed)
        deliver(sender, receiver)
        assert_serves(get(gpu, served), seed, torch.float32)


@pytest.mark.parametrize(
    ("trainer", "rollout"),
    [(SHAPES, ()), ((), SHAPES), (["embed"], ["embed", "bias"]), (["proj", "bias"], ["bias"])],
    ids=["to-cpu", "from-cpu", "mostly-gpu", "mostly-cpu"],
)
def test_weights_on_the_cpu_and_a_gpu_mix_and_are_verified(channel, gpu, trainer, rollout, monkeypatch):
    monkeypatch.setattr(reading, "SLOT_BYTES", 128)  # Less than some boxes, and more than others.
    source, served = put(gpu, trained(0), trainer), put(gpu, blank(dtype=torch.bfloat16), rollout)
    sender, receiver = channel.sender(source, verify=True), channel.receiver(served)
    train(gpu, source, 1)
    assert receiver.swap(sender.sync().version) == 1
    assert_serves(get(gpu, served), 1, torch.float32)


def test_groups_are_resharded(channel, gpu):
    def move(ranks):
        return [[ws.Shard(s.name, gpu.put(s.tensor), s.shape, s.offset) for s in shards] for shards in ranks]

    shapes = {"proj": (6, 16)}
    served = move(split(blank(shapes), 2, dim=1))
    deliver(channel.trainers(move(split(trained(1, shapes), 2)), verify=True), channel.replica("r", served))
    assert_serves([[ws.Shard(s.name, gpu.get(s.tensor), s.shape, s.offset) for s in each] for each in served], 1)


def test_verification_finds_a_flipped_bit_on_the_gpu(channel, gpu, monkeypatch):
    digests = Checklist.digests

    def flip_and_digest(checklist, memory, digester):
        memory.tensor[5] ^= 4
        gpu.finish()
        return digests(checklist, memory, digester)

    monkeypatch.setattr(Checklist, "digests", flip_and_digest)
    channel.receiver(put(gpu, blank()))
    with pytest.raises(ws.TransportError, match=r"embed.* is not as on trainer"):
        channel.sender(put(gpu, trained(1)), verify=True).sync()


def test_sync_async_returns_at_once_and_sends_the_weights_as_the_stream_had_them(channel, gpu):
    source, served = put(gpu, trained(0), ["embed", "proj"]), blank()
    sender, receiver = channel.sender(source), channel.receiver(served)
    sender.sync_async().result(PATIENCE_S)
    first, second = put(gpu, trained(1)), put(gpu, trained(2))
    source["bias"].copy_(trained(1)["bias"])
    with gpu.held():
        for name in ("embed", "proj"):
            gpu.assign(source[name], first[name])
        sync = sender.sync_async()
        for name in ("embed", "proj"):
            gpu.assign(source[name], second[name])
        source["bias"].zero_()
        assert not sync.done()
    gpu.finish()
    assert receiver.swap(sync.result(PATIENCE_S).version) == 2
    assert_serves(served, 1)


@pytest.mark.parametrize("method", ["sync", "sync_async"])
def test_weights_may_move_between_syncs_and_are_not_kept(channel, gpu, method):
    source, served = put(gpu, trained(0)), put(gpu, blank())
    sender, receiver = channel.sender(source), channel.receiver(served)
    for seed, names in enumerate([(), ["proj"], SHAPES], 1):
        old = weakref.ref(source["proj"].untyped_storage())
        source.update(put(gpu, trained(seed), names))
        served.update(put(gpu, blank(), names))
        gc.collect(0)
        assert old() is None
        getattr(sender, method)()
        assert receiver.swap(seed) == seed
        assert_serves(get(gpu, served), seed)


def test_no_version_overwrites_the_spare_before_the_swap_has_read_it(channel, gpu):
    source, served = trained(1), put(gpu, blank())
    sender, receiver = channel.sender(source), channel.receiver(served)
    sender.sync()
    with gpu.held():
        assert receiver.swap(1) == 1
        source.update(trained(2))
        sync = in_background(sender.sync)
        with pytest.raises(ws.SyncTimeout):
            receiver.wait(2, timeout=2 * BRIEF_S)
        assert_blank({name: gpu.peek(tensor) for name, tensor in served.items()})
    assert sync.result(PATIENCE_S).version == 2
    assert_serves(get(gpu, served), 1)
    receiver.swap(2)
    assert_serves(get(gpu, served), 2)


def test_inplace_waits_for_the_kernels_that_read_the_weights(channel, gpu):
    served, read = put(gpu, blank()), put(gpu, trained(0))
    sender, receiver = channel.sender(trained(1), verify=True), channel.receiver(served, mode="inplace")
    with gpu.held():
        for name in SHAPES:
            gpu.assign(read[name], served[name])
        swap, sync = in_background(receiver.swap, 1), in_background(sender.sync)
        with pytest.raises(TimeoutError):
            sync.result(2 * BRIEF_S)
    assert swap.result(PATIENCE_S) == sync.result(PATIENCE_S).version == 1
    assert_blank(get(gpu, read))
    assert_serves(get(gpu, served), 1)


def test_modes_that_cannot_work_say_so(channel, gpu):
    with pytest.raises(ws.PlanError, match=r'embed is on a GPU.*mode="copy"'):
        channel.receiver(put(gpu, blank()), mode="flip")
    with pytest.raises(ws.PlanError, match=r'embed and proj are on different devices.*mode="copy"'):
        channel.receiver(put(gpu, blank(), ["embed"]), mode="inplace")


def test_the_engine_is_told_of_the_gpu(channel, gpu, monkeypatch):
    told, engine = [], station.Engine
    monkeypatch.setattr(
        station, "Engine", lambda *args, **options: told.append(options["device"]) or engine(*args, **options)
    )
    channel.sender(put(gpu, trained(0), ["bias"]))
    channel.receiver(put(gpu, blank()))
    channel.receiver(blank())
    assert told == [gpu.device] * 2 + [None]


def test_a_broken_sync_gives_the_spare_up_even_while_there_is_no_memory_for_another(channel, emulated, monkeypatch):
    def no_memory(_nbytes):
        raise ws.TransportError("no memory just now")

    device, served = emulated.device, put(emulated, blank())
    sender, receiver = channel.sender(put(emulated, trained(1)), min_replicas=0), channel.receiver(served, replica="r")
    sender.sync()
    assert len(device.mappings) == 2
    with monkeypatch.context() as patch:
        patch.setattr(device, "allocate", no_memory)
        break_write(patch, 1)
        eventually(lambda: "no memory just now" in sender.sync().failed["r"])
        eventually(lambda: not device.mappings)
    eventually(lambda: sender.sync().delivered)
    receiver.swap()
    receiver.close()  # With the swap's kernel still to run.
    assert_serves(get(emulated, served), 1)
    eventually(lambda: not device.mappings)


def test_an_idle_sender_lets_go_of_a_dead_replicas_memory_and_a_closed_one_of_its_own(channel, emulated):
    def allocations():
        found = set()
        for path in Path("/proc/self/fd").iterdir():
            with suppress(OSError):  # It was closed meanwhile.
                if "emulated-gpu" in path.readlink().name:
                    found.add(path.stat().st_ino)
        return found

    gc.collect()
    before = allocations()
    sender, receiver = channel.sender(put(emulated, trained(1))), channel.receiver(put(emulated, blank()))
    receiver.swap(sender.sync_async().result(PATIENCE_S).version)
    assert len(allocations() - before) == len(emulated.device.mappings) - 1 == 2
    receiver._station.engine.close()  # As when its process dies.
    receiver._spare.close()
    eventually(lambda: len(emulated.device.mappings) == 1)
    eventually(lambda: len(allocations() - before) == 1)
    sender.close()
    assert not emulated.device.mappings


def test_the_steady_state_is_one_launch_for_each_of_snapshot_write_and_swap(channel, emulated, transport):
    assert steady_calls(channel, emulated, syncs=2, delta=False) == {"launch": 3}


def test_the_steady_state_of_deltas_allocates_nothing(channel, emulated):
    calls = steady_calls(channel, emulated, syncs=3, delta=True)
    assert calls["scan"] == calls["patch"] == 1
    assert not calls["allocate"] and not calls["pinned"]


@pytest.mark.parametrize("delta", [False, True])
def test_pieces_are_relayed_from_gpu_to_gpu_and_checked_there(channel, gpu, delta, caplog):
    source, served = put(gpu, trained(0)), [put(gpu, blank(dtype=torch.bfloat16)) for _ in range(2)]
    sender = channel.sender(source, transport="tcp", delta=delta, min_replicas=2)
    receivers = [channel.receiver(each, transport="tcp") for each in served]
    for seed in (1, 2):
        train(gpu, source, seed)
        assert deliver(sender, *receivers).nbytes == sum(each.nbytes for each in served[0].values())
        assert_serves([get(gpu, each) for each in served], seed, torch.float32)
    assert "must be sent dense" not in caplog.text


@pytest.mark.parametrize("delta", [True, "host"])
def test_the_baseline_lies_where_it_was_asked_to_and_follows_offloaded_weights(channel, gpu, delta, caplog):
    whole = {name: each[:64].clone() for name, each in drift.start().items()}
    source, served = put(gpu, whole), put(gpu, {name: torch.zeros_like(each) for name, each in whole.items()})
    sender, receiver = channel.sender(source, transport="tcp", delta=delta), channel.receiver(served, transport="tcp")
    for version, is_offloaded in enumerate([False, False, True, False], 1):
        drift.nudge(whole, version)
        source.update(put(gpu, {name: each.clone() for name, each in whole.items()}, () if is_offloaded else whole))
        future = sender.sync_async()
        for name, each in source.items():
            each.zero_() if is_offloaded else gpu.assign(each, gpu.put(torch.zeros_like(whole[name])))
        assert future.result(PATIENCE_S).nbytes < drift.nbytes(whole) / 50 or version == 1
        assert receiver.swap() == version
        drift.assert_holds(get(gpu, served), whole)
        [[cut]] = (each.cuts.values() for each in sender._routes.replicas.values())
        assert [each.scan.baseline.place is None for each in cut.sections] == [delta == "host"]
    assert "must be sent dense" not in caplog.text


def steady_calls(channel, emulated, syncs, delta):
    sender = channel.sender(put(emulated, trained(1)), delta=delta)
    receiver = channel.receiver(put(emulated, blank(dtype=torch.half)))
    for _ in range(syncs):
        emulated.device.calls.clear()
        receiver.swap(sender.sync_async().result(PATIENCE_S).version)
    return emulated.device.calls

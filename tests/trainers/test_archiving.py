"""`Sender(archive=...)` on a folder. What is stored is read back by the format's page, not by the product."""

import json
import logging
import os
import re
import secrets
import threading
import time
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from prometheus_client import REGISTRY

import weightsync as ws
from tests import stored
from tests.channels import (
    BRIEF_S,
    PATIENCE_S,
    SHORT_S,
    Channel,
    assert_serves,
    blank,
    deliver,
    eventually,
    in_background,
    split,
    train,
    trained,
)
from weightsync.archive.objects import Objects
from weightsync.channel.station import Station
from weightsync.trainers.archiving import messages, snapshots, uploader

SHAPES = {"embed": (300, 70), "proj": (6, 9), "bias": (9,)}


@pytest.fixture
def channel(tmp_path):
    """Only for trainers."""
    with Channel(channel=secrets.token_hex(4), archive=tmp_path, min_replicas=0) as opened:
        yield opened


def counted(channel, name, **labels):
    labels["channel"] = channel.options["channel"]
    return REGISTRY.get_sample_value(f"weightsync_archive_{name}", labels) or 0


def nudged(steps):
    """Weights of which a few change at each step."""
    weights = trained(0, SHAPES)
    weights["embed"][:steps, ::7] += 1
    return weights


def assign(ranks, weights):
    for held, wanted in zip(ranks, split(weights, len(ranks)), strict=True):
        for shard, source in zip(held, wanted, strict=True):
            shard.tensor.copy_(source.tensor)


def await_version(folder, version):
    eventually(lambda: version in stored.versions(folder))


@pytest.fixture
def gate(monkeypatch):
    """While it is shut, no file of weights gets into the store. `reached` is set once one has tried."""
    gate, put = threading.Event(), Objects.put
    gate.reached = threading.Event()

    def held(objects, key, *args, **options):
        if key.endswith(".safetensors"):
            gate.reached.set()
            assert gate.wait(PATIENCE_S)
        put(objects, key, *args, **options)

    monkeypatch.setattr(Objects, "put", held)
    yield gate
    gate.set()


def test_ranks_store_full_versions_with_deltas_between(channel, tmp_path):
    ranks = split(nudged(0), 3)
    trainers = channel.trainers(ranks, archive=ws.Archive(tmp_path, keep=None, full_every=3))
    for step in range(1, 6):
        assign(ranks, nudged(step))
        (trainers.sync if step % 2 else lambda step: trainers.attempt("sync_async", step))(10 * step)
        if step % 2 == 0:
            train(ranks, 99)  # The optimizer may go on at once.
        await_version(tmp_path, step)
    trainers.close()
    assert [stored.manifest(tmp_path, version)["bases"] for version in range(1, 6)] == [[], [1], [1, 2], [], [4]]
    for version in range(1, 6):
        stored.assert_holds(tmp_path, version, nudged(version))
        assert stored.manifest(tmp_path, version)["step"] == 10 * version
    assert [counted(channel, "written_versions_total", kind=kind) for kind in ("full", "delta")] == [2, 3]
    assert counted(channel, "written_version") == 5
    assert counted(channel, "written_bytes_total") == sum(path.stat().st_size for path in tmp_path.glob("data/*/*"))


def test_replicas_are_served_as_ever_and_a_failed_sync_is_not_stored(tmp_path):
    with Channel() as channel:
        source, served = trained(1), blank(dtype=torch.bfloat16)
        sender, receiver = channel.sender(source, archive=tmp_path, delta=True), channel.receiver(served)
        for seed in (1, 2, 3):
            train(source, seed)
            report = sender.sync_async().result()
            assert receiver.swap(report.version) == seed and report.stages["archive"] > 0
            assert_serves(served, seed, torch.float32)
        receiver.close()
        channel.receiver({"unknown": torch.zeros(1)})
        train(source, 4)
        sender.sync_async()
        with pytest.raises(ws.PlanError):
            sender.close()
    assert stored.versions(tmp_path)[-1] == 3
    stored.assert_holds(tmp_path, 3, trained(3))


def test_deltas_that_do_not_pay_are_given_up(channel, tmp_path):
    source = trained(0, SHAPES)
    sender = channel.sender(source, archive=ws.Archive(tmp_path, full_every=3))
    for seed in range(1, 7):
        train(source, seed)
        await_version(tmp_path, sender.sync().version)
        stored.assert_holds(tmp_path, seed, source)
    assert [stored.manifest(tmp_path, version)["bases"] for version in range(1, 7)] == [[], [1], [], [], [], [5]]


def test_a_chain_ends_when_its_deltas_have_the_size_of_its_full_version(channel, tmp_path):
    source = {name: torch.zeros(4096, dtype=torch.int32) for name in "abcde"}
    sender = channel.sender(source)
    for seed in range(1, 6):
        train({name: source[name] for name in "ab"}, seed)  # Two fifths of the weights.
        await_version(tmp_path, sender.sync().version)
    assert [stored.manifest(tmp_path, version)["bases"] for version in range(1, 6)] == [[], [1], [1, 2], [1, 2, 3], []]


@pytest.mark.parametrize(("full_every", "copies", "kept"), [(1, 1, [6, 7]), (4, 2, [5, 6, 7])])
def test_what_a_trainer_keeps_in_memory_and_in_the_store(channel, tmp_path, full_every, copies, kept):
    ranks = split(nudged(0), 2)
    trainers = channel.trainers(ranks, archive=ws.Archive(tmp_path, keep=2, full_every=full_every, grace=0))
    for step in range(1, 8):
        assign(ranks, nudged(step))
        await_version(tmp_path, trainers.sync()[0].version)
    assert [len(each._archiver._own._snapshots) for each in trainers] == [copies] * 2
    trainers.close()
    assert stored.versions(tmp_path) == kept and len(list(tmp_path.glob("data/*"))) == len(kept)
    for version in kept:
        stored.assert_holds(tmp_path, version, nudged(version))


def test_an_upload_has_a_low_priority_and_waits_for_a_sync(tmp_path, monkeypatch, gate):
    priorities, write_file = [], uploader.write_file

    def watched(*args):
        priorities.append(os.getpriority(os.PRIO_PROCESS, threading.get_native_id()))
        return write_file(*args)

    monkeypatch.setattr(uploader, "write_file", watched)
    monkeypatch.setattr(uploader, "YIELD_S", PATIENCE_S)  # The trickle is then a stop, which needs no clock to see.
    with Channel() as channel:
        receiver, sender = channel.receiver(blank(), mode="inplace"), channel.sender(trained(1), archive=tmp_path)
        deliver(sender, receiver)
        assert gate.reached.wait(PATIENCE_S)
        syncing = in_background(sender.sync)  # It lasts until the replica swaps.
        eventually(lambda: not sender._archiver._own.is_between_syncs.is_set())
        gate.set()
        eventually(lambda: list(tmp_path.glob("data/*/*.safetensors")))
        time.sleep(BRIEF_S)
        assert not stored.versions(tmp_path)
        assert receiver.swap(2) == syncing.result(PATIENCE_S).version
    assert stored.versions(tmp_path) == [1, 2] and min(priorities) >= 10


def test_a_slow_store_skips_versions_and_catches_up_without_another_sync(channel, tmp_path, gate):
    ranks = split(nudged(0), 2)
    trainers = channel.trainers(ranks)
    for step in range(1, 6):
        assign(ranks, nudged(step))
        trainers.sync()
        if step == 1:
            eventually(lambda: all(each._archiver._own._uploading for each in trainers))
    train(ranks, 99)
    assert not stored.versions(tmp_path)
    gate.set()
    await_version(tmp_path, 5)
    assert stored.versions(tmp_path) == [1, 5] and stored.manifest(tmp_path, 5)["bases"] == [1]
    for version in (1, 5):
        stored.assert_holds(tmp_path, version, nudged(version))
    assert [len(each._archiver._own._snapshots) for each in trainers] == [2, 2]


def test_syncs_that_never_pause_store_only_whole_versions(channel, tmp_path):
    ranks = split(nudged(0), 3)
    trainers = channel.trainers(ranks, archive=ws.Archive(tmp_path, keep=None))
    for step in range(1, 61):
        assign(ranks, nudged(step))
        trainers.sync()
    trainers_held = [len(each._archiver._own._snapshots) for each in trainers]
    trainers.close()
    assert stored.versions(tmp_path)[-1] == 60 and max(trainers_held) <= 3
    for version in stored.versions(tmp_path):
        stored.assert_holds(tmp_path, version, nudged(version))


def test_an_order_that_a_sync_has_overtaken_is_given_up(channel, tmp_path, monkeypatch):
    is_cut, send = threading.Event(), Station.send

    def lossy(station, peer, data):
        if not (is_cut.is_set() and data.startswith((messages.ORDER, messages.REPORT))):
            send(station, peer, data)

    monkeypatch.setattr(Station, "send", lossy)
    ranks = split(nudged(1), 2)
    trainers = channel.trainers(ranks)
    is_cut.set()
    trainers.sync()
    eventually(lambda: list(tmp_path.glob("data/000000000001-*/*.safetensors")))
    assign(ranks, nudged(2))
    trainers.sync()
    is_cut.clear()
    trainers.close()
    assert stored.versions(tmp_path) == [2] and not list(tmp_path.glob("data/000000000001-*"))
    assert counted(channel, "write_failures_total") == 0
    stored.assert_holds(tmp_path, 2, nudged(2))


def test_a_store_that_fails_is_logged_once_and_tried_again(channel, tmp_path, caplog):
    folder, ranks = tmp_path / "archive", split(nudged(1), 2)
    trainers = channel.trainers(ranks, archive=folder)
    trainers.sync()
    await_version(folder, 1)
    eventually(lambda: not trainers[0]._archiver._role.is_busy)
    folder.rename(tmp_path / "away")
    folder.write_text("no folder")
    assign(ranks, nudged(2))
    trainers.sync()
    eventually(lambda: counted(channel, "write_failures_total") >= 2)
    folder.unlink()
    (tmp_path / "away").replace(folder)
    trainers.close()
    for version in (1, 2):
        stored.assert_holds(folder, version, nudged(version))
    assert stored.manifest(folder, 2)["bases"] == []
    first, second = (each.getMessage() for each in caplog.records if each.levelno >= logging.WARNING)
    assert "tried again" in first and "is back, with version 2" in second


def test_a_commit_whose_answer_was_lost_keeps_its_files(channel, tmp_path, monkeypatch):
    create = Objects.create

    def unanswered(objects, key, data):
        create(objects, key, data)
        raise ws.ArchiveError("timed out")

    monkeypatch.setattr(Objects, "create", unanswered)
    with channel.sender(nudged(1)) as sender:
        sender.sync()
    assert counted(channel, "write_failures_total") == 1
    stored.assert_holds(tmp_path, 1, nudged(1))


@pytest.mark.parametrize("trouble", ["silent", "failing", "no memory"])
def test_close_raises_on_every_rank_if_the_last_version_cannot_be_stored(channel, tmp_path, monkeypatch, gate, trouble):
    def fail(*_):
        raise MemoryError if trouble == "no memory" else OSError("No space left on device")

    trainers = channel.trainers(split(nudged(1), 2), timeout=SHORT_S)
    if trouble == "failing":
        monkeypatch.setattr(uploader, "write_file", lambda *args: args[-1](1) or fail())
    if trouble == "no memory":
        monkeypatch.setattr(snapshots.Snapshotter, "blank", fail)
    monkeypatch.setattr(uploader, "FAREWELL_S", 0)
    trainers.sync()
    cause = {"silent": "stored (any|no)thing for 1 s", "failing": "No space left", "no memory": "MemoryError"}[trouble]
    for closing in trainers.attempt("close"):
        with pytest.raises(ws.ArchiveError, match=f"version 1 is not in the archive .*{cause}"):
            closing.result()
    trainers.close()
    assert not stored.versions(tmp_path)


def test_a_new_trainer_goes_on_from_the_archive_and_the_old_one_commits_no_more(channel, tmp_path, gate):
    gate.set()
    old = channel.sender(nudged(1))
    await_version(tmp_path, old.sync().version)
    gate.clear(), gate.reached.clear()
    assert old.sync().version == 2 and gate.reached.wait(PATIENCE_S)
    new = channel.sender(nudged(7), store=dist.HashStore())
    gate.set()
    with pytest.raises(ws.Superseded, match="has taken the archive"):
        old.close()
    assert stored.versions(tmp_path) == [1]
    version = new.sync().version
    new.close()
    assert version > 1 and stored.versions(tmp_path) == [1, version]
    stored.assert_holds(tmp_path, version, nudged(7))


def test_a_trainer_that_cannot_read_the_archive_supersedes_nobody(channel, tmp_path):
    (tmp_path / "file").touch()
    running = channel.sender(nudged(1))
    with pytest.raises(ws.ArchiveError, match="cannot list"):
        channel.sender(nudged(2), archive=tmp_path / "file" / "archive")
    assert running.sync().version == 1


def test_ranks_must_agree(channel, tmp_path):
    with pytest.raises(ws.PlanError, match="w: it cannot be archived"):
        channel.trainers([{"w": torch.ones(2)}, {"w": torch.ones(3)}])


def test_a_wrapped_transformers_model_brings_its_configs_without_secrets(channel, tmp_path):
    import peft
    from transformers import AutoConfig, LlamaConfig, LlamaForCausalLM

    sizes = {"vocab_size": 32, "hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 2}
    config = LlamaConfig(**sizes, num_hidden_layers=1, tie_word_embeddings=True)
    config.token, config.note, config.bos_token_id = "hush", "hf_" + "a" * 34, 5
    model = LlamaForCausalLM(config).bfloat16()
    expected = {name: tensor.clone() for name, tensor in model.state_dict().items()}
    with channel.sender(peft.get_peft_model(model, peft.LoraConfig(target_modules=["q_proj"]))) as sender:
        sender.sync()
    stored.assert_holds(tmp_path, 1, expected)
    path = stored.path_of(tmp_path, 1, "config.json")
    found = AutoConfig.from_pretrained(path.parent)
    assert (found.architectures, found.dtype, found.bos_token_id) == (["LlamaForCausalLM"], torch.bfloat16, 5)
    assert not re.search("hush|hf_a", path.read_text())
    assert json.loads(stored.path_of(tmp_path, 1, "generation_config.json").read_text())["bos_token_id"] == 5


def test_the_manuals_example_runs_without_a_store(tmp_path, monkeypatch):
    monkeypatch.setattr("weightsync.trainers.sender.has_ray", lambda: False)  # Other tests may have started it.
    example = re.search(r"```python\n(.*?)```", (Path(__file__).parents[2] / "docs/archive.md").read_text(), re.DOTALL)
    model = torch.nn.Linear(3, 2)
    exec(example[1].replace("s3://bucket/run-7", tmp_path.as_uri()), {"model": model, "train": lambda: None})
    stored.assert_holds(tmp_path, 3, model.state_dict())

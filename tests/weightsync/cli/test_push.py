"""`weightsync push`, of real checkpoints to live replicas and into a folder."""

import json
from pathlib import Path

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

import weightsync as ws
from tests import stored
from tests.channels import (
    BRIEF_S,
    PATIENCE_S,
    Channel,
    assert_same_bits,
    assert_serves,
    blank,
    eventually,
    in_background,
    trained,
)
from weightsync.channel.store import serve
from weightsync.cli import main
from weightsync.weights.hf.pretrained import Pretrained


@pytest.fixture
def channel():
    server = serve("127.0.0.1", 0)
    with Channel(store=f"127.0.0.1:{server.port}") as opened:
        opened.flags = ("--channel", "policy", "--store", opened.options["store"])
        yield opened


@pytest.fixture
def push(capsys):
    def push(*arguments, status=0):
        """The report, or what was printed on a failure."""
        with pytest.raises(SystemExit) as exited:
            main(["push", *map(str, arguments)])
        out, err = capsys.readouterr()
        assert exited.value.code == status, err
        return err if status else json.loads(out) if "--json" in arguments else out

    return push


@pytest.fixture
def saved(tmp_path):
    def saved(weights, **config):
        folder = tmp_path / f"checkpoint-{len(list(tmp_path.iterdir()))}"
        folder.mkdir()
        save_file(weights, folder / "model.safetensors")
        if config:
            (folder / "config.json").write_text(json.dumps(config))
        return folder

    return saved


def gpt2(seed):
    torch.manual_seed(seed)
    config = transformers.GPT2Config(vocab_size=32, n_positions=8, n_embd=8, n_layer=1, n_head=2)
    return transformers.GPT2LMHeadModel(config)


def test_replicas_take_pushes_and_then_a_trainer(channel, push, saved):
    served, in_place = blank(dtype=torch.bfloat16), blank()
    first, second = channel.receiver(served, replica="a"), channel.receiver(in_place, replica="b", mode="inplace")
    for seed in (1, 2):
        swap = in_background(second.swap, seed)
        report = push(saved(trained(seed)), *channel.flags, "--step", 10 * seed, "--json")
        assert (report["version"], sorted(report["delivered"]), report["failed"]) == (seed, ["a", "b"], {})
        assert (first.swap(seed), first.step, swap.result(PATIENCE_S)) == (seed, 10 * seed, seed)
        assert_serves(served, seed, torch.float32)
        assert_serves(in_place, seed)
    with pytest.raises(ws.SyncTimeout):  # Not ChannelClosed, which would end a follower.
        first.swap(3, timeout=BRIEF_S)
    assert first.swap(channel.sender(trained(3)).sync().version) == 3
    assert_serves(served, 3, torch.float32)


def test_a_pinned_replica_is_not_waited_for(channel, push, saved):
    folder, pinned = saved(trained(1)), channel.receiver(blank(), follow=False)
    assert "no live replica" in push(folder, *channel.flags, "--timeout", 5, status=1)
    channel.receiver(blank(), replica="a")
    assert push(folder, *channel.flags, "--json")["delivered"] == ["a"]
    assert pinned.swap() == 0


def test_a_live_trainer_is_superseded_only_by_force(channel, push, saved, tmp_path):
    served, folder, archive = blank(), saved(trained(2)), tmp_path / "archive"
    receiver, sender = channel.receiver(served), channel.sender(trained(1), archive=archive)
    assert "has a live trainer" in push(folder, *channel.flags, status=1)
    assert "has not finished" in push(folder, "--archive", archive, status=1)
    assert sender.sync().version == 1
    eventually(lambda: stored.versions(archive))
    assert "Pushed version 2" in push(folder, *channel.flags, "--archive", archive, "--force")
    assert receiver.swap(2) == 2
    assert_serves(served, 2)
    stored.assert_holds(archive, 2, trained(2))
    with pytest.raises(ws.Superseded):
        sender.sync()


def test_versions_go_on_from_the_archive(channel, push, saved, tmp_path):
    archive, folder = tmp_path / "archive", saved(trained(2))
    with channel.sender(trained(1), channel="other", archive=archive, min_replicas=0) as sender:
        sender.sync()
    assert push(folder, "--archive", archive, "--json")["version"] == 2
    receiver = channel.receiver(blank())
    assert push(folder, *channel.flags, "--archive", archive, "--keep", 2, "--json")["version"] == receiver.swap(3) == 3
    assert stored.versions(archive) == [2, 3]


@pytest.mark.parametrize("form", ["sharded", "without the prefix"])
def test_a_transformers_checkpoint_gets_the_names_of_its_model(channel, push, tmp_path, form):
    model, served, folder = gpt2(1), gpt2(2), tmp_path / "model"
    model.save_pretrained(folder, max_shard_size="2KB" if form == "sharded" else "1GB")
    if form != "sharded":
        old = {
            name.removeprefix("transformer."): each.clone()
            for name, each in load_file(folder / "model.safetensors").items()
        }
        save_file(old, folder / "model.safetensors")
    (folder / "tokenizer_config.json").write_text('{"use_auth_token": "hush", "eos_token": "<end>"}')
    for name in ("merges.txt", "tokenizer_custom.py", "optimizer.pt"):
        (folder / name).write_text(name)
    receiver, archive = channel.receiver(served), tmp_path / "archive"
    assert receiver.swap(push(folder, *channel.flags, "--archive", archive, "--json")["version"]) == 1
    torch.testing.assert_close(served.state_dict(), model.state_dict(), rtol=0, atol=0)
    stored.assert_holds(archive, 1, model.state_dict())
    described = stored.manifest(archive, 1)
    assert sum(each["nbytes"] - each["head_bytes"] for each in described["files"]) == 4 * model.num_parameters()
    names = [each["name"] for each in described["extras"]]
    assert names == ["config.json", "generation_config.json", "merges.txt", "tokenizer_config.json"]
    assert json.loads(stored.path_of(archive, 1, names[-1]).read_text()) == {"eos_token": "<end>"}


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_fp8_and_ties_of_a_model_that_transformers_lacks(channel, push, saved, dtype):
    values, scales, embedding = (
        torch.randn(16, 32).to(torch.float8_e4m3fn),
        torch.rand(2, 2).to(dtype),
        torch.randn(4, 4),
    )
    weights = {"w.weight": values, "w.weight_scale_inv": scales, "model.embed_tokens.weight": embedding}
    folder = saved(
        weights, model_type="new", tie_word_embeddings=True, quantization_config={"weight_block_size": [8, 16]}
    )
    served, served_scales, head = torch.zeros_like(values), torch.zeros(2, 2), torch.zeros(4, 4)
    quant = ws.BlockFP8(served_scales, (8, 16))
    receiver = channel.receiver([ws.Shard("w.weight", served, quant=quant), ws.Shard("lm_head.weight", head)])
    push(folder, *channel.flags)
    assert receiver.swap(1) == 1
    for found, expected in ((served, values), (served_scales, scales.float()), (head, embedding)):
        assert_same_bits(found, expected)


def test_a_failed_upload_says_what_the_replicas_have(channel, push, saved, tmp_path):
    receiver, archive = channel.receiver(blank()), tmp_path / "archive"
    archive.mkdir()
    (archive / "versions").mkdir()
    (archive / "versions/000000000001.json").mkdir()
    error = push(saved(trained(1)), *channel.flags, "--archive", archive, status=1)
    assert "version 1 reached the replicas, but was not stored" in error and receiver.swap(1) == 1


def test_ctrl_c_leaves_the_archive_as_it_was(push, saved, tmp_path, monkeypatch):
    def interrupt(*_):
        assert list(archive.glob("data/000000000002-*/*.safetensors"))
        raise KeyboardInterrupt

    archive = tmp_path / "archive"
    push(saved(trained(1)), "--archive", archive)
    before = sorted(archive.rglob("*"))
    with monkeypatch.context() as patch:
        patch.setattr("weightsync.archive.writer.write_extras", interrupt)
        push(saved(trained(2)), "--archive", archive, "--keep", 1, status=130)
    assert sorted(archive.rglob("*")) == before
    assert push(saved(trained(2)), "--archive", archive, "--json")["version"] == 2


def test_a_terminal_gets_a_bar(saved, tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("TTY_COMPATIBLE", "1")
    monkeypatch.setenv("TERM", "xterm")
    with pytest.raises(SystemExit, match="0"):
        main(["push", str(saved({"w": torch.ones(250_000)})), "--archive", str(tmp_path / "archive"), "--json"])
    out, err = capsys.readouterr()
    assert json.loads(out)["version"] == 1 and "Storing" in err and "1.0/1.0 MB" in err


def test_an_index_must_be_true_unless_one_file_has_replaced_it(push, saved, tmp_path):
    folder, archive = saved(trained(1)), tmp_path / "archive"
    index = folder / "model.safetensors.index.json"
    index.write_text(json.dumps({"weight_map": {"embed": "old.safetensors"}}))
    save_file({"other": torch.ones(1)}, folder / "consolidated.safetensors")
    push(folder, "--archive", archive)
    stored.assert_holds(archive, 1, trained(1))
    (folder / "model.safetensors").unlink()
    assert "old.safetensors: cannot read" in push(folder, "--archive", archive, status=2)
    (folder / "consolidated.safetensors").rename(folder / "old.safetensors")
    assert "old.safetensors lacks embed" in push(folder, "--archive", archive, status=2)
    index.write_text("[]")
    assert "weight_map" in push(folder, "--archive", archive, status=2)


def test_the_files_are_mapped(saved):
    folder = saved({"w": torch.ones(1 << 16)})
    [shard] = Pretrained.open(str(folder)).shards
    maps = [
        line.split()[0].split("-") for line in Path("/proc/self/maps").read_text().splitlines() if str(folder) in line
    ]
    assert any(int(start, 16) <= shard.tensor.data_ptr() < int(end, 16) for start, end in maps)


def test_an_id_is_found_in_the_hubs_cache(push, saved, tmp_path, monkeypatch):
    from huggingface_hub import constants

    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    repository, commit = tmp_path / "hub/models--some--model", "a" * 40
    for name in ("refs", "snapshots"):
        (repository / name).mkdir(parents=True)
    (repository / "refs/main").write_text(commit)
    saved(trained(1)).rename(repository / "snapshots" / commit)
    push("some/model", "--archive", tmp_path / "archive")
    stored.assert_holds(tmp_path / "archive", 1, trained(1))
    assert "could not download some/other" in push("some/other", "--archive", tmp_path / "archive", status=2)


def test_refusals(channel, push, saved, tmp_path):
    good, cut, archive = saved(trained(1)), saved(trained(1)), ("--archive", tmp_path / "archive")
    (cut / "model.safetensors").write_bytes((good / "model.safetensors").read_bytes()[:-1])
    for arguments, message in [
        ((good,), "say where to"),
        ((good, "--channel", "policy"), "say where the channel is"),
        ((good, *channel.flags, "--keep", 1), "--keep is for"),
        ((good, *archive, "--timeout", 0), "--timeout"),
        ((good, "--archive", "ftp://host/folder"), "--archive: "),
        ((tmp_path / "none", *archive), "no checkpoint at"),
        ((tmp_path, *archive), "has no safetensors"),
        ((cut, *archive), "is damaged"),
    ]:
        assert message in push(*arguments, status=2)
    assert not (tmp_path / "archive").exists()
    assert "there is no channel" in push(good, *channel.flags, status=1)
    channel.receiver(blank()).close()
    assert "no live replica" in push(good, *channel.flags, status=1)
    channel.receiver({"other": torch.zeros(1)})
    assert "other: no trainer has this name" in push(good, *channel.flags, *archive, status=1)
    assert not stored.versions(tmp_path / "archive")

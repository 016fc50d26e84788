"""`weightsync export`, of what trainers and `push` have stored. transformers and safetensors read the result."""

import json
import os
import re
import shlex
import signal
import subprocess
import sys
import threading
from pathlib import Path

import pytest
import tokenizers
import torch
import torch.distributed as dist
import transformers
from safetensors.torch import load_file, save_file
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import weightsync as ws
from tests import archives, stored
from tests.channels import PATIENCE_S, assert_same_bits, eventually, split, trained
from tests.weightsync.weights.reference import saved, tiny
from weightsync.archive import export as exporting
from weightsync.archive.heads import STORED_DTYPES
from weightsync.archive.objects import Objects
from weightsync.archive.reader import Reader
from weightsync.archive.writer import write_version
from weightsync.channel.store import serve
from weightsync.cli import main

ROOT = Path(__file__).parents[3]


@pytest.fixture
def run(capsys):
    def run(*arguments, status=0):
        """What it printed. With --json, `out` is the report."""
        capsys.readouterr()
        with pytest.raises(SystemExit) as exited:
            main(list(map(str, arguments)))
        printed = capsys.readouterr()
        assert exited.value.code == status, printed.err
        return printed._replace(out=json.loads(printed.out)) if "--json" in arguments and not status else printed

    return run


def tensors_in(folder):
    return {name: each for path in folder.glob("*.safetensors") for name, each in load_file(path).items()}


def assert_same(found, expected):
    assert found.keys() == expected.keys()
    for name, tensor in expected.items():
        assert_same_bits(found[name], tensor, name)


def assert_loads_as(folder, model):
    loaded, info = type(model).from_pretrained(folder, output_loading_info=True)
    assert not any(info.values()), info
    assert_same(loaded.state_dict(), model.state_dict())
    assert loaded.num_parameters() == model.num_parameters()  # So the same are tied.


def tokenizer():
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({"?": 0, "two": 1, "words": 2}, unk_token="?"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    return transformers.PreTrainedTokenizerFast(tokenizer_object=words, chat_template="{{ messages[0].content }}!")


def after(function, monkeypatch, action, calls=1):
    """Has `action` follow one call of a method of `Reader`."""
    original, left = getattr(Reader, function), [calls]

    def followed(*args):
        result = original(*args)
        left[0] -= 1
        if not left[0]:
            action()
        return result

    monkeypatch.setattr(Reader, function, followed)


# ---- Models ----


@pytest.mark.parametrize(
    ("architecture", "is_tied"),
    [("LlamaForCausalLM", True), ("MixtralForCausalLM", False), ("LlavaForConditionalGeneration", False)],
)
def test_what_was_pushed_comes_back(run, tmp_path, monkeypatch, architecture, is_tied):
    monkeypatch.setattr(exporting, "FILE_BYTES", 5000)
    model, source, folder = (
        tiny(architecture, tie_word_embeddings=is_tied).bfloat16(),
        tmp_path / "in",
        tmp_path / "out",
    )
    weights = saved(model, source)
    tokenizer().save_pretrained(source)
    run("push", source, "--archive", tmp_path / "archive", "--step", 12)
    report, warnings = run("export", tmp_path / "archive", folder, "--json")
    assert (report["version"], report["step"], report["missing"], warnings) == (1, 12, [], "")
    assert (report["tensors"], report["nbytes"]) == (len(weights), sum(each.nbytes for each in weights.values()))
    assert report["files"] == sorted(path.name for path in folder.iterdir()) and exporting.INDEX in report["files"]
    assert_same(tensors_in(folder), weights)
    assert_loads_as(folder, model)
    for path in source.iterdir():
        assert path.suffix == ".safetensors" or (folder / path.name).read_bytes() == path.read_bytes()
    loaded = transformers.AutoTokenizer.from_pretrained(folder)
    assert loaded.apply_chat_template([{"content": "two words"}], return_dict=False) == [1, 2, 0]


def moe(steps=0):
    model = tiny("Qwen3MoeForCausalLM", tie_word_embeddings=True)
    for _ in range(steps):
        learn(model)
    return model


@torch.no_grad()
def learn(model):
    """Changes a few elements, in a way that does not depend on who holds them."""
    for parameter in model.parameters():
        local = parameter.to_local() if hasattr(parameter, "to_local") else parameter
        local += (local % 29 == 0) * 29


def train_with_fsdp(address, folder):
    model = fully_shard(moe(), mesh=init_device_mesh("cpu", (dist.get_world_size(),)))
    with ws.Sender(model, store=address, archive=folder, min_replicas=0, timeout=PATIENCE_S) as sender:
        for step in (1, 2, 3):
            learn(model)
            sender.sync(step)
            eventually(lambda: step in stored.versions(folder))  # noqa: B023


def test_each_version_of_fsdp_trainers_loads(run, workers, tmp_path):
    server, archive = serve("127.0.0.1", 0), tmp_path / "archive"
    workers.run(train_with_fsdp, 2, f"127.0.0.1:{server.port}", archive)
    newest = stored.manifest(archive, 3)
    assert (newest["bases"], len(newest["files"])) == ([1, 2], 2)
    for version, option in ((1, ("--version", 1)), (2, ("--version", 2)), (3, ())):
        printed = run("export", archive, tmp_path / str(version), *option)
        assert f"Exported version {version} (step {version})" in printed.out and not printed.err
        assert_loads_as(tmp_path / str(version), moe(version))
    assert_same(tensors_in(tmp_path / "3"), saved(moe(3), tmp_path / "reference"))


def test_block_fp8_loads_with_its_scales(run, tmp_path):
    source, folder = tmp_path / "in", tmp_path / "out"
    model = tiny("LlamaForCausalLM").bfloat16()
    model.config.quantization_config = {"quant_method": "fp8", "weight_block_size": [8, 8]}
    model.config.save_pretrained(source)
    weights, expected = model.state_dict(), model.state_dict()
    for name in [name for name in weights if name.endswith("proj.weight")]:
        shape = weights[name].shape
        values, scales = torch.randn(shape).to(torch.float8_e4m3fn), 2.0 ** torch.randint(9, [n // 8 for n in shape])
        weights |= {name: values, f"{name}_scale_inv": scales}
        expected[name] = (values.float() * scales.kron(torch.ones(8, 8))).bfloat16()
    save_file(weights, source / "model.safetensors")
    run("push", source, "--archive", tmp_path / "archive")
    assert not run("export", tmp_path / "archive", folder).err
    assert_same(tensors_in(folder), weights)
    plain = transformers.FineGrainedFP8Config(weight_block_size=(8, 8), dequantize=True)
    assert_same(type(model).from_pretrained(folder, quantization_config=plain, dtype="bfloat16").state_dict(), expected)


def test_the_base_gives_what_the_archive_lacks(run, tmp_path):
    model, base, archive = tiny("LlamaForCausalLM", tie_word_embeddings=True), tmp_path / "base", tmp_path / "archive"
    tiny("LlamaForCausalLM", tie_word_embeddings=True).bfloat16().save_pretrained(base)
    tokenizer().save_pretrained(base)
    write_version(Objects(archive), 1, [ws.shards(model)])
    assert "no config.json" in run("export", archive, tmp_path / "bare").err
    assert_same(tensors_in(tmp_path / "bare"), model.state_dict())  # Nothing says that a loader would tie the two.

    write_version(
        Objects(archive), 2, [ws.shards(model)], extras={"config.json": model.config.to_json_string().encode()}
    )
    assert not run("export", archive, tmp_path / "out", "--base", base).err
    assert_loads_as(tmp_path / "out", model)
    assert transformers.AutoTokenizer.from_pretrained(tmp_path / "out").encode("words") == [2]
    assert "no config and no tokenizer" in run("export", archive, tmp_path / "no", "--base", archive, status=2).err


def test_a_config_neither_hides_nor_invents_a_tensor(run, tmp_path):
    """It ties two that the trainer held apart, and has one that the trainer left out."""
    model = tiny("LlamaForCausalLM")
    model.config.tie_word_embeddings = True
    weights = {name: each for name, each in model.state_dict().items() if name != "model.norm.weight"}
    extras = {"config.json": model.config.to_json_string().encode()}
    write_version(Objects(tmp_path / "archive"), 1, [ws.shards(weights)], extras=extras)
    report, warning = run("export", tmp_path / "archive", tmp_path / "out", "--json")
    assert report["missing"] == ["model.norm.weight"] and "model.norm.weight" in warning
    assert_same(tensors_in(tmp_path / "out"), weights)


def test_the_manuals_commands(run, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (model := tiny("LlamaForCausalLM")).save_pretrained("checkpoint-1200")
    for line in re.findall(r"^weightsync (.*s3://.*)", (ROOT / "docs/push.md").read_text(), re.MULTILINE):
        run(*shlex.split(line.replace("s3://bucket/", "").replace("Qwen/Qwen3-8B", "checkpoint-1200")))
    for folder in ("newest", "first"):
        assert_loads_as(tmp_path / folder, model)


# ---- Tensors ----


@pytest.mark.parametrize("batch_bytes", [200, 1 << 20])
def test_every_dtype_and_shape_comes_whole_from_any_cut(run, tmp_path, monkeypatch, cache_folder, batch_bytes):
    monkeypatch.setattr(exporting, "BATCH_BYTES", batch_bytes)
    weights = {
        name: torch.randint(2 if name == "bool" else 256, (3, 5 * itemsize), dtype=torch.uint8).view(
            getattr(torch, name)
        )
        for name, (_, itemsize) in STORED_DTYPES.items()
    } | trained(1, {"deep": (2, 3, 70)})
    values, scales = torch.randn(40, 24).to(torch.float8_e4m3fn), torch.rand(3, 3)
    whole = {"scalar": torch.tensor(3.5), "empty": torch.empty(0, 4)}
    ranks = [*split(weights, 2, dim=1), [*ws.shards(whole), ws.Shard("q", values, quant=ws.BlockFP8(scales, (16, 8)))]]
    write_version(Objects(tmp_path / "archive"), 1, ranks)
    batches, read = [], Reader.read
    monkeypatch.setattr(Reader, "read", lambda *args: batches.append(args[-1]) or read(*args))
    run("export", tmp_path / "archive", tmp_path / "out")
    assert_same(tensors_in(tmp_path / "out"), weights | whole | {"q": values, "q_scale_inv": scales})
    assert {shard.tensor.untyped_storage().nbytes() <= batch_bytes for batch in batches for shard in batch} == {True}
    assert not cache_folder.exists()


def test_a_chain_and_a_push_on_each_kind_of_store(run, archive_url, tmp_path):
    history = archives.store(archive_url, 3)
    run("export", archive_url, tmp_path / "new/folder")
    run("push", tmp_path / "new/folder", "--archive", archive_url, "--keep", 1)
    assert run("export", archive_url, tmp_path / "again", "--json").out["version"] == 4
    for folder in ("new/folder", "again"):
        assert_same(tensors_in(tmp_path / folder), history[3])
    assert "it has 4" in run("export", archive_url, tmp_path / "old", "--version", 3, status=2).err


@pytest.mark.slow
def test_an_s3_server_that_dies_leaves_no_checkpoint(run, s3, tmp_path, monkeypatch):
    monkeypatch.setattr(exporting, "FILE_BYTES", 1)
    archives.store(s3.url)
    after("read", monkeypatch, s3.kill)
    error = run("export", s3.url, tmp_path / "out", "--timeout", 6, status=1).err
    assert "check that the store can be reached" in error and not (tmp_path / "out").exists()
    assert not any(s3.environment[name] in error for name in ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"))


def test_the_working_directory_may_be_the_folder_and_a_terminal_gets_a_bar(run, tmp_path, monkeypatch):
    write_version(Objects(tmp_path / "archive"), 1, [ws.shards({"w": torch.ones(250_000)})])
    (tmp_path / "here").mkdir()
    monkeypatch.chdir(tmp_path / "here")
    monkeypatch.setenv("TTY_COMPATIBLE", "1")
    monkeypatch.setenv("TERM", "xterm")
    report, bar = run("export", "../archive", ".", "--json")
    assert report["files"] == [path.name for path in Path().iterdir()] == ["model.safetensors"]
    assert "Exporting" in bar and "1.0/1.0 MB" in bar


# ---- Faults ----


def test_refusals(run, tmp_path):
    archive, taken, folder = tmp_path / "archive", tmp_path / "taken", tmp_path / "new/folder"
    archives.store(archive, 2, first=4)
    write_version(Objects(tmp_path / "hollow"), 1, [[]])
    (tmp_path / "killed" / exporting.UNFINISHED).mkdir(parents=True)
    (tmp_path / "link").symlink_to("nowhere")
    taken.mkdir()
    (taken / "model.safetensors").write_text("mine")
    before = sorted(tmp_path.rglob("*"))
    for arguments, message in [
        ((archive, taken), "is not empty: it has model.safetensors"),
        ((archive, taken / "model.safetensors"), "Not a directory"),
        ((archive, tmp_path / "killed"), "is running, or was killed"),
        ((archive, tmp_path / "link"), "cannot export to"),
        ((archive, folder, "--version", 3), "has no version 3; it has 4, 5"),
        ((archive, folder, "--version", 10**30), "has no version 1000"),
        ((archive, folder, "--version", 0), "--version"),
        ((archive, folder, "--timeout", 0), "--timeout"),
        ((archive, folder, "--base", tmp_path / "none"), "no checkpoint at"),
        ((tmp_path / "none", folder), "has no version"),
        ((tmp_path / "hollow", folder), "has no tensors"),
        (("ftp://host/folder", folder), "ARCHIVE: "),
    ]:
        assert message in run("export", *arguments, status=2).err
    assert sorted(tmp_path.rglob("*")) == before and (taken / "model.safetensors").read_text() == "mine"


@pytest.mark.parametrize("version", [1, 2])
@pytest.mark.parametrize("harm", ["a flipped bit", "a flipped head", "truncated", "gone", "its manifest"])
def test_damage_is_named_and_leaves_nothing(run, tmp_path, monkeypatch, harm, version):
    monkeypatch.setattr(exporting, "FILE_BYTES", 1)  # So that some files are finished by then.
    archive, folder = tmp_path / "archive", tmp_path / "new/folder"
    history = archives.store(archive, 2)
    path = stored.path_of(archive, version, "00000-000.safetensors")
    path = archive / f"versions/{version:012d}.json" if harm == "its manifest" else path
    data = bytearray(path.read_bytes())
    data[20 if harm == "a flipped head" else -2] ^= 1
    path.unlink() if harm == "gone" else path.write_bytes(data[:-5] if harm == "truncated" else data)
    error = run("export", archive, folder, status=1).err
    assert str(path) in error and not folder.parent.exists()
    if version == 2:
        run("export", archive, folder, "--version", 1)
        assert_same(tensors_in(folder), history[1])


def test_a_tensor_of_which_a_part_was_never_stored(run, tmp_path):
    write_version(Objects(tmp_path / "archive"), 1, split(trained(1), 2)[:1])
    error = run("export", tmp_path / "archive", tmp_path / "out", status=1).err
    assert "does not have all of its tensors whole" in error and "embed" in error and not (tmp_path / "out").exists()


def test_a_name_in_a_manifest_cannot_lead_out_of_the_folder(run, tmp_path):
    write_version(Objects(tmp_path / "archive"), 1, [ws.shards(trained(1))], extras={"note": b"x"})
    manifest = tmp_path / "archive/versions/000000000001.json"
    manifest.write_text(manifest.read_text().replace('"note"', '"../../note"'))
    (tmp_path / "archive/note").write_bytes(b"x")
    assert "extras.0.name" in run("export", tmp_path / "archive", tmp_path / "out", status=1).err
    assert [path.name for path in tmp_path.iterdir()] == ["archive"]


@pytest.mark.parametrize("grace", [900, 0])
def test_a_trainer_removes_the_chain_that_is_being_read(run, tmp_path, monkeypatch, grace):
    archive, folder = tmp_path / "archive", tmp_path / "out"
    history = archives.store(archive, 2)

    def go_on():
        options = {"archive": ws.Archive(archive, keep=1, grace=grace), "min_replicas": 0, "timeout": PATIENCE_S}
        for _ in range(2):  # The second finds the first's marks.
            with ws.Sender(trained(1), store=dist.HashStore(), **options) as sender:
                sender.sync()
        assert stored.versions(archive) == [4]

    monkeypatch.setattr(exporting, "FILE_BYTES", 1)
    after("read", monkeypatch, go_on)
    printed = run("export", archive, folder, status=0 if grace else 1)
    if grace:
        assert_same(tensors_in(folder), history[2])
    else:
        assert "is still kept" in printed.err and not folder.exists()


def test_files_that_appear_meanwhile_are_kept(run, tmp_path, monkeypatch):
    archives.store(tmp_path / "archive")
    theirs = tmp_path / "out/model.safetensors"
    after("read", monkeypatch, lambda: theirs.write_text("theirs"))
    assert "is not empty" in run("export", tmp_path / "archive", theirs.parent, status=2).err
    assert list(theirs.parent.iterdir()) == [theirs] and theirs.read_text() == "theirs"


@pytest.mark.parametrize("existed", [False, True])
def test_ctrl_c_during_a_read_that_hangs_leaves_the_folder_as_it_was(run, tmp_path, monkeypatch, existed):
    archives.store(tmp_path / "archive")
    folder, is_over = tmp_path / "out", threading.Event()
    if existed:
        folder.mkdir()

    def hang(*_):
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
        is_over.wait(PATIENCE_S)
        raise ws.ArchiveError("too late")

    monkeypatch.setattr(exporting, "FILE_BYTES", 1)
    after("read", monkeypatch, lambda: monkeypatch.setattr(Objects, "get_range", hang))
    try:
        run("export", tmp_path / "archive", folder, status=130)
    finally:
        is_over.set()
    assert folder.exists() == existed and not list(folder.glob("*"))


@pytest.mark.slow
def test_a_disk_that_is_too_small_or_fills_up(tmp_path):
    mounted = ["unshare", "--mount", "--map-root-user", "sh", "-ec", 'mount -t tmpfs -o size=2m small "$0"; "$@"']
    (disk := tmp_path / "disk").mkdir()
    if subprocess.run([*mounted, disk, "true"], check=False).returncode:
        (pytest.fail if os.environ.get("WEIGHTSYNC_TEST_STRICT") else pytest.skip)("needs `unshare --mount`")
    program = f"import sys, {__name__} as test; test.fill_the_disk(test.Path(sys.argv[1]))"
    done = subprocess.run(
        [*mounted, disk, sys.executable, "-c", program, disk], cwd=ROOT, capture_output=True, text=True
    )
    assert done.returncode == 0 and re.search("No space left on device.*\n.*free; make room", done.stderr), done.stderr


def fill_the_disk(disk):
    archives.store(archive := disk.parent / "archive")
    after("read", pytest.MonkeyPatch(), lambda: (disk / "ballast").write_bytes(bytes(3 << 19)))
    for _ in range(2):
        with pytest.raises(SystemExit, match="1"):
            main(["export", str(archive), str(disk / "out")])
        assert [path.name for path in disk.iterdir()] == ["ballast"]

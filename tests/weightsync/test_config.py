import json
from pathlib import Path
from typing import Any, Literal

import pytest
from pydantic import BaseModel, PositiveInt, ValidationInfo, field_validator

from weightsync.config import MAX_BYTES, load
from weightsync.errors import UsageError


class Trainer(BaseModel, extra="forbid"):
    fsdp: PositiveInt = 1
    dtype: Literal["float32", "bfloat16"] = "float32"
    lr: float = 0.1


class Config(BaseModel, extra="forbid"):
    model: dict[str, Any]
    trainer: Trainer = Trainer()
    output: Path | None = None

    @field_validator("output")
    @classmethod
    def _beside_the_file(cls, output: Path, info: ValidationInfo) -> Path:
        if output.suffix:
            raise ValueError("should be a folder")
        return info.context["folder"] / output


YAML = "# café\nmodel: {eps: 1e-5}\ntrainer:\n  fsdp: 2\n  lr: 1e-6\n"
SETTINGS = {"model": {"eps": 1e-5}, "trainer": {"fsdp": 2, "lr": 1e-6}}


def refusal(path: Path) -> str:
    with pytest.raises(UsageError) as caught:
        load(path, Config)
    assert str(caught.value).startswith(f"{path}:")
    return str(caught.value)


@pytest.mark.parametrize(
    "content",
    [
        pytest.param(YAML.encode(), id="plain"),
        pytest.param(YAML.encode("utf-8-sig"), id="bom"),
        pytest.param(YAML.encode("utf-16"), id="utf-16"),
        pytest.param(YAML.replace("\n", "\r\n").encode(), id="crlf"),
        pytest.param(YAML.replace("1e-6", "1.0E-06").encode(), id="spelled-out-float"),
        pytest.param(json.dumps(SETTINGS, separators=",:").encode(), id="json"),
        pytest.param(json.dumps(SETTINGS, indent="\t").encode("utf-8-sig"), id="json-with-tabs"),
        pytest.param(b"model: {eps: 1e-5}\ntrainer: {<<: {fsdp: 4, lr: 1e-6}, fsdp: 2}", id="merge-key"),
    ],
)
def test_configs_as_people_save_them_load_alike(tmp_path, content):
    path = tmp_path / "job.yaml"
    path.write_bytes(content)
    assert load(path, Config) == Config(**SETTINGS)


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        (b"model: {}\ntrainer: {fspd: 2}", "trainer.fspd: unknown key; did you mean trainer.fsdp?"),
        (b"model: {}\nfsdp: 2", "fsdp: unknown key; did you mean trainer.fsdp?"),
        (b"model: {}\nzebra: 2", "zebra: unknown key; the keys here are model, trainer, output"),
        (b"model: {}\ntrainer:\n  lr: 1\n  lr: 2", "line 4: trainer.lr: duplicate key, already set on line 3"),
        (b'{"model": {}, "model": {}}', "model: duplicate key"),
        (b"model: {}\ntrainer: {fsdp: two}", "trainer.fsdp: should be a valid integer"),
        (b"model: {}\ntrainer: {fsdp: 2.5}", "got 2.5"),
        (b"model: {}\ntrainer: {fsdp: yes}", "trainer.fsdp: should be a number, got True"),
        (b"model: {}\ntrainer: {fsdp: 0}", "trainer.fsdp: should be greater than 0, got 0"),
        (b"model: {}\ntrainer: {dtype: int3}", "trainer.dtype: should be 'float32' or 'bfloat16', got 'int3'"),
        (b"model: {}\ntrainer:", "trainer: expected `key: value` lines under it, got nothing"),
        (b"model: {}\noutput: a.txt", "output: should be a folder"),
        (b"trainer: {}", "model: required, but missing"),
        (b"model: {}\ntrainer: [1", "line 3:"),
        (b"trainer:\n\tfsdp: 2", "cannot start any token: '\\tfsdp: 2'"),
        (b"model: !!python/object/apply:os.getpid []", "could not determine a constructor"),
        (b"model: 2026-13-45", "month must be in 1..12"),
        (b"- model", "expected `key: value` lines, got ['model']"),
        (b"# nothing\n", "the file is empty"),
        ("model: caf\xe9\n".encode("latin-1"), "save it as UTF-8"),
        pytest.param(b" " * (MAX_BYTES + 1), "larger than 1 MiB", id="huge"),
    ],
)
def test_a_bad_config_gets_one_message_with_the_file_and_the_key(tmp_path, content, expected):
    path = tmp_path / "job.yaml"
    path.write_bytes(content)
    assert expected in refusal(path)


def test_every_fault_is_reported_at_once(tmp_path):
    path = tmp_path / "job.yaml"
    path.write_text("trainer: {fsdp: 0, lr: fast}")
    keys = [line.split(":")[0].strip() for line in refusal(path).splitlines()[1:]]
    assert keys == ["model", "trainer.fsdp", "trainer.lr"]


def test_a_missing_file_and_a_folder_are_named(tmp_path):
    assert "No such file" in refusal(tmp_path / "absent.yaml")
    assert "Is a directory" in refusal(tmp_path)


def test_validators_know_the_folder_of_the_file(tmp_path):
    (tmp_path / "job.yaml").write_text("model: {}\noutput: runs")
    assert load(tmp_path / "job.yaml", Config).output == tmp_path / "runs"

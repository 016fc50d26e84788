"""`weightsync bench vllm`, on a tiny model. It checks each update against a cold start itself."""

import json

import pytest

from tests.vllm.engines import make_model
from weightsync.bench import hosts
from weightsync.bench.errors import BenchError
from weightsync.cli import main


def bench(*arguments):
    with pytest.raises(SystemExit) as stop:
        main(["bench", "vllm", *map(str, arguments)])
    return stop.value.code


@pytest.mark.timeout(900)
def test_every_method_moves_the_whole_model(tmp_path, capsys):
    try:
        with hosts.star(1, 100):
            pass
    except BenchError as error:
        pytest.skip(str(error))
    model = make_model("llama", 0)
    model.save_pretrained(tmp_path)
    capsys.readouterr()

    assert bench("--model", tmp_path, "--rounds", 2, "--link-gbps", 0.1, "--json") == 0

    report = json.loads(capsys.readouterr().out)
    rounds = {name: method["rounds"] for name, method in report["times"].items()}
    assert {name: [each["transport"] for each in updates] for name, updates in rounds.items()} == {
        "reload": ["disk cache"] * 6,
        "host": ["shm"] * 2,
        "link": ["tcp"] * 2,
        "link-inplace": ["tcp"] * 2,
    }
    nbytes = sum(tensor.nbytes for tensor in model.state_dict().values())
    assert all(nbytes <= each["nbytes"] < 1.05 * nbytes for updates in rounds.values() for each in updates)
    assert len(report["targets"]) == 3


def test_a_folder_without_weights_is_refused(tmp_path, capsys):
    assert bench("--model", tmp_path, "--link-gbps", 0) == 2
    assert "is no folder with a config.json and safetensors" in capsys.readouterr().err

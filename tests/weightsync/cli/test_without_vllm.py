"""What needs vLLM is tested in tests/vllm. Without it, the commands say so before they start anything."""

import sys
from pathlib import Path

import pytest

from weightsync.cli import main

CONFIG = str(Path(__file__).parents[3] / "configs" / "tiny-vllm.yaml")


@pytest.mark.parametrize("arguments", [["run", CONFIG], ["run", CONFIG, "--prepare"], ["bench", "vllm"]])
def test_the_error_gives_the_remedy(arguments, monkeypatch, tmp_path, capsys):
    monkeypatch.setitem(sys.modules, "vllm", None)
    monkeypatch.chdir(tmp_path)
    with pytest.raises(SystemExit) as stop:
        main(arguments)
    assert stop.value.code == 2
    assert "needs vLLM, which is not installed; `pip install vllm`" in capsys.readouterr().err
    assert not list(tmp_path.iterdir())

import re
import subprocess
import sys
from pathlib import Path

import pytest
import typer

from weightsync import cli
from weightsync.cli.output import console
from weightsync.errors import SyncTimeout, UsageError


@pytest.mark.parametrize("words", [[], ["run"], ["bench"], ["bench", "sync"]])
def test_help_imports_nothing_heavy(words):
    command = [sys.executable, "-X", "importtime", "-m", "weightsync", *words, "--help"]
    result = subprocess.run(command, capture_output=True, text=True, check=True)
    imported = {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
    assert "Usage: weightsync" in result.stdout
    assert not re.search(r"\w\.\.\.$", result.stdout, re.MULTILINE)  # A summary that was cut off.
    assert "typer" in imported
    assert not imported & {"torch", "ray", "numpy", "pydantic", "transformers", "matplotlib"}


@pytest.mark.parametrize(
    ("error", "status", "message"),
    [
        (UsageError("bad [red]key[/red]"), 2, "error: bad [red]key[/red]\n"),
        (SyncTimeout("rank 3 is late"), 1, "error: rank 3 is late\n"),
        (KeyboardInterrupt(), 130, ""),
        (
            ModuleNotFoundError(name="ray"),
            1,
            "error: this command needs ray; install it with: pip install 'weightsync[job]'\n",
        ),
    ],
)
def test_a_failure_is_one_message_and_a_status(monkeypatch, capsys, error, status, message):
    monkeypatch.setattr(cli, "app", typer.Typer())

    @cli.app.command()
    def fail():
        raise error

    with pytest.raises(SystemExit) as exited:
        cli.main([])
    assert (exited.value.code, capsys.readouterr().err) == (status, message)


def test_a_dry_run_asks_only_for_its_own_extra(monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "transformers", None)
    with pytest.raises(SystemExit, match="1"):
        cli.main(["plan", "--model", str(Path(__file__).parents[3] / "configs/models/qwen3-8b.json")])
    assert "pip install 'weightsync[plan]'" in capsys.readouterr().err


def test_the_console_prints_text_as_it_is(capsys):
    console().print("w[red]:smile:[/bold]")
    assert capsys.readouterr().out == "w[red]:smile:[/bold]\n"

"""What the commands' reports have in common."""

import json
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Annotated

import typer

from weightsync.errors import ArchiveError, UsageError

if TYPE_CHECKING:
    from rich.console import Console

JsonFlag = Annotated[bool, typer.Option("--json", help="Print the report as JSON.")]


def console(*, stderr: bool = False) -> "Console":
    """A console that prints strings as they are: a tensor called `w[red]` is not markup."""
    from rich.console import Console

    return Console(stderr=stderr, markup=False, emoji=False, highlight=False)


@contextmanager
def progress_bar(title: str, total_bytes: int | None) -> Iterator[Callable[[int], None]]:
    """On a terminal's stderr. Gives a function that adds bytes. With no total it shows only the time."""
    from rich import progress

    out = console(stderr=True)
    rates = (progress.DownloadColumn(), progress.TransferSpeedColumn()) if total_bytes else ()
    columns = (progress.TextColumn(title), progress.BarColumn(), *rates, progress.TimeElapsedColumn())
    with progress.Progress(*columns, console=out, transient=True, disable=not out.is_terminal) as shown:
        task = shown.add_task(title, total=total_bytes)
        yield lambda nbytes: shown.advance(task, nbytes)


@contextmanager
def as_usage(argument: str) -> Iterator[None]:
    """Around the check of one argument."""
    try:
        yield
    except (ValueError, ArchiveError) as error:
        raise UsageError(f"{argument}: {error}") from None


def print_json(report: object) -> None:
    print(json.dumps(report), flush=True)

"""What the commands' reports have in common."""

import json
from typing import TYPE_CHECKING, Annotated

import typer

if TYPE_CHECKING:
    from rich.console import Console

JsonFlag = Annotated[bool, typer.Option("--json", help="Print the report as JSON.")]


def console(*, stderr: bool = False) -> "Console":
    """A console that prints strings as they are: a tensor called `w[red]` is not markup."""
    from rich.console import Console

    return Console(stderr=stderr, markup=False, emoji=False, highlight=False)


def print_json(report: object) -> None:
    print(json.dumps(report), flush=True)

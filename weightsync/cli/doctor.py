"""`weightsync doctor`: whether this machine can sync, and what to do if not."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Annotated

import typer

from weightsync.cli.output import JsonFlag, console, print_json
from weightsync.errors import UsageError
from weightsync.units import count

if TYPE_CHECKING:
    from weightsync.doctor.finding import Finding

_TITLES = {"transports": "Transports", "nics": "NICs", "gpus": "GPUs", "limits": "Limits", "versions": "Versions"}
_STYLES = {"ok": "green", "absent": "dim", "warning": "yellow", "failed": "bold red"}


def doctor(
    transport: Annotated[
        str | None, typer.Option(help="Try only these of shm,verbs,efa,tcp, and fail if one is absent.")
    ] = None,
    timeout: Annotated[float, typer.Option(help="Seconds after which one check counts as hung.")] = 60.0,
    as_json: JsonFlag = False,
) -> None:
    """Check whether this machine can sync, and say what to do if not.

    It lists transports, NICs, GPUs, limits and versions, and tries a real write on each rail.
    """
    from dataclasses import asdict

    from weightsync.doctor import examine
    from weightsync.doctor.finding import TRANSPORTS

    names = [] if transport is None else [name.strip() for name in transport.lower().split(",")]
    if unknown := [name for name in names if name not in TRANSPORTS]:
        raise UsageError(f"--transport: cannot read {unknown[0]!r}; give some of {','.join(TRANSPORTS)}")
    if not 0 < timeout <= 86400:
        raise UsageError(f"--timeout must be above 0 and at most 86400 seconds, not {timeout:g}")
    findings = examine(names, timeout_s=timeout)
    ok = all(finding.status != "failed" for finding in findings)
    if as_json:
        print_json({"ok": ok, "findings": [asdict(finding) for finding in findings]})
    else:
        _show(findings)
    raise typer.Exit(0 if ok else 1)


def _show(findings: Sequence["Finding"]) -> None:
    from rich.text import Text

    out = console()
    for section, title in _TITLES.items():
        if not (rows := [finding for finding in findings if finding.section == section]):
            continue
        out.print(title)
        width = max(len(row.subject) for row in rows)
        for row in rows:
            status = Text(f"{row.status:7}", _STYLES[row.status])
            out.print(" ", status, f" {row.subject:{width}}  {row.detail}", soft_wrap=True)
            if row.status in ("warning", "failed"):
                out.print(f"{'':{width + 13}}Remedy: {row.remedy}", soft_wrap=True)
        out.print()
    if failed := [finding.subject for finding in findings if finding.status == "failed"]:
        out.print(f"{count(len(failed), 'check')} failed: {', '.join(failed)}.")
    else:
        working = dict.fromkeys(f.subject.split()[0] for f in findings if (f.section, f.status) == ("transports", "ok"))
        out.print(f"This machine can sync over {', '.join(working)}." if working else "No transport was tried.")

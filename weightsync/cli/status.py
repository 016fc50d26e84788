"""`weightsync status`: who is on a live channel, and how they are doing."""

from typing import TYPE_CHECKING, Annotated

import typer

from weightsync.cli.live import NamespaceOption, StoreOption, live_store
from weightsync.cli.output import JsonFlag, console, print_json
from weightsync.units import count

if TYPE_CHECKING:
    from weightsync.channel.status import ChannelStatus, GroupStatus


def status(
    channel: Annotated[str, typer.Option(help="The channel's name.")] = "default",
    store: StoreOption = None,
    namespace: NamespaceOption = None,
    as_json: JsonFlag = False,
) -> None:
    """Show who is on a live channel, their versions and their last errors."""
    with live_store(store, namespace) as found:
        from weightsync.channel.status import live_status

        report = live_status(found, channel)
    if as_json:
        print_json(report.model_dump())
    else:
        _show(report)


def _show(report: "ChannelStatus") -> None:
    from rich.table import Table

    out = console()
    out.print(f"Channel {report.channel!r}: version {report.version}, {count(len(report.replicas), 'replica')}")
    groups: dict[str, GroupStatus] = {f"replica {name!r}": each for name, each in report.replicas.items()}
    if trainers := report.trainers:
        ranks = f", {count(trainers.ranks, 'rank')}" if trainers.ranks else ""
        step = "" if trainers.step is None else f" (step {trainers.step})"
        out.print(f"Trainers: {_state(trainers)}{ranks}, at {trainers.host}, sent version {trainers.version}{step}")
        groups = {"the trainers": trainers, **groups}
    else:
        out.print("Trainers: none has joined")

    if report.replicas:
        table = Table(box=None, pad_edge=False)
        for title in ("replica", "state", "host", "ranks", "holds", "serves", "lag", "transport"):
            table.add_column(title, overflow="fold")
        for name, each in report.replicas.items():
            cells = (each.ranks or "-", each.holds, each.serves, each.lag, each.transport or "-")
            state = _state(each) if each.follows else f"{_state(each)}, pinned"
            table.add_row(name, state, each.host, *map(str, cells))
        out.print("", table)
    if lines := _loads(report):
        out.print("\n" + "\n".join(lines))
    for who, group in groups.items():
        if error := group.last_error:
            when = f", at version {error.version}" if error.version else ""
            out.print(f"\nLast error of {who}{when}: {error.text}")


def _loads(report: "ChannelStatus") -> list[str]:
    lines = []
    for name, replica in report.replicas.items():
        if loads := [f"version {each.version} from {each.tier} in {each.seconds:.2f} s" for each in replica.loads]:
            lines.append(f"Replica {name!r} loaded {', '.join(loads)}")
    rates = [
        f"{tier} {score.hits} of {score.hits + score.misses}"
        + ("" if score.hit_rate is None else f" ({score.hit_rate:.0%})")
        + (f" and {count(score.failures, 'failure')}" if score.failures else "")
        for tier, score in report.tiers.items()
        if score.hits or score.misses or score.failures
    ]
    return [*lines, f"Hits: {', '.join(rates)}"] if rates else lines


def _state(group: "GroupStatus") -> str:
    return f"{group.state} for {group.silent_seconds:.0f} s" if group.state in ("silent", "gone") else group.state

"""A forecast for the terminal."""

from collections.abc import Sequence

from rich import box
from rich.console import Group
from rich.table import Table

from weightsync.dryrun.forecast import Forecast, RankCost
from weightsync.units import count, format_bytes, format_seconds

# With more ranks than this, a side shows its least, mean and most.
MAX_ROWS = 8


def render(forecast: Forecast, subject: dict[str, str]) -> Group:
    """`subject` says what was planned, as labels and their texts."""
    busiest = forecast.busiest
    direction = "sends" if busiest.replica is None else "receives"
    heading = subject | {"Parameters": f"{forecast.parameters:,}"}
    change = "" if forecast.changed is None else f", with {100 * forecast.changed:g}% of the values changed"
    chains, longest = count(len(forecast.chains), "chain"), max(map(len, forecast.chains))
    basis = "" if forecast.changed is None else ": it assumes GPUs, and their speeds"
    verdict = {
        "One sync": f"{format_bytes(forecast.bytes_total)} in {count(forecast.writes, 'write')}{change}",
        "Delivery": forecast.delivery + (f", in {chains} of up to {longest} replicas" if longest > 1 else ""),
        "Busiest link": f"{_name(busiest)} {direction} {format_bytes(busiest.nbytes)}",
        "Bound": f"{format_seconds(forecast.bound_seconds)}, for that link at {forecast.link_gbps:g} Gbit/s",
        "Predicted": f"{format_seconds(forecast.predicted_seconds)} (a prediction, not a measurement{basis})",
    }
    return Group(_facts(heading), _ranks(forecast), _facts(verdict))


def _facts(facts: dict[str, str]) -> Table:
    table = Table.grid(padding=(0, 2))
    table.add_column(style="bold", min_width=12)
    table.add_column(overflow="fold")
    for label, text in facts.items():
        table.add_row(label, text)
    return table


def _ranks(forecast: Forecast) -> Table:
    table = Table("Per rank", box=box.SIMPLE_HEAD)
    quantises = any(cost.memory_bytes > cost.weights_bytes for cost in forecast.trainers)
    for heading in ("On its link", "Writes", "Weights", "With FP8 or spare" if quantises else "With spare"):
        table.add_column(heading, justify="right")
    for side, costs in (("trainers", forecast.trainers), ("rollouts", forecast.rollouts)):
        for label, (nbytes, writes, weights, memory) in _rows(side, costs):
            with_spare = format_bytes(memory) if quantises or side == "rollouts" else ""
            table.add_row(label, format_bytes(nbytes), f"{writes:,.0f}", format_bytes(weights), with_spare)
    return table


def _rows(side: str, costs: Sequence[RankCost]) -> list[tuple[str, Sequence[float]]]:
    figures = [(cost.nbytes, cost.writes, cost.weights_bytes, cost.memory_bytes) for cost in costs]
    if len(costs) <= MAX_ROWS:
        return list(zip(map(_name, costs), figures, strict=True))
    columns = list(zip(*figures, strict=True))
    return [
        (f"{len(costs)} {side}, least", [min(column) for column in columns]),
        (f"{len(costs)} {side}, mean", [sum(column) / len(costs) for column in columns]),
        (f"{len(costs)} {side}, most", [max(column) for column in columns]),
    ]


def _name(cost: RankCost) -> str:
    return f"trainer rank {cost.rank}" if cost.replica is None else f"replica {cost.replica} rank {cost.rank}"

"""What is asked of the engine's process, and what it found."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from statistics import median

from weightsync.bench.report import Ratio, Report, judge, milliseconds
from weightsync.units import format_bytes

RELOAD, NEAR, FAR, FAR_INPLACE = "reload", "host", "link", "link-inplace"

# Of the median pauses.
_OVER_RELOAD: list[Ratio] = [
    ("pause over reload, on one host", NEAR, RELOAD, "at most", 1),
    ("pause over reload, over the link", FAR, RELOAD, "at most", 1),
]
_OVER_TRANSFER: Ratio = ("pausing for the transfer over pause", FAR_INPLACE, FAR, "at least", 10)


@dataclass(frozen=True, slots=True)
class Settings:
    model: str
    folder: str
    rounds: int
    link_gbps: float
    """0 for no link."""
    address: str = "127.0.0.1"
    """The engine's."""
    far_host: str | None = None
    """The network namespace at the link's other end."""


@dataclass(frozen=True, slots=True)
class Update:
    pause_seconds: float
    total_seconds: float
    """From the start of `sync()`, or of the reload, until the engine has resumed."""
    nbytes: int
    transport: str


def report(settings: Settings, vllm: str, device: str, updates: Mapping[str, Sequence[Update]]) -> Report:
    model, link_gbps = settings.model, settings.link_gbps
    link = f"{link_gbps:g} Gbit/s"
    labels = {RELOAD: "vLLM's reload", NEAR: "one host", FAR: link, FAR_INPLACE: f"{link}, inplace"}
    table, times, pauses = [["Update", "through", "bytes", "pause ms", "total ms"]], {}, {}
    for method, label in labels.items():
        if rounds := updates.get(method):
            pauses[method] = pause_s = median(update.pause_seconds for update in rounds)
            total_s = median(update.total_seconds for update in rounds)
            table.append([label, rounds[0].transport, format_bytes(rounds[0].nbytes), *milliseconds(pause_s, total_s)])
            times[method] = {"pause_seconds": pause_s, "total_seconds": total_s, "rounds": list(map(asdict, rounds))}
    ratios = [*_OVER_RELOAD, _OVER_TRANSFER] if link_gbps <= 1 else _OVER_RELOAD  # A faster link leaves less to hide.
    return Report(
        f"{model} in bf16, into an idle vLLM {vllm} on {device}: medians. "
        "After each update, its log-probabilities equalled those of a cold start.",
        [table],
        {"model": model, "vllm": vllm, "device": device, "link_gbps": link_gbps, "times": times},
        judge(ratios, pauses),
    )

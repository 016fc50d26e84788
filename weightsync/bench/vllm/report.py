"""What is asked of the vLLM benchmark, and what it found."""

from dataclasses import asdict, dataclass
from statistics import median

from weightsync.bench.target import Target

RELOAD, NEAR, FAR, FAR_INPLACE = "reload", "host", "link", "link-inplace"
_SHORTER_THAN_TRANSFER = 10


@dataclass(frozen=True, slots=True)
class Settings:
    folder: str
    rounds: int
    link_mbit: int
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


@dataclass(frozen=True, slots=True)
class Report:
    vllm: str
    device: str
    link_mbit: int
    updates: dict[str, list[Update]]
    """By method."""

    def pause_seconds(self, method: str) -> float:
        return median(update.pause_seconds for update in self.updates[method])

    def total_seconds(self, method: str) -> float:
        return median(update.total_seconds for update in self.updates[method])

    @property
    def targets(self) -> list[Target]:
        pause = self.pause_seconds
        targets = [Target("pause over reload, on one host", pause(NEAR) / pause(RELOAD), "at most", 1)]
        if self.link_mbit:
            targets.append(Target("pause over reload, over the link", pause(FAR) / pause(RELOAD), "at most", 1))
        if 0 < self.link_mbit <= 1000:  # A faster link leaves less to hide.
            ratio = pause(FAR_INPLACE) / pause(FAR)
            targets.append(Target("pausing for the transfer over pause", ratio, "at least", _SHORTER_THAN_TRANSFER))
        return targets

    def as_json(self) -> dict[str, object]:
        return {
            "vllm": self.vllm,
            "device": self.device,
            "link_mbit": self.link_mbit,
            "methods": {
                method: {
                    "median_pause_seconds": self.pause_seconds(method),
                    "median_total_seconds": self.total_seconds(method),
                    "rounds": [asdict(update) for update in updates],
                }
                for method, updates in self.updates.items()
            },
            "targets": [asdict(target) | {"met": target.met} for target in self.targets],
        }

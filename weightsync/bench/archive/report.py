"""The results, and their targets."""

import statistics
from collections import defaultdict
from dataclasses import asdict, dataclass, field

from weightsync.bench.target import Relation, Target

ROUND_TRIP_MS = 30

LABELS = {
    "checkpoint-one": "load_file and load_state_dict, one thread",
    "checkpoint-all": "load_file and load_state_dict, all cores",
    "disk-first": "disk: a new Receiver's first swap",
    "disk-next": "disk: a later swap",
    "disk-open": "making that Receiver",
    **{
        f"{name}-{transport}": f"{transport}: {label}"
        for transport in ("shm", "tcp")
        for name, label in (
            ("dense", "a dense sync and swap"),
            ("peers-first", "from peers, with planning"),
            ("peers", "from peers"),
        )
    },
    "download": f"S3 at {ROUND_TRIP_MS} ms: one sequential download",
    "storage": f"S3 at {ROUND_TRIP_MS} ms: a new Receiver's first swap",
    "sync": "sync() without an archive",
    "sync-folder": "sync() while archiving to a folder",
    "sync-s3": "sync() while archiving to S3",
    "snapshot": "the snapshot that those leave out",
}
LAYOUTS = {"rows": "TP 4, all cut by rows", "llama": "TP 4, o_proj and down_proj cut by columns"}

_RATIOS: list[tuple[str, str, str, Relation, float]] = [
    ("disk, first swap: speed, over load_file's", "checkpoint", "disk-first", "at least", 1),
    ("disk, later swap: speed, over load_file's", "checkpoint", "disk-next", "at least", 1),
    ("peers, shm: time, over a dense sync's", "peers-shm", "dense-shm", "at most", 1.5),
    ("peers, tcp: time, over a dense sync's", "peers-tcp", "dense-tcp", "at most", 1.5),
    ("S3: speed, over a sequential download's", "download", "storage", "at least", 4),
    ("sync(): time with a folder, over without", "sync-folder", "sync", "at most", 1.1),
    ("sync(): time with S3, over without", "sync-s3", "sync", "at most", 1.1),
]
"""A target's name, the cases whose medians give its numerator and its denominator, and its bound."""


@dataclass
class Report:
    nbytes: int
    rounds_seconds: defaultdict[str, list[float]] = field(default_factory=lambda: defaultdict(list))
    """By the keys of `LABELS`."""
    fetched: dict[str, float] = field(default_factory=dict)
    """By the keys of `LAYOUTS`: the bytes between the server and the ranks, over those that the ranks keep."""
    overlapped: dict[str, int] = field(default_factory=dict)
    """By case: how many timed syncs found the version before them still being uploaded."""
    skipped: dict[str, str] = field(default_factory=dict)

    @property
    def medians(self) -> dict[str, float]:
        return {case: statistics.median(self.rounds_seconds[case]) for case in LABELS if case in self.rounds_seconds}

    @property
    def targets(self) -> list[Target]:
        medians = self.medians
        if "checkpoint-one" in medians:
            medians["checkpoint"] = min(medians["checkpoint-one"], medians["checkpoint-all"])
        targets = [
            Target(name, medians[numerator] / medians[denominator], relation, bound)
            for name, numerator, denominator, relation, bound in _RATIOS
            if numerator in medians and denominator in medians
        ]
        if "rows" in self.fetched:
            targets.append(Target("S3, TP 4 by rows: bytes, over its own", self.fetched["rows"], "at most", 1.1))
        return targets

    def as_json(self) -> dict[str, object]:
        return {
            "nbytes": self.nbytes,
            "cases": {
                case: {"seconds": seconds, "rounds_seconds": self.rounds_seconds[case]}
                for case, seconds in self.medians.items()
            },
            "fetched_over_own": self.fetched,
            "overlapped": self.overlapped,
            "skipped": self.skipped,
            "targets": [asdict(target) | {"met": target.met} for target in self.targets],
        }

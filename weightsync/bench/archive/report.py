"""The results, and their targets."""

from collections import defaultdict
from dataclasses import dataclass, field

from weightsync.bench.report import Ratio, Report, Target, judge, milliseconds
from weightsync.bench.timing import Timing
from weightsync.units import format_bytes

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

# Of the medians.
_RATIOS: list[Ratio] = [
    ("disk, first swap: speed, over load_file's", "checkpoint", "disk-first", "at least", 1),
    ("disk, later swap: speed, over load_file's", "checkpoint", "disk-next", "at least", 1),
    ("peers, shm: time, over a dense sync's", "peers-shm", "dense-shm", "at most", 1.5),
    ("peers, tcp: time, over a dense sync's", "peers-tcp", "dense-tcp", "at most", 1.5),
    ("S3: speed, over a sequential download's", "download", "storage", "at least", 4),
    ("sync(): time with a folder, over without", "sync-folder", "sync", "at most", 1.1),
    ("sync(): time with S3, over without", "sync-s3", "sync", "at most", 1.1),
]


@dataclass
class Results:
    """The parts add to it."""

    rounds_seconds: defaultdict[str, list[float]] = field(default_factory=lambda: defaultdict(list))
    """By the keys of `LABELS`."""
    fetched: dict[str, float] = field(default_factory=dict)
    """By the keys of `LAYOUTS`: the bytes between the server and the ranks, over those that the ranks keep."""
    overlapped: dict[str, int] = field(default_factory=dict)
    """By case: how many timed syncs found the version before them still being uploaded."""
    skipped: dict[str, str] = field(default_factory=dict)

    def report(self, nbytes: int, rounds: int) -> Report:
        times = {case: Timing(self.rounds_seconds[case]) for case in LABELS if case in self.rounds_seconds}
        medians = {case: timing.p50_seconds for case, timing in times.items()}
        if "checkpoint-one" in medians:
            medians["checkpoint"] = min(medians["checkpoint-one"], medians["checkpoint-all"])
        targets = judge(_RATIOS, medians)
        if "rows" in self.fetched:
            targets.append(Target("S3, TP 4 by rows: bytes, over its own", self.fetched["rows"], "at most", 1.1))
        timed = [[LABELS[case], *milliseconds(each.best_seconds, each.p50_seconds)] for case, each in times.items()]
        fetched = [[LAYOUTS[layout], f"{ratio:.3f}"] for layout, ratio in self.fetched.items()]
        overlapped = [[LABELS[case], f"{count} of {rounds}"] for case, count in self.overlapped.items()]
        return Report(
            f"{format_bytes(nbytes)} of bf16, checked bit for bit",
            [
                [["Case", "best ms", "p50 ms"], *timed],
                [["From S3", "bytes, over its own"], *fetched],
                [["Case", "met an upload"], *overlapped],
            ],
            {
                "nbytes": nbytes,
                "times": {case: timing.as_json() for case, timing in times.items()},
                "fetched_over_own": self.fetched,
                "overlapped": self.overlapped,
            },
            targets,
            self.skipped,
        )

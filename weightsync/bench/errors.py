"""What the benchmarks raise."""

from weightsync.engine.limits import available_memory
from weightsync.errors import WeightSyncError


class BenchError(WeightSyncError):
    """A method failed, or delivered the wrong bytes."""


def require_memory(nbytes: int, flags: str) -> None:
    available_bytes, limit = available_memory()
    if nbytes > available_bytes:
        raise BenchError(
            f"this takes {nbytes >> 20:,} MiB, and {limit} leaves {available_bytes >> 20:,}; lower {flags}"
        )

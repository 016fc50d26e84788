"""Prometheus metrics, in the default registry, and spans for `torch.profiler`. docs/monitoring.md lists them.

Labels name only what lives in this process, never a peer, so their number stays flat while replicas come and go.
"""

import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext

from prometheus_client import REGISTRY, Counter, Gauge, Histogram
from prometheus_client.core import GaugeMetricFamily
from prometheus_client.registry import Collector
from torch.autograd import profiler

# From the flip of a small model to the sync of a large one over a slow network.
_BUCKETS_S = (0.0001, 0.0003, 0.001, 0.003, 0.01, 0.03, 0.1, 0.3, 1, 3, 10, 30, 100, 300)

SYNC_SECONDS = Histogram(
    "weightsync_sync_seconds", "Duration of the syncs that succeeded", ["channel"], buckets=_BUCKETS_S
)
STAGE_SECONDS = Histogram(
    "weightsync_sync_stage_seconds",
    "Duration of each stage of the syncs that succeeded",
    ["channel", "stage"],
    buckets=_BUCKETS_S,
)
SENT_BYTES = Counter(
    "weightsync_sent_bytes", "Bytes of weights and patches that this rank put on the wire", ["channel"]
)
SYNC_FAILURES = Counter("weightsync_sync_failures", "Syncs that raised", ["channel", "error"])
DELIVERIES = Counter("weightsync_deliveries", "Replicas that a sync delivered to or failed", ["channel", "result"])
PAUSE_SECONDS = Histogram(
    "weightsync_pause_seconds",
    "Time inside the calls of swap() that waited or changed the weights",
    ["channel", "stage"],
    buckets=_BUCKETS_S,
)
SWAP_FAILURES = Counter("weightsync_swap_failures", "Calls of swap() that raised", ["channel", "error"])
CACHE_BYTES = Counter(
    "weightsync_cache_bytes", "Bytes read from an archive, from the disk cache or past it", ["result"]
)
CACHE_EVICTED_BYTES = Counter("weightsync_cache_evicted_bytes", "Bytes removed from the disk cache to make room")
CACHE_DAMAGED_PIECES = Counter(
    "weightsync_cache_damaged_pieces", "Pieces in the disk cache that did not match their digest"
)
LOADS = Counter(
    "weightsync_loads", "Hits, misses and failures of each tier in a replica's loads", ["channel", "tier", "result"]
)
LOAD_SECONDS = Histogram(
    "weightsync_load_seconds", "Duration of the loads that succeeded", ["channel", "tier"], buckets=_BUCKETS_S
)
LOADED_BYTES = Counter("weightsync_loaded_bytes", "Bytes that this rank got in loads", ["channel", "tier"])
ARCHIVED_BYTES = Counter("weightsync_archive_written_bytes", "Bytes that this rank sent to the archive", ["channel"])
ARCHIVED_VERSIONS = Counter(
    "weightsync_archive_written_versions", "Full and delta versions committed to the archive", ["channel", "kind"]
)
ARCHIVED_VERSION = Gauge("weightsync_archive_written_version", "The last version committed to the archive", ["channel"])
ARCHIVE_FAILURES = Counter(
    "weightsync_archive_write_failures",
    "Failed attempts to archive a version or remove old ones",
    ["channel"],
)

_NO_SPAN = nullcontext()


def is_profiling() -> bool:
    return profiler._is_profiler_enabled


def span(name: str) -> AbstractContextManager[object]:
    """A range in the trace, if a profiler is running. `record_function` takes microseconds even if none is."""
    return profiler.record_function(f"weightsync.{name}") if is_profiling() else _NO_SPAN


@contextmanager
def pause(channel: str, stage: str) -> Iterator[None]:
    """Times and traces a stage of `swap()`."""
    began_at = time.monotonic()
    try:
        with span(f"swap.{stage}"):
            yield
    finally:
        PAUSE_SECONDS.labels(channel, stage).observe(time.monotonic() - began_at)


class _Versions(Collector):
    """Reads the replicas' versions when it is scraped, so that no swap pays for keeping them current."""

    def __init__(self) -> None:
        self._replicas: dict[tuple[str, str], Callable[[], tuple[int, int]]] = {}

    def watch(self, channel: str, replica: str, versions: Callable[[], tuple[int, int]]) -> Callable[[], None]:
        """`versions` gives the one served and the newest heard of. Returns what ends the watch."""
        self._replicas[channel, replica] = versions

        def unwatch() -> None:
            if self._replicas.get((channel, replica)) is versions:  # A successor may have taken the name.
                self._replicas.pop((channel, replica), None)

        return unwatch

    def collect(self) -> list[GaugeMetricFamily]:
        labels = ["channel", "replica"]
        serving = GaugeMetricFamily("weightsync_served_version", "The version that a replica serves", labels=labels)
        lag = GaugeMetricFamily("weightsync_lag_versions", "How many versions a replica is behind", labels=labels)
        for names, versions in self._replicas.copy().items():
            served, newest = versions()
            serving.add_metric(names, served)
            lag.add_metric(names, newest - served)
        return [serving, lag]


VERSIONS = _Versions()
REGISTRY.register(VERSIONS)

"""What a trainer rank tells of its syncs: metrics on every rank, and on rank 0 the log and the channel's status."""

import logging
from collections.abc import Mapping
from functools import cache

from weightsync import metrics
from weightsync.channel.status import Contact, Fault, Post
from weightsync.protocol.messages import Outcome, clip

logger = logging.getLogger(__name__)

# The post is sent every second, and may have an error for each of hundreds of replicas.
_MAX_ERROR_BYTES = 512
_STRANGER = Contact()


class Monitor:
    def __init__(self, channel: str, rank: int) -> None:
        self.post = Post()
        """Replaced and never changed, so any thread may read it."""
        self._channel, self._is_lead = channel, rank == 0
        self._failing: set[str] = set()
        # Finding a series by its labels takes longer than adding to it.
        self._sent_bytes, self._seconds = cache(metrics.SENT_BYTES.labels), cache(metrics.SYNC_SECONDS.labels)
        self._deliveries, self._stage_seconds = cache(metrics.DELIVERIES.labels), cache(metrics.STAGE_SECONDS.labels)

    def ended(self, outcome: Outcome, step: int | None, nbytes: int, transports: Mapping[str, str]) -> None:
        """After every sync, whether or not it raises."""
        self._sent_bytes(self._channel).inc(nbytes)
        if outcome.failure:
            metrics.SYNC_FAILURES.labels(self._channel, outcome.failure.kind).inc()
        if self._is_lead:
            self._deliveries(self._channel, "delivered").inc(len(outcome.delivered))
            self._deliveries(self._channel, "failed").inc(len(outcome.failed))
            if outcome.failed or self._failing:
                self._log(outcome)
            self.post = self._next_post(outcome, step, transports)

    def succeeded(self, seconds: float, stages: Mapping[str, float]) -> None:
        self._seconds(self._channel).observe(seconds)
        for stage, stage_seconds in stages.items():
            self._stage_seconds(self._channel, stage).observe(stage_seconds)

    def _log(self, outcome: Outcome) -> None:
        """Only changes: a dead replica fails every sync until it is forgotten."""
        for name, reason in outcome.failed:
            if name not in self._failing:
                first, *more = reason.splitlines() or [""]  # Another model has a fault for each of its tensors.
                why = f"{first} (and more, in the sync's report or error)" if more else first
                logger.warning("replica %r on %r missed version %d: %s", name, self._channel, outcome.version, why)
        for name, _ in outcome.delivered:
            if name in self._failing:
                logger.warning("replica %r on %r is back, with version %d", name, self._channel, outcome.version)
        failed, delivered = dict(outcome.failed).keys(), dict(outcome.delivered).keys()
        # A sync that broke off says nothing of the replicas that it had not finished with.
        self._failing = failed | (self._failing - delivered if outcome.failure else set())

    def _next_post(self, outcome: Outcome, step: int | None, transports: Mapping[str, str]) -> Post:
        def fault(text: str) -> Fault:
            return Fault(version=outcome.version, text=clip(text, _MAX_ERROR_BYTES))

        last = self.post
        replicas = dict(last.replicas) if outcome.failure else {}
        for name, _ in outcome.delivered:
            known = last.replicas.get(name, _STRANGER)
            used = transports.get(name)
            replicas[name] = known if known.transport == used else Contact(transport=used, last_error=known.last_error)
        for name, reason in outcome.failed:
            known = last.replicas.get(name, _STRANGER)
            replicas[name] = Contact(transport=known.transport, last_error=fault(reason))
        return Post(
            holds=outcome.version if outcome.delivered else last.holds,
            step=step if outcome.delivered else last.step,
            last_error=fault(outcome.failure.text) if outcome.failure else last.last_error,
            replicas=replicas,
        )

"""KV-cache transfer, for separate prefill and decode. See docs/kv.md."""

from weightsync.rollout.kv.cache import KVCache, Reservation
from weightsync.rollout.kv.decoder import Decoder
from weightsync.rollout.kv.errors import Busy, Cancelled, Refused, WrongVersion
from weightsync.rollout.kv.job import Chunk, Job
from weightsync.rollout.kv.prefiller import Prefiller
from weightsync.rollout.kv.request import Prefill, Request

__all__ = [
    "Busy",
    "Cancelled",
    "Chunk",
    "Decoder",
    "Job",
    "KVCache",
    "Prefill",
    "Prefiller",
    "Refused",
    "Request",
    "Reservation",
    "WrongVersion",
]

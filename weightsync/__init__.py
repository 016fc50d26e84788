"""Bit-exact, shard-to-shard weight sync from RL trainers to rollout engines."""

from importlib import import_module
from typing import TYPE_CHECKING

from weightsync.archive.settings import Archive
from weightsync.errors import (
    ArchiveError,
    ChannelClosed,
    PlanError,
    Superseded,
    SyncTimeout,
    TransportError,
    WeightSyncError,
)

if TYPE_CHECKING:
    from weightsync.rollout.receiver import Receiver
    from weightsync.rollout.traced import TracedReceiver
    from weightsync.shard import BlockFP8, Shard
    from weightsync.trainers.sender import Sender, SyncReport
    from weightsync.weights import adapter_shards, shards

__all__ = [
    "Archive",
    "ArchiveError",
    "BlockFP8",
    "ChannelClosed",
    "PlanError",
    "Receiver",
    "Sender",
    "Shard",
    "Superseded",
    "SyncReport",
    "SyncTimeout",
    "TracedReceiver",
    "TransportError",
    "WeightSyncError",
    "adapter_shards",
    "shards",
]

# These import torch, which `weightsync.engine` and the command line's help must do without.
_LAZY = {
    "BlockFP8": "shard",
    "Receiver": "rollout.receiver",
    "Sender": "trainers.sender",
    "Shard": "shard",
    "SyncReport": "trainers.sender",
    "TracedReceiver": "rollout.traced",
    "adapter_shards": "weights",
    "shards": "weights",
}


def __getattr__(name: str) -> object:
    if name not in _LAZY:
        raise AttributeError(f"module 'weightsync' has no attribute {name!r}")
    return getattr(import_module(f"weightsync.{_LAZY[name]}"), name)

"""The transfer engine: one-sided writes with an immediate, and small messages. It imports without torch.

with Engine() as target, Engine() as source:
    memory = SharedMemory(4096)
    region = target.register(memory)
    source.connect(region.descriptor).write(b"hello", offset=64, imm=7)
    target.counter.wait(7, timeout=5)
"""

from weightsync.engine.counter import ImmCounter, Share
from weightsync.engine.descriptor import Descriptor
from weightsync.engine.engine import Engine
from weightsync.engine.link import COPY, MAX_MESSAGE_BYTES, Batch, Link, Pages, barrier, scatter
from weightsync.engine.memory import DeviceMemory, Segments, SharedMemory
from weightsync.engine.progress import Progress
from weightsync.engine.region import Pin, Region
from weightsync.engine.watcher import Watcher

__all__ = [
    "COPY",
    "MAX_MESSAGE_BYTES",
    "Batch",
    "Descriptor",
    "DeviceMemory",
    "Engine",
    "ImmCounter",
    "Link",
    "Pages",
    "Pin",
    "Progress",
    "Region",
    "Segments",
    "Share",
    "SharedMemory",
    "Watcher",
    "barrier",
    "scatter",
]

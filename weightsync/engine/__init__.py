"""The transfer engine: one-sided writes with an immediate, and small messages. It imports without torch.

with Engine() as target, Engine() as source:
    memory = SharedMemory(4096)
    region = target.register(memory)
    source.connect(region.descriptor).write(b"hello", offset=64, imm=7)
    target.counter.wait(7, timeout=5)
"""

from weightsync._native.engine import MAX_MESSAGE_BYTES
from weightsync.engine.counter import ImmCounter
from weightsync.engine.engine import TRANSPORTS, Engine, Transports
from weightsync.engine.link import Batch, Link
from weightsync.engine.memory import Segments, SharedMemory
from weightsync.engine.region import Descriptor, Region

__all__ = [
    "MAX_MESSAGE_BYTES",
    "TRANSPORTS",
    "Batch",
    "Descriptor",
    "Engine",
    "ImmCounter",
    "Link",
    "Region",
    "Segments",
    "SharedMemory",
    "Transports",
]

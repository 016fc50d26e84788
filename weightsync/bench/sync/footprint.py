"""What a sender and a receiver cost besides time: memory, and CPU while nothing happens."""

import ctypes
import time
from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from weightsync.bench.crew import Member
from weightsync.bench.sync.rank import Rank, Trial, play_round, two_by_two
from weightsync.bench.timing import WARM_UPS
from weightsync.bench.workload import RANKS, Side

_IDLE_S = 2.0


@dataclass(frozen=True, slots=True)
class Footprint:
    """For one rank. Memory is the mean over the side's ranks, beyond their weights; CPU is the busiest rank's."""

    sender_extra_bytes: int
    receiver_extra_bytes: int
    sender_idle_share: float
    receiver_idle_share: float


class _Memory(NamedTuple):
    private_bytes: int
    """Anonymous pages alone, so that a library's code does not count."""
    shared_bytes: Counter[str]
    """By file. These are proportional set sizes, which add up over all processes to each page once."""


def measure(trial: Trial) -> Footprint:
    """In fresh processes, where no other method's threads or buffers are counted."""
    with two_by_two() as crew:
        crew.call(Rank.allocate, trial.workload)
        before = _bytes_by_side(crew.call(_memory))
        crew.call(Rank.open, trial)
        for _ in range(WARM_UPS):
            play_round(crew, trial)
        after = _bytes_by_side(crew.call(_memory))
        idle = crew.call(_idle_share)
    # The receiver was given a second set of tensors, which are its weights and not its overhead.
    weights_bytes = trial.workload.nbytes
    return Footprint(
        sender_extra_bytes=(after["trainer"] - before["trainer"]) // RANKS,
        receiver_extra_bytes=(after["rollout"] - before["rollout"] - weights_bytes) // RANKS,
        sender_idle_share=max(share for member, share in idle.items() if member.side == "trainer"),
        receiver_idle_share=max(share for member, share in idle.items() if member.side == "rollout"),
    )


def _memory(_: Rank) -> _Memory:
    ctypes.CDLL(None).malloc_trim(0)  # Checking a round leaves about a tenth of the weights' size free in the heap.
    private_bytes, shared_bytes, shared_file = 0, Counter[str](), None
    for line in Path("/proc/self/smaps").read_text().splitlines():
        match line.split():
            case [span, access, _, device, inode, *_] if not span.endswith(":"):
                shared_file = f"{device} {inode}" if access.endswith("s") else None
            case ["Pss:", kib, _] if shared_file:
                shared_bytes[shared_file] += int(kib) << 10
            case ["Anonymous:", kib, _]:
                private_bytes += int(kib) << 10
    return _Memory(private_bytes, shared_bytes)


def _idle_share(_: Rank) -> float:
    """The share of one core that the other threads take while this one sleeps."""
    before_s = time.process_time()
    time.sleep(_IDLE_S)
    return (time.process_time() - before_s) / _IDLE_S


def _bytes_by_side(memories: dict[Member, _Memory]) -> dict[Side, int]:
    """Memory that a rollout maps is the rollout's, whoever else maps it."""
    rollouts_files = {
        file for member, memory in memories.items() if member.side == "rollout" for file in memory.shared_bytes
    }
    total: dict[Side, int] = {"trainer": 0, "rollout": 0}
    for member, memory in memories.items():
        total[member.side] += memory.private_bytes
        for file, nbytes in memory.shared_bytes.items():
            total["rollout" if file in rollouts_files else "trainer"] += nbytes
    return total

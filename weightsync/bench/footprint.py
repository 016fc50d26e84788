"""What a sender and a receiver cost besides time: memory, and CPU while nothing happens."""

from dataclasses import dataclass

from weightsync.bench.crew import Member
from weightsync.bench.rank import Rank, Trial
from weightsync.bench.timing import WARM_UPS, play_round, two_by_two
from weightsync.bench.usage import Memory
from weightsync.bench.workload import RANKS, Side

_IDLE_S = 2.0


@dataclass(frozen=True, slots=True)
class Footprint:
    """For one rank. Memory is the mean over the side's ranks, beyond their weights; CPU is the busiest rank's."""

    sender_extra_bytes: int
    receiver_extra_bytes: int
    sender_idle_share: float
    receiver_idle_share: float


def measure(trial: Trial) -> Footprint:
    """In fresh processes, where no other method's threads or buffers are counted."""
    with two_by_two() as crew:
        crew.call(Rank.allocate, trial.workload)
        before = _bytes_by_side(crew.call(Rank.memory))
        crew.call(Rank.open, trial)
        for _ in range(WARM_UPS):
            play_round(crew, trial)
        after = _bytes_by_side(crew.call(Rank.memory))
        idle = crew.call(Rank.idle_share, _IDLE_S)
    # The receiver was given a second set of tensors, which are its weights and not its overhead.
    weights_bytes = trial.workload.nbytes
    return Footprint(
        sender_extra_bytes=(after["trainer"] - before["trainer"]) // RANKS,
        receiver_extra_bytes=(after["rollout"] - before["rollout"] - weights_bytes) // RANKS,
        sender_idle_share=max(share for member, share in idle.items() if member.side == "trainer"),
        receiver_idle_share=max(share for member, share in idle.items() if member.side == "rollout"),
    )


def _bytes_by_side(memories: dict[Member, Memory]) -> dict[Side, int]:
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

"""What memory holds, and what travels. Each cell holds the `Content` that it was last written with."""

from typing import NamedTuple

CELLS = 3


class Content(NamedTuple):
    """The weights of one trainer group at one of its calls of `sync()`."""

    group: str
    round: int


INITIAL = Content("initial", 0)
GARBAGE = Content("garbage", 0)


class Patch(NamedTuple):
    """It turns `old` into `new`, and anything else into garbage, `new` included. Its digest is that of `new`."""

    cell: int
    old: Content
    new: Content


class Note(NamedTuple):
    """As in `weightsync.deltas.notes`. The body is a base and a chain, a patch, a piece's cell, or nothing."""

    kind: str
    attempt: int
    writer: int
    number: int
    version: int
    body: object


def cells_of(replica, rollout_rank, trainer_rank, trainers):
    """The plan: which of a rollout rank's cells a trainer rank writes."""
    return [cell for cell in range(CELLS) if (rollout_rank + cell * replica.is_striped) % trainers == trainer_rank]

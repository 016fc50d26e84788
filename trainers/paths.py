"""A link to one region of a rollout rank, and what has been prepared to go along it."""

from collections.abc import Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field
from weakref import WeakKeyDictionary

from weightsync._native.copies import Copies
from weightsync.engine import Batch, Link, split
from weightsync.engine.link import join
from weightsync.protocol.messages import immediate
from weightsync.trainers.placement import Placement
from weightsync.trainers.streaming import Course


class Plain:
    """A whole route, dense: a batch for the weights on the host, and one for those on each GPU."""

    def __init__(self, link: Link, route: Copies, placement: Placement) -> None:
        self.link = link
        copies, places = placement.resolve(route)
        self._batches: Sequence[Batch] = [
            link.prepare(copies[rows], device=device, ordered=False) for device, rows in places.items()
        ]
        self.nbytes = sum(batch.nbytes for batch in self._batches)

    def send(self, version: int) -> Future[None]:
        """The batches share one count."""
        imm, batches = immediate(version), self._batches
        if len(batches) == 1:
            return batches[0].submit(imm=imm)
        return join([batch.submit(imm=share) for batch, share in zip(batches, split(imm, len(batches)), strict=True)])


@dataclass(eq=False)
class Path:
    link: Link
    prepared: WeakKeyDictionary[Placement, dict[bool, Plain | Course]] = field(default_factory=WeakKeyDictionary)
    """For each place where the weights have been read, and by whether it is a stream."""

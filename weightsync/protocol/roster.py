"""The roster: the one record of a channel that changes. Every change makes a copy, applied by compare-and-set."""

import secrets
from collections.abc import Container
from typing import Self

from pydantic import BaseModel, ConfigDict

from weightsync.protocol.messages import PROTOCOL, Count, Peer


class Entry(BaseModel):
    """One life of a trainer group or of a replica."""

    model_config = ConfigDict(frozen=True)

    epoch: Count
    lead: Peer
    follows: bool = True
    """False for a replica that trainers neither count nor feed."""


class Roster(BaseModel):
    model_config = ConfigDict(frozen=True)

    protocol: int = PROTOCOL
    life: int = 0
    """Random, to tell this roster from the one that a restarted store had, even if the same group began both."""
    epoch: Count = 0
    version: Count = 0
    """The highest epoch and version that anybody has told the store of."""
    trainer: Entry | None = None
    replicas: dict[str, Entry] = {}

    @property
    def followers(self) -> dict[str, Entry]:
        return {name: entry for name, entry in self.replicas.items() if entry.follows}

    def entry(self, replica: str | None) -> Entry | None:
        """A replica's entry, or with None the trainers'."""
        return self.trainer if replica is None else self.replicas.get(replica)

    def mint(self, wall_clock_s: float) -> int:
        """A new epoch. The clock keeps epochs rising across a restart of the store."""
        return max(self.epoch + 1, int(wall_clock_s * 1000))

    def listing(self, replica: str | None, entry: Entry) -> Self:
        """With this entry, unless a newer one has its place."""
        known = self.entry(replica)
        if known and known.epoch >= entry.epoch:
            return self
        place = {"trainer": entry} if replica is None else {"replicas": {**self.replicas, replica: entry}}
        return self.model_copy(update={**place, "life": self.life or 1 + secrets.randbits(62)}).knowing(entry.epoch, 0)

    def knowing(self, epoch: int, version: int) -> Self:
        return self.model_copy(update={"epoch": max(self.epoch, epoch), "version": max(self.version, version)})

    def reserving(self, epoch: int, above: int) -> Self:
        """With the next version taken, unless a newer trainer group has the channel."""
        if self.trainer and self.trainer.epoch > epoch:
            return self
        return self.knowing(epoch, max(self.version, above) + 1)

    def without(self, replicas: Container[int]) -> Self:
        """Without the replicas whose leads have these keys."""
        staying = {name: entry for name, entry in self.replicas.items() if entry.lead.key not in replicas}
        return self.model_copy(update={"replicas": staying})

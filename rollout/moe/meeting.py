"""How the ranks of an exchange find each other in a store, which may still hold the cards of an earlier run."""

import secrets
import time
from contextlib import suppress
from urllib.parse import quote

from pydantic import BaseModel, ValidationError

from weightsync.channel.store import Store, StoreDown
from weightsync.engine import Descriptor
from weightsync.errors import PlanError, SyncTimeout
from weightsync.protocol.node import name_ranks


class Card(BaseModel):
    world_size: int
    settings: dict[str, str]
    notes: Descriptor
    rows: Descriptor
    nonce: str = ""
    seen: list[str] = []
    """The nonces of the cards that its rank has read. A card that has ours is of this run."""


class Meeting:
    def __init__(self, store: Store, channel: str, rank: int) -> None:
        self._store, self._channel, self._rank = store, channel, rank

    def gather(self, ours: Card, timeout_s: float) -> dict[int, Card]:
        """The other ranks' cards. If the settings differ, every rank raises, once all have had the chance to see it."""
        ours.nonce, began, outage = secrets.token_hex(8), time.monotonic(), ""
        cards: dict[int, Card] = {}
        while True:
            try:
                self._look(ours, cards)
                outage = ""
            except StoreDown as error:
                outage = f"; {error}"
            met = {rank: card for rank, card in cards.items() if ours.nonce in card.seen}
            size = min(card.world_size for card in (ours, *met.values()))
            absent = [rank for rank in range(size) if rank != self._rank and rank not in met]
            waited_s = time.monotonic() - began
            if (not absent and not outage) or waited_s > timeout_s:
                break
            time.sleep(min(max(waited_s / 8, 0.002), 0.1))
        if faults := self._differences(ours, met):
            raise PlanError(faults)
        if absent or outage:
            hints = "".join(f"; perhaps in an earlier run, {each}" for each in self._differences(ours, cards)[:3])
            who = name_ranks(absent or [self._rank])
            raise SyncTimeout(f"{who} did not join exchange {self._channel!r} within {timeout_s:g} s{outage}{hints}")
        return met

    def leave(self) -> None:
        """Once every rank has shown that it has our card."""
        with suppress(StoreDown):
            self._store.delete(self._key(self._rank))

    def _look(self, ours: Card, cards: dict[int, Card]) -> None:
        for rank in range(ours.world_size):
            if rank == self._rank or (rank in cards and ours.nonce in cards[rank].seen):
                continue
            if value := self._store.get(self._key(rank)):
                with suppress(ValidationError):  # Another version's, which its rank will replace.
                    cards[rank] = Card.model_validate_json(value)
        ours.seen = [card.nonce for card in cards.values()]
        self._store.set(self._key(self._rank), ours.model_dump_json().encode())

    def _differences(self, ours: Card, cards: dict[int, Card]) -> list[str]:
        return [
            f"rank {rank} has {key}={card.settings.get(key)}, but rank {self._rank} has {value}; they must be equal"
            for rank, card in sorted(cards.items())
            for key, value in ours.settings.items()
            if card.settings.get(key) != value
        ]

    def _key(self, rank: int) -> str:
        return f"weightsync/{quote(self._channel, safe='')}/moe/{rank}"

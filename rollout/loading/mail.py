"""What a replica that loads and its peers say to each other, over the transfer engine.

A letter is the length of its JSON as u32, the JSON, and for an `Ask` a brief (plan/briefs.py). It travels in messages
of "PEERS", a random number u64, the letter's bytes u64, and the next of those. Numbers are little-endian.
"""

import logging
import queue
import secrets
import struct
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from typing import Annotated, Literal, NamedTuple

from pydantic import BaseModel, Field, TypeAdapter, ValidationError

from weightsync.channel.station import Station
from weightsync.engine import MAX_MESSAGE_BYTES, Descriptor, Link
from weightsync.protocol.messages import MAX_REPLICA_RANKS, MAX_TRAINER_RANKS, Count, Peer, Step

logger = logging.getLogger(__name__)

# These bound what peers can make a rank keep.
MAX_LETTER_BYTES = 256 << 20
MAX_UNFINISHED_LETTERS = 32

_PREFIX = b"PEERS"
_HEADER, _LENGTH = struct.Struct("<5sQQ"), struct.Struct("<I")
_ROOM_BYTES = MAX_MESSAGE_BYTES - _HEADER.size


class Label(NamedTuple):
    """Names one set of weights. Newer ones compare higher."""

    epoch: Count
    version: Count
    step: Step


class Question(BaseModel):
    """To a peer's rank 0: which versions can it lend?"""

    ticket: int
    reply_to: Peer
    kind: Literal["question"] = "question"


class Answer(BaseModel):
    ticket: int
    lead: int
    labels: tuple[Label, ...] = ()
    kind: Literal["answer"] = "answer"


class Ask(BaseModel):
    """To one rank of a peer: write your part. The ranks of all the peers that were chosen count as one group."""

    ticket: int
    reply_to: Peer
    label: Label
    rank: Count
    world_size: Annotated[int, Field(gt=0, le=MAX_TRAINER_RANKS)]
    targets: Annotated[tuple[Descriptor, ...], Field(max_length=MAX_REPLICA_RANKS)]
    kind: Literal["ask"] = "ask"


class Report(BaseModel):
    """How that is going. `moved` changes while it makes progress."""

    ticket: int
    rank: int
    moved: int = 0
    is_done: bool = False
    refusal: str = ""
    kind: Literal["report"] = "report"


Letter = Question | Answer | Ask | Report
_LETTER: TypeAdapter[Letter] = TypeAdapter(Annotated[Letter, Field(discriminator="kind")])


class Box:
    """The replies that carry one ticket."""

    def __init__(self) -> None:
        self.ticket = secrets.randbits(63)
        self._replies: queue.SimpleQueue[Answer | Report] = queue.SimpleQueue()
        self.put = self._replies.put

    def get(self, deadline: float) -> Answer | Report | None:
        try:
            return self._replies.get(timeout=max(deadline - time.monotonic(), 0))
        except queue.Empty:
            return None

    def if_broken(self, link: Link, reply: Answer | Report) -> None:
        link.broken.add_done_callback(lambda _: self.put(reply))


class Mail:
    """`on_request` runs on the engine's thread, and must not wait."""

    def __init__(self, station: Station, on_request: Callable[[Question | Ask, bytes], None]) -> None:
        self._on_request = on_request
        self._boxes: dict[int, Box] = {}
        self._unfinished: dict[int, bytearray] = {}
        station.listen(_PREFIX, self._receive)

    @contextmanager
    def box(self) -> Iterator[Box]:
        box = Box()
        self._boxes[box.ticket] = box
        try:
            yield box
        finally:
            del self._boxes[box.ticket]

    def _receive(self, data: bytes) -> None:
        try:
            _, number, nbytes = _HEADER.unpack_from(data)
            whole = self._unfinished.pop(number, bytearray())
            whole += memoryview(data)[_HEADER.size :]
            if len(whole) < nbytes <= MAX_LETTER_BYTES:
                self._unfinished[number] = whole
                if len(self._unfinished) > MAX_UNFINISHED_LETTERS:
                    del self._unfinished[next(iter(self._unfinished))]
                return
            end = _LENGTH.size + _LENGTH.unpack_from(whole)[0]
            letter = _LETTER.validate_json(whole[_LENGTH.size : end])
        except (struct.error, ValidationError):
            logger.warning("ignored: %d bytes are no letter from a peer", len(data))
            return
        if isinstance(letter, Question | Ask):
            self._on_request(letter, bytes(whole[end:]))
        elif box := self._boxes.get(letter.ticket):
            box.put(letter)


def post(link: Link, letter: Letter, brief: bytes = b"") -> Future[None]:
    text = letter.model_dump_json().encode()
    whole = _LENGTH.pack(len(text)) + text + brief
    header = _HEADER.pack(_PREFIX, secrets.randbits(64), len(whole))
    return [link.send(header + whole[at : at + _ROOM_BYTES]) for at in range(0, len(whole), _ROOM_BYTES)][-1]

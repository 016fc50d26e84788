"""What a replica that loads and its peers say to each other, over the transfer engine.

A message is the length of its JSON as u32, the JSON, and for a `WriteRequest` a brief (plan/briefs.py). It travels in
chunks of "PEERS", a random number u64, the message's bytes u64, and the next of those. Numbers are little-endian.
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
MAX_JOINED_BYTES = 256 << 20
MAX_UNFINISHED_MESSAGES = 32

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


class WriteRequest(BaseModel):
    """To one rank of a peer: write your part. The ranks of all the peers that were chosen count as one group."""

    ticket: int
    reply_to: Peer
    label: Label
    rank: Count
    world_size: Annotated[int, Field(gt=0, le=MAX_TRAINER_RANKS)]
    targets: Annotated[tuple[Descriptor, ...], Field(max_length=MAX_REPLICA_RANKS)]
    kind: Literal["write"] = "write"


class Report(BaseModel):
    """How that is going. `moved` changes while it makes progress."""

    ticket: int
    rank: int
    moved: int = 0
    is_done: bool = False
    refusal: str = ""
    kind: Literal["report"] = "report"


Message = Question | Answer | WriteRequest | Report
_MESSAGE: TypeAdapter[Message] = TypeAdapter(Annotated[Message, Field(discriminator="kind")])


class Replies:
    """The replies that carry one ticket."""

    def __init__(self) -> None:
        self.ticket = secrets.randbits(63)
        self._queue: queue.SimpleQueue[Answer | Report] = queue.SimpleQueue()
        self.put = self._queue.put

    def get(self, deadline: float) -> Answer | Report | None:
        try:
            return self._queue.get(timeout=max(deadline - time.monotonic(), 0))
        except queue.Empty:
            return None

    def if_broken(self, link: Link, reply: Answer | Report) -> None:
        link.broken.add_done_callback(lambda _: self.put(reply))


class Inbox:
    """`on_request` runs on the engine's thread, and must not wait."""

    def __init__(self, station: Station, on_request: Callable[[Question | WriteRequest, bytes], None]) -> None:
        self._on_request = on_request
        self._replies: dict[int, Replies] = {}
        self._unfinished: dict[int, bytearray] = {}
        station.listen(_PREFIX, self._receive)

    @contextmanager
    def replies(self) -> Iterator[Replies]:
        replies = Replies()
        self._replies[replies.ticket] = replies
        try:
            yield replies
        finally:
            del self._replies[replies.ticket]

    def _receive(self, data: bytes) -> None:
        try:
            _, number, nbytes = _HEADER.unpack_from(data)
            whole = self._unfinished.pop(number, bytearray())
            whole += memoryview(data)[_HEADER.size :]
            if len(whole) < nbytes <= MAX_JOINED_BYTES:
                self._unfinished[number] = whole
                if len(self._unfinished) > MAX_UNFINISHED_MESSAGES:
                    del self._unfinished[next(iter(self._unfinished))]
                return
            end = _LENGTH.size + _LENGTH.unpack_from(whole)[0]
            message = _MESSAGE.validate_json(whole[_LENGTH.size : end])
        except (struct.error, ValidationError):
            logger.warning("ignored: %d bytes are no message from a peer", len(data))
            return
        if isinstance(message, Question | WriteRequest):
            self._on_request(message, bytes(whole[end:]))
        elif replies := self._replies.get(message.ticket):
            replies.put(message)


def send(link: Link, message: Message, brief: bytes = b"") -> Future[None]:
    text = message.model_dump_json().encode()
    whole = _LENGTH.pack(len(text)) + text + brief
    header = _HEADER.pack(_PREFIX, secrets.randbits(64), len(whole))
    return [link.send(header + whole[at : at + _ROOM_BYTES]) for at in range(0, len(whole), _ROOM_BYTES)][-1]

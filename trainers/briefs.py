"""How a trainer rank gets its brief, its own part of a plan: it asks rank 0, over the transfer engine.

    question   "BRASK", and JSON
    answer     messages of "BRIEF", the question's number u64, the answer's bytes u64, and the next of those
               which are: the cover's bytes u64, the cover in JSON, and the brief (plan/briefs.py)

Numbers are little-endian. A rank that has the brief for a like replica gets only the cover.
"""

import logging
import struct
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple
from weakref import WeakValueDictionary

import numpy as np
from pydantic import BaseModel, ValidationError

from weightsync.channel.directory import Group
from weightsync.channel.rendezvous import Listing
from weightsync.channel.station import Station
from weightsync.channel.worker import Worker
from weightsync.engine import MAX_MESSAGE_BYTES, Link
from weightsync.errors import TransportError
from weightsync.plan import Brief, Plan
from weightsync.protocol.messages import Count, Peer

logger = logging.getLogger(__name__)

_QUESTION, _ANSWER = b"BRASK", b"BRIEF"
_HEADER, _LENGTH = struct.Struct("<5sQQ"), struct.Struct("<Q")
_ROOM_BYTES = MAX_MESSAGE_BYTES - _HEADER.size


class Briefing(NamedTuple):
    """All that a trainer rank knows of a replica."""

    group: Group
    brief: Brief


class _Question(BaseModel):
    number: Count
    rank: Count
    key: int
    """Of the asker's mailbox."""
    replica: int
    layouts: frozenset[str]
    """Those for which it has a brief."""


class _Cover(BaseModel):
    group: Group | None = None
    """None for a replica that has left."""
    neighbours: dict[int, Peer] = {}


@dataclass
class _Reception:
    number: int
    heard_at: float
    nbytes: int | None = None
    data: bytearray = field(default_factory=bytearray)


class BriefServer:
    """Rank 0's side. It has a thread of its own, so that no proof and no store holds an answer up."""

    def __init__(self, station: Station, peers: Sequence[Peer], verify: bool) -> None:
        self.worker = Worker("briefs")
        self._proven: dict[int, tuple[Group, Plan]] = {}
        """By replica. It is changed inside `with station:`."""
        self._station, self._peers, self._verify = station, peers, verify
        self._links: dict[int, Link] = {}
        station.listen(_QUESTION, self._receive)

    def add(self, replica: int, group: Group, plan: Plan) -> None:
        self._proven[replica] = group, plan

    def keep(self, replicas: Sequence[int]) -> None:
        self._proven = {key: each for key, each in self._proven.items() if key in replicas}

    def answer(self, question: _Question) -> bytes:
        cover, encoded = _Cover(), b""
        if proven := self._proven.get(question.replica):
            cover.group, plan = proven
            if cover.group.layout not in question.layouts:
                brief = plan.brief(question.rank, verify=self._verify)
                ranks = np.union1d(brief.duty.strips.askers, brief.duty.strips.tellers).tolist()
                cover.neighbours, encoded = {rank: self._peers[rank] for rank in ranks}, brief.encode()
        text = cover.model_dump_json().encode()
        return _LENGTH.pack(len(text)) + text + encoded

    def _receive(self, data: bytes) -> None:
        try:
            question = _Question.model_validate_json(data[len(_QUESTION) :])
        except ValidationError:
            logger.warning("ignored: %d bytes are no question for a brief", len(data))
            return
        if question.rank < len(self._peers) and self._peers[question.rank].key == question.key:
            self.worker.submit(lambda: self._station.as_input(self._send)(question, self.answer(question)))

    def _send(self, question: _Question, answer: bytes) -> None:
        """Briefs are rare, so a link lasts for one. That to a frozen rank is closed when the rank next asks."""
        if stale := self._links.pop(question.rank, None):
            stale.close()
        link = self._links[question.rank] = self._station.engine.connect(self._peers[question.rank])
        header = _HEADER.pack(_ANSWER, question.number, len(answer))
        sent = [link.send(header + answer[at : at + _ROOM_BYTES]) for at in range(0, len(answer), _ROOM_BYTES)]

        def close(_: object) -> None:
            if self._links.get(question.rank) is link:
                self._links.pop(question.rank).close()

        self._station.when_done(sent[-1], close)


class BriefClient:
    """Every rank's side. Rank 0 has the server at hand."""

    def __init__(self, station: Station, rank: int, listing: Listing, server: BriefServer | None) -> None:
        self.server = server
        self.neighbours: dict[int, Peer] = {}
        """The trainer ranks that its briefs have it trade FP8 maxima with."""
        self._station, self._rank, self._listing = station, rank, listing
        self._briefs: WeakValueDictionary[str, Brief] = WeakValueDictionary()
        self._reception = _Reception(0, 0.0)
        station.listen(_ANSWER, station.as_input(self._receive))

    def fetch(self, replica: int) -> Briefing:
        """On the planner's thread. Nothing is raised that asking again could not cure."""
        known, key = dict(self._briefs), self._station.engine.mailbox.key
        number = self._reception.number + 1
        question = _Question(number=number, rank=self._rank, key=key, replica=replica, layouts=frozenset(known))
        answer = self.server.answer(question) if self.server else self._ask(question)
        try:
            end = _LENGTH.size + _LENGTH.unpack_from(answer)[0]
            cover = _Cover.model_validate_json(answer[_LENGTH.size : end])
        except (struct.error, ValidationError):
            raise TransportError("cannot read a brief's cover; run one release of weightsync on all ranks") from None
        if not cover.group:
            raise TransportError("it has left, or another replica has taken its name")
        if not (brief := known.get(layout := cover.group.layout)):
            own, world_size = self._listing.own, self._listing.world_size
            brief = self._briefs[layout] = Brief.decode(answer[end:], own, self._rank, world_size)
            self.neighbours.update(cover.neighbours)
        return Briefing(cover.group, brief)

    def _ask(self, question: _Question) -> bytes:
        station, node, lead = self._station, self._station.node, self._listing.entry.lead

        def poll() -> bytes | TransportError | None:
            if this.nbytes is not None and len(this.data) >= this.nbytes:
                return bytes(this.data)
            if sent.done() and (error := sent.exception()):
                return TransportError(f"cannot ask trainer rank 0 for the plan: {error}")
            if node.is_silent(lead.key) or node.now - this.heard_at >= node.timeout_s:
                return TransportError(f"trainer rank 0 has not sent the plan for {node.now - this.heard_at:.1f} s")
            return None

        with station:
            station.check_open()
            this = self._reception = _Reception(question.number, node.now)
            link = station.engine.connect(lead)
            try:
                sent = link.send(_QUESTION + question.model_dump_json().encode())
                if isinstance(answer := station.until(poll), TransportError):
                    raise answer
                return answer
            finally:
                this.data, this.nbytes = bytearray(), 0
                link.close()

    def _receive(self, data: bytes) -> None:
        this = self._reception
        if len(data) > _HEADER.size and this.nbytes != len(this.data):
            _, number, nbytes = _HEADER.unpack_from(data)
            if number == this.number:
                this.nbytes, this.heard_at = nbytes, self._station.node.now
                this.data += data[_HEADER.size :]

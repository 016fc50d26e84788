"""Streams: how a trainer rank sends a route that is patched or relayed.

A stream is a numbered series of *notes*, which are messages to a rollout rank's region. It counts as one write once its
last note has been dealt with. A relay passes every note on unchanged. Each starts with a little-endian header:

    "NOTES", kind u8, attempt u8, trainer rank u16, number u32, version u64

    START   the base version u64, then as JSON the regions of the chain, from the first replica on
    PATCH   patches to apply to the base, each after its length u32
    DENSE   a piece has been written, with the immediate `piece_immediate`. For a relay, its copies follow, deflated
    END     nothing
    CHECK   in a chain, patches that change nothing, like PATCH. They are applied to the dense pieces before them
    ASK     a token u64, then as JSON the trainer rank's mailbox. Once the patches before it have been applied, "TAKEN"
            and the token are sent there. So a writer can limit what waits at a rank that is written in place
"""

import struct
import zlib
from collections.abc import Iterable, Iterator
from enum import IntEnum
from typing import NamedTuple, Self

import numpy as np
from pydantic import TypeAdapter, ValidationError

from weightsync._native.copies import COPY, Copies
from weightsync.engine import MAX_MESSAGE_BYTES, Descriptor
from weightsync.errors import TransportError
from weightsync.plan.cutting import MAX_COPIES

PREFIX, ANSWER_PREFIX = b"NOTES", b"TAKEN"
MAX_PIECES = 1 << 18

_HEADER = struct.Struct("<5sBBHIQ")
_BASE = _TOKEN = struct.Struct("<Q")
_LENGTH = struct.Struct("<I")
_CHAIN, _MAILBOX = TypeAdapter(list[Descriptor]), TypeAdapter(Descriptor)


class Kind(IntEnum):
    START, PATCH, DENSE, END, CHECK, ASK = range(6)


class Note(NamedTuple):
    kind: int
    attempt: int
    writer: int
    number: int
    version: int
    body: bytes | memoryview = b""

    def encode(self) -> bytes:
        return _HEADER.pack(PREFIX, *self[:-1]) + self.body

    @classmethod
    def decode(cls, data: bytes) -> Self | None:
        if len(data) < _HEADER.size:
            return None
        _, kind, attempt, writer, number, version = _HEADER.unpack_from(data)
        return cls(kind, attempt, writer, number, version, memoryview(data)[_HEADER.size :])


def piece_immediate(writer: int, ordinal: int) -> int:
    """For a stream's dense piece, counted from 0. One version is open at a time, so it need not name that."""
    return 1 << 31 | (writer * MAX_PIECES + ordinal) % (1 << 31)


def encode_start(base: int, chain: list[Descriptor]) -> bytes:
    return _BASE.pack(base) + _CHAIN.dump_json(chain)


def decode_start(body: bytes | memoryview) -> tuple[int, list[Descriptor]]:
    try:
        return _BASE.unpack_from(body)[0], _CHAIN.validate_json(bytes(body[_BASE.size :]))
    except (struct.error, ValidationError):
        raise _malformed() from None


class Ask(NamedTuple):
    token: int
    mailbox: Descriptor

    @property
    def answer(self) -> bytes:
        return ANSWER_PREFIX + _TOKEN.pack(self.token)

    def encode(self) -> bytes:
        return _TOKEN.pack(self.token) + _MAILBOX.dump_json(self.mailbox)

    @classmethod
    def decode(cls, body: bytes | memoryview) -> Self:
        try:
            return cls(_TOKEN.unpack_from(body)[0], _MAILBOX.validate_json(bytes(body[_TOKEN.size :])))
        except (struct.error, ValidationError):
            raise _malformed() from None


def encode_patches(patches: Iterable[bytes]) -> Iterator[bytes]:
    """As few bodies as will hold them in order."""
    body = bytearray()
    for patch in patches:
        if _HEADER.size + len(body) + _LENGTH.size + len(patch) > MAX_MESSAGE_BYTES:
            yield bytes(body)
            body.clear()
        body += _LENGTH.pack(len(patch))
        body += patch
    if body:
        yield bytes(body)


def decode_patches(body: bytes | memoryview) -> list[bytes | memoryview]:
    patches, start = [], 0
    while start < len(body):
        first = start + _LENGTH.size
        if (start := first + int.from_bytes(body[start:first], "little")) > len(body):
            raise _malformed()
        patches.append(body[first:start])
    return patches


def encode_piece(piece: Copies) -> bytes:
    """Only where it lands."""
    onward = piece.copy()
    onward["src"] = onward["src_dtype"] = onward["src_strides"] = 0
    return zlib.compress(onward.tobytes(), level=1)


def decode_piece(body: bytes | memoryview, pointer: int) -> Copies:
    """They read, from `pointer` on, just what they write. So checking them against a region bounds both sides."""
    try:
        piece = np.frombuffer(zlib.decompressobj().decompress(body, MAX_COPIES * COPY.itemsize), COPY).copy()
    except (zlib.error, ValueError):
        raise _malformed() from None
    piece["src"], piece["src_dtype"], piece["src_strides"] = (
        piece["dst"] + pointer,
        piece["dst_dtype"],
        piece["dst_strides"],
    )
    return piece


def _malformed() -> TransportError:
    return TransportError("a stream is malformed; run one release of weightsync on all ranks")

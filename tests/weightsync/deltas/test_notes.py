import random

import pytest

from weightsync import TransportError
from weightsync.deltas import MAX_PATCH_BYTES, notes
from weightsync.engine import MAX_MESSAGE_BYTES


def test_patches_share_notes_that_fit_a_message():
    patches = [random.Random(size).randbytes(size) for size in (9, 70_000, 1, 70_000, MAX_PATCH_BYTES, 5, 6)]
    bodies = list(notes.encode_patches(patches))
    assert len(bodies) == 3
    assert all(len(notes.Note(notes.Kind.PATCH, 0, 0, 0, 1, body).encode()) <= MAX_MESSAGE_BYTES for body in bodies)
    assert [patch for body in bodies for patch in notes.decode_patches(body)] == patches


@pytest.mark.parametrize("body", [b"\0", b"\2\0\0\0a", b"\0\0\0\0\xff\xff\xff\xff"])
def test_a_patch_that_runs_past_its_note_is_refused(body):
    with pytest.raises(TransportError, match="malformed"):
        notes.decode_patches(body)


@pytest.mark.parametrize("decode", [notes.decode_start, notes.Ask.decode, lambda body: notes.decode_piece(body, 0)])
def test_other_malformed_notes_are_refused(decode):
    with pytest.raises(TransportError, match="malformed"):
        decode(b"neither JSON nor deflated")

import random

import numpy as np
import pytest
import torch

from weightsync import Shard, WeightSyncError
from weightsync.engine import MAX_MESSAGE_BYTES
from weightsync.layout import Layout
from weightsync.verify import claims

WANTED = Layout.packed([Shard("w", torch.zeros(4, 6), (8, 6), (2, 0))]).manifest
WHOLE = [0, 2, 0, 4, 6, -12345]


def encode(*rows):
    return claims.encode(np.array(rows, np.int64).reshape(-1, 6), key=2**64 - 1, version=7, rank=3)


@pytest.mark.parametrize("count", [0, 1, 2730, 2731, 9000])
def test_claims_travel_in_parts_that_fit_a_message(count):
    rows = [[*WHOLE[:-1], digest] for digest in range(count)]
    messages = encode(*rows)
    parts = [claims.Part.decode(message, WANTED) for message in messages]
    assert max(map(len, messages)) <= MAX_MESSAGE_BYTES
    assert [(part.key, part.version, part.rank, part.number, part.total) for part in parts] == [
        (2**64 - 1, 7, 3, number, len(parts)) for number in range(len(parts))
    ]
    assert np.concatenate([part.claims for part in parts]).tolist() == rows


@pytest.mark.parametrize(
    "place",
    [
        [1, 2, 0, 4, 6],
        [-1, 2, 0, 4, 6],
        [0, 1, 0, 4, 6],
        [0, 3, 0, 4, 6],
        [0, 2, 0, 4, 7],
        [0, 2, 0, 0, 6],
        [0, 2, 0, -1, 6],
        [0, 2**63 - 1, 0, 4, 6],
        [0, 3, 0, 2**63 - 1, 6],
        [0, -(2**63), 0, 4, 6],
    ],
)
def test_a_box_outside_its_shard_is_refused(place):
    with pytest.raises(WeightSyncError, match="rank 3 claims a box"):
        claims.Part.decode(encode(WHOLE, [*place, 0])[0], WANTED)


def test_another_format_is_refused():
    with pytest.raises(WeightSyncError, match="one release"):
        claims.Part.decode(encode(WHOLE)[0].replace(b"CLAIM\1", b"CLAIM\2"), WANTED)


def test_damaged_messages_are_refused_or_stay_within_the_shard():
    rng, refused = random.Random(0), 0
    for _ in range(2000):
        message = bytearray(encode(WHOLE, [0, 3, 1, 2, 2, 5])[0])
        message[rng.randrange(len(message))] ^= 1 << rng.randrange(8)
        try:
            part = claims.Part.decode(bytes(message[: rng.choice([None, rng.randrange(len(message))])]), WANTED)
        except WeightSyncError:
            refused += 1
            continue
        assert part.number < part.total
        for row, top, left, height, width, _ in part.claims.tolist():
            assert row == 0 and 2 <= top < top + height <= 6 and 0 <= left < left + width <= 6
    assert 0 < refused < 2000

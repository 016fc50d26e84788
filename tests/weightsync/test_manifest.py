import random
import struct
import subprocess
import sys
import zlib
from dataclasses import replace

import numpy as np
import pytest

from weightsync._native.copies import DTYPES, ITEMSIZES
from weightsync.errors import PlanError, WeightSyncError
from weightsync.manifest import Entry, Manifest

FLOAT32 = DTYPES.index("float32")
HEADER_BYTES = 24
WEIGHT = Entry("layer.weight", FLOAT32, (8, 6), (4, 0), (4, 6), 0, (24, 4))
ENTRIES = [
    WEIGHT,
    WEIGHT._replace(name="tied.wéight"),
    Entry("scalar", DTYPES.index("int64"), (), (), (), 128, ()),
    Entry("empty", FLOAT32, (5,), (5,), (0,), 0, (0,)),
]
MANIFEST = Manifest.of(ENTRIES, 136)


def changed(**fields):
    return Manifest.of([WEIGHT._replace(**fields), *ENTRIES[1:]], 1024)


@pytest.mark.parametrize("manifest", [MANIFEST, Manifest.of([], 0), Manifest.of(ENTRIES[2:3], 136)])
def test_decoding_restores_every_field(manifest):
    decoded = Manifest.decode(manifest.encode())
    assert (decoded.names, decoded.nbytes, decoded.digest) == (manifest.names, manifest.nbytes, manifest.digest)
    for field in ("dtypes", "ndims", "shapes", "offsets", "sizes", "addresses", "strides"):
        assert np.array_equal(getattr(decoded, field), getattr(manifest, field))
        assert not getattr(decoded, field).flags.writeable
    assert decoded.encode() == manifest.encode()
    assert len({decoded, manifest}) == 1


def test_any_change_changes_the_digest():
    edits = [{}, {"name": "x"}, {"dtype": 0}, {"shape": (9, 6)}, {"offset": (0, 0)}, {"size": (3, 6)}, {"address": 4}]
    variants = [MANIFEST, changed(strides=(4, 16)), *(changed(**edit) for edit in edits)]
    assert len({manifest.digest for manifest in variants}) == len(variants)


def test_same_boxes_ignores_only_addresses_and_strides():
    moved = [entry._replace(address=512, strides=(4, 16)) for entry in ENTRIES[:2]]
    assert MANIFEST.ties.tolist() == [0, 0, 2, 3]
    assert MANIFEST.same_boxes(Manifest.of([*moved, *ENTRIES[2:]], 1024))
    for edit in ({"name": "x"}, {"dtype": 0}, {"shape": (9, 6)}, {"offset": (0, 0)}, {"address": 512}):
        assert not MANIFEST.same_boxes(changed(**edit)), edit


def test_seventy_thousand_names_take_under_a_megabyte():
    names = [f"model.layers.{layer}.mlp.experts.{expert}.weight" for layer in range(70) for expert in range(1000)]
    manifest = Manifest.of([WEIGHT._replace(name=name, address=128 * i) for i, name in enumerate(names)], 2**24)
    assert len(manifest.encode()) < 2**20
    assert Manifest.decode(manifest.encode()) == manifest


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        ({"dtype": len(DTYPES)}, "unknown dtype"),
        ({"offset": (5, 0)}, "outside its full shape"),
        ({"offset": (2**63 - 1, 0)}, "outside its full shape"),
        ({"offset": (-1, 0)}, "offsets are negative"),
        ({"strides": (-24, 4)}, "strides are negative"),
        ({"strides": (2**63 - 1, 4)}, "outside the buffer"),
        ({"address": 1024 - 95}, "outside the buffer"),
        ({"address": -4}, "outside the buffer"),
        ({"shape": (2**32, 2**32)}, "may have 1099511627776 elements"),
        ({"name": "layer.weight\0"}, "not printable"),
    ],
)
def test_an_impossible_shard_is_refused_by_name(edit, message):
    with pytest.raises(PlanError, match=f"layer.weight.*{message}"):
        changed(**edit)


def test_arrays_must_match_the_names():
    with pytest.raises(PlanError, match="a row for each name"):
        replace(MANIFEST, names=MANIFEST.names[:2])


def with_header(offset, code, value):
    data = bytearray(MANIFEST.encode())
    struct.pack_into(code, data, offset, value)
    return bytes(data)


def with_body(edit):
    data = MANIFEST.encode()
    return data[:HEADER_BYTES] + zlib.compress(edit(zlib.decompress(data[HEADER_BYTES:])))


REFUSALS = {
    "does not start with": b"\x80\x04" + bytes(64),
    "has format 2": with_header(4, "<H", 2),
    "of 9 dims": with_header(6, "<H", 9),
    "claims 4294967295 shards": with_header(8, "<I", 2**32 - 1),
    "4294967295 bytes of names": with_header(12, "<I", 2**32 - 1),
    "buffer has -1 bytes": with_header(16, "<q", -1),
    "scalar: it reaches outside the buffer": with_header(16, "<q", 135),
    "corrupt": MANIFEST.encode()[:HEADER_BYTES] + b"not zlib",
    "bytes that its header promises": with_body(lambda body: body + bytes(2**20)),
    "its header promises": MANIFEST.encode() + b"\0",
    "not UTF-8": with_body(lambda body: b"\xff" + body[1:]),
    "one name for each": with_body(lambda body: b"\0" + body[1:]),
}


@pytest.mark.parametrize("message", REFUSALS)
def test_malformed_bytes_are_refused_with_the_reason(message):
    with pytest.raises(WeightSyncError, match=f"cannot read a manifest: .*{message}"):
        Manifest.decode(REFUSALS[message])


def test_every_truncation_is_refused():
    data = MANIFEST.encode()
    for length in range(len(data)):
        with pytest.raises(WeightSyncError):
            Manifest.decode(data[:length])


def test_damaged_bytes_are_refused_or_stay_within_their_bounds():
    rng, accepted = random.Random(0), 0

    def damage(data):
        data = bytearray(data)
        for _ in range(rng.randint(1, 3)):
            data[rng.randrange(len(data))] = rng.choice([0, 1, 2, 127, 128, 255, rng.randrange(256)])
        return bytes(data)

    for attempt in range(2000):
        try:
            manifest = Manifest.decode(with_body(damage) if attempt % 4 else damage(MANIFEST.encode()))
        except WeightSyncError:
            continue
        accepted += 1
        for row in range(len(manifest)):
            shape, offset, size, strides = (
                table[row].tolist() for table in (manifest.shapes, manifest.offsets, manifest.sizes, manifest.strides)
            )
            assert all(0 <= o <= o + n <= extent for o, n, extent in zip(offset, size, shape, strict=True))
            first = int(manifest.addresses[row])
            last = first + sum((n - 1) * stride for n, stride in zip(size, strides, strict=True))
            assert 0 in size or 0 <= first <= last <= manifest.nbytes - ITEMSIZES[manifest.dtypes[row]]
    assert 0 < accepted < 1000


def test_planning_needs_no_torch():
    code = "import sys, weightsync.manifest, weightsync.plan; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0

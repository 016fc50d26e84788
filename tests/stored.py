"""Reads an archive in a folder as docs/archive-format.md says, with the `safetensors` library. An oracle for tests."""

import hashlib
import json
from pathlib import Path

import numpy as np
import torch
from safetensors import safe_open
from xxhash import xxh3_64_intdigest

from weightsync._native import deltas
from weightsync.archive.objects import Objects

PIECE = 65536


def copied(url, folder):
    """An archive on any store, as a folder."""
    objects = Objects(url)
    for entry in objects.list():
        (folder / entry.key).parent.mkdir(parents=True, exist_ok=True)
        (folder / entry.key).write_bytes(objects.get(entry.key))
    return folder


def versions(folder):
    return sorted(int(path.stem) for path in Path(folder).glob("versions/*.json"))


def manifest(folder, version):
    return json.loads((Path(folder) / f"versions/{version:012d}.json").read_text())


def path_of(folder, version, name):
    described = manifest(folder, version)
    path = Path(folder) / f"data/{version:012d}-{described['epoch']}/{name}"
    [file] = [each for each in described["files"] + described["extras"] if each["name"] == name]
    data = path.read_bytes()
    assert len(data) == file["nbytes"] and hashlib.sha256(data[: file["head_bytes"]]).hexdigest() == file["sha256"]
    return path


def bits(tensor):
    return tensor.detach().cpu().contiguous().reshape(-1).view(torch.uint8)


def natively(patch, piece):
    deltas.apply(np.array([[0, len(piece), piece.ctypes.data, piece.ctypes.data]]), [patch])


def read(folder, version, apply=natively):
    """Whole tensors by name. Every element must be stored exactly once."""
    chain, found, counts = [*manifest(folder, version)["bases"], version], {}, {}
    for file in manifest(folder, version)["files"]:
        for place, box in _boxes([path_of(folder, each, file["name"]) for each in chain], apply):
            where = tuple(slice(start, start + size) for start, size in zip(place["offset"], box.shape, strict=True))
            for name in place["names"]:
                found.setdefault(name, torch.empty(place["shape"], dtype=box.dtype))[where] = box
                counts.setdefault(name, torch.zeros(place["shape"], dtype=torch.int8))[where] += 1
    assert all((count == 1).all() for count in counts.values())
    return found


def assert_holds(folder, version, expected):
    found = read(folder, version)
    assert found.keys() == expected.keys()
    for name, tensor in expected.items():
        assert (found[name].dtype, found[name].shape) == (tensor.dtype, tensor.shape), name
        assert torch.equal(bits(found[name]), bits(tensor)), name


def _boxes(paths, apply):
    with safe_open(paths[0], "pt") as full:
        places, digests = json.loads(full.metadata()["weightsync.boxes"]), full.get_tensor("weightsync.pieces").tolist()
        boxes = {key: full.get_tensor(key).clone() for key in full.offset_keys() if key in places}
    pieces = [piece.numpy() for box in boxes.values() if box.numel() for piece in bits(box).split(PIECE)]
    assert list(map(xxh3_64_intdigest, pieces)) == digests
    for path in paths[1:]:
        with safe_open(path, "pt") as delta:
            table, rest = delta.get_tensor("weightsync.pieces").tolist(), delta.get_tensor("weightsync.patches").numpy()
        for piece, (digest, stored_digest, length) in zip(pieces, table, strict=True):
            stored, rest = rest[:length], rest[length:]
            assert xxh3_64_intdigest(stored.tobytes()) == stored_digest
            if length == len(piece):
                piece[:] = stored
            elif length:
                apply(stored.tobytes(), piece)
            assert xxh3_64_intdigest(piece) == digest
    return [(places[key], box) for key, box in boxes.items()]

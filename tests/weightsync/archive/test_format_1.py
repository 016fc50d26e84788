"""The folder `format-1` was written by release 0.1.0. Every release must read it, so never write it again.

Version 7 is full, from two ranks. Version 9 is a delta, with each kind of piece: unchanged, whole, and patched by steps
of one and by larger ones.
"""

import hashlib
import json
import re
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file

import weightsync as ws
from tests import patches, stored
from tests.channels import PATIENCE_S, assert_same_bits
from weightsync.archive.reader import Reader
from weightsync.cli import main

FOLDER = Path(__file__).with_name("format-1")
PAGE = Path(__file__).parents[3] / "docs/archive-format.md"
STEPS = {7: None, 9: 120}
CONFIG = b'{"model_type": "fixture"}\n'


def expected(version):
    """By arithmetic alone, which no release of torch changes."""
    embed = (torch.arange(16 * 24, dtype=torch.int16) * 7 + 0x3C00).view(16, 24)
    proj = torch.arange(6 * 20, dtype=torch.float32).view(6, 20) / 8 - 5
    counts = torch.tensor([1, -2, 3 << 40])
    if version == 9:
        embed[1, 3] += 1
        embed[14, ::9] -= 1
        proj[2, 5], proj[5, 11] = 1e9, -0.25
        counts = counts * -12345
    return {
        "embed": embed.view(torch.bfloat16),
        "head": embed.view(torch.bfloat16),
        "proj": proj,
        "counts": counts,
        "mask": torch.tensor([True, False, True]),
        "scalar": torch.tensor(2.5, dtype=torch.float16),
        "empty": torch.empty(0, 4),
        "expert": torch.arange(6 * 8, dtype=torch.uint8).view(6, 8).view(torch.float8_e4m3fn),
        "expert_scale_inv": torch.tensor([[0.5], [4.0]]),
    }


def assert_same(found, version):
    assert found.keys() == expected(version).keys()
    for name, tensor in expected(version).items():
        assert_same_bits(found[name], tensor, name)


def test_it_is_as_it_was_written():
    files = sorted(path for path in FOLDER.rglob("*") if path.is_file())
    whole = b"".join(str(path.relative_to(FOLDER)).encode() + path.read_bytes() for path in files)
    assert hashlib.sha256(whole).hexdigest() == "caeef8a2167673423c99cda9543ca1ffe58db68a28292b60c8bedb35a12bc319"


@pytest.mark.parametrize("version", STEPS)
def test_it_exports_whole(tmp_path, version):
    with pytest.raises(SystemExit, match="0"):
        main(["export", str(FOLDER), str(tmp_path), "--version", str(version)])
    assert_same(load_file(tmp_path / "model.safetensors"), version)
    assert (tmp_path / "config.json").read_bytes() == CONFIG


@pytest.mark.parametrize("version", STEPS)
def test_a_replica_serves_it(version):
    served = {name: torch.zeros_like(tensor) for name, tensor in expected(version).items()}
    quant = {"expert": ws.BlockFP8(served["expert_scale_inv"], (4, 8), pow2=True)}
    own = [ws.Shard(name, each, quant=quant.get(name)) for name, each in served.items() if name != "expert_scale_inv"]
    options = {"store": torch.distributed.HashStore(), "follow": False, "timeout": PATIENCE_S}
    with ws.Receiver(own, archive=FOLDER, **options) as receiver:
        assert (receiver.swap(version=version), receiver.step) == (version, STEPS[version])
    assert_same(served, version)


def test_the_reader_finds_its_newest_version_its_ties_and_its_format():
    reader = Reader(FOLDER)
    record = reader.newest()
    assert [each.version for each in record.chain] == [7, 9]
    boxes = {box.names: box for box in reader.boxes(record)}
    assert ("embed", "head") in boxes and boxes["expert",].quant.model_dump() == {"block": (4, 8), "pow2": True}


@pytest.mark.parametrize("version", STEPS)
def test_the_page_is_enough_to_read_it(version):
    def in_python(patch, piece):
        patches.read(patch, piece, covered := np.zeros(len(piece), int))
        assert (covered == 1).all()

    assert_same(stored.read(FOLDER, version, in_python), version)


def test_the_page_names_every_field_that_it_has():
    described, fields = stored.manifest(FOLDER, 9), set()
    for file in described["files"]:
        with safe_open(stored.path_of(FOLDER, 7, file["name"]), "pt") as full:
            for place in json.loads(full.metadata()["weightsync.boxes"]).values():
                fields |= {*place, *place.get("quant", ())}
        with safe_open(stored.path_of(FOLDER, 9, file["name"]), "pt") as delta:
            fields |= {*file, *delta.keys()}
    assert fields | described.keys() <= set(re.findall(r"`([\w.]+)`", PAGE.read_text()))

"""Versions that are written at once, and read back as the format's page says."""

import json

import pytest
import torch
from safetensors import safe_open

from tests import stored
from weightsync import BlockFP8, PlanError, Shard, shards
from weightsync.archive import assignment
from weightsync.archive.heads import STORED_DTYPES
from weightsync.archive.objects import Exists, Objects
from weightsync.archive.writer import commit, write_version


def noise(shape, dtype, seed=0):
    nbytes = torch.Size(shape).numel() * dtype.itemsize
    raw = torch.randint(2 if dtype is torch.bool else 256, (nbytes,), generator=torch.Generator().manual_seed(seed))
    return raw.to(torch.uint8).view(dtype).reshape(shape) if nbytes else torch.empty(shape, dtype=dtype)


def model():
    weights = {name: noise((37, 501), getattr(torch, name), seed) for seed, name in enumerate(STORED_DTYPES)}
    return weights | {"scalar": torch.tensor(3.5), "empty": torch.empty(0, 4), "weightsync.pieces": torch.ones(3)}


def cut(weights):
    """Rows on ranks 0 and 1, unevenly. Rank 2 has the left columns again, transposed in memory."""
    ranks = [[], [], []]
    for name, whole in weights.items():
        if whole.ndim == 2 and len(whole):
            ranks[0].append(Shard(name, whole[:30], whole.shape))
            ranks[1].append(Shard(name, whole[30:], whole.shape, (30, 0)))
            ranks[2].append(Shard(name, whole[:, :200].T.contiguous().T, whole.shape))
        else:
            for rank in ranks:
                rank.append(Shard(name, whole))
    return ranks


def nbytes(manifest):
    return sum(file.nbytes - file.head_bytes for file in manifest.files)


@pytest.mark.parametrize("file_bytes", [1 << 30, 50_000])
def test_every_dtype_is_stored_once_and_patched_exactly(tmp_path, monkeypatch, file_bytes):
    monkeypatch.setattr(assignment, "FILE_BYTES", file_bytes)
    store, first, second = Objects(tmp_path), model(), model()
    for name in STORED_DTYPES:
        second[name].view(torch.uint8)[::3, ::97] ^= 1
    third = second | {"float32": noise((37, 501), torch.float32, 99)}
    full = write_version(store, 1, cut(first), step=-5)
    sparse = write_version(store, 2, cut(second), base=(full, cut(first)))
    dense = write_version(store, 5, cut(third), base=(sparse, cut(second)))
    for version, weights in ((1, first), (2, second), (5, third)):
        stored.assert_holds(tmp_path, version, weights)
    assert nbytes(full) == sum(tensor.nbytes for tensor in first.values())
    assert max(file.nbytes - file.head_bytes for file in full.files) <= file_bytes
    assert 0 < nbytes(sparse) < nbytes(full) / 20 and nbytes(dense) == third["float32"].nbytes
    assert (full.step, dense.bases) == (-5, (1, 2))


def test_a_file_of_several_parts(tmp_path):
    weights = {"w": noise((9 << 20,), torch.int16)}
    write_version(Objects(tmp_path), 1, [shards(weights)])
    stored.assert_holds(tmp_path, 1, weights)


def test_replicated_weights_are_shared_evenly(tmp_path):
    weights = {f"w{number}": noise((100,), torch.float32, number) for number in range(12)}
    manifest = write_version(Objects(tmp_path), 1, [shards(weights)] * 4)
    assert [file.nbytes - file.head_bytes for file in manifest.files] == [1200] * 4
    stored.assert_holds(tmp_path, 1, weights)


def test_names_are_aliases_only_if_tied_on_every_rank(tmp_path):
    a, b, c = (noise((4, 4), torch.float32, seed) for seed in range(3))
    c[:2] = b[:2]
    halves = [{"a": a[:2], "a2": a[:2], "b": b[:2], "c": b[:2]}, {"a": a[2:], "a2": a[2:], "b": b[2:], "c": c[2:]}]
    ranks = [[Shard(name, view, (4, 4), (2 * rank, 0)) for name, view in halves[rank].items()] for rank in range(2)]
    assert nbytes(write_version(Objects(tmp_path), 1, ranks)) == 3 * a.nbytes
    stored.assert_holds(tmp_path, 1, {"a": a, "a2": a, "b": b, "c": c})


def test_fp8_keeps_its_format_and_scales_and_is_cut_between_blocks(tmp_path, monkeypatch):
    monkeypatch.setattr(assignment, "FILE_BYTES", 1000)
    values, scales = noise((40, 48), torch.float8_e4m3fn), torch.rand(5, 3)
    manifest = write_version(Objects(tmp_path), 1, [[Shard("w", values, quant=BlockFP8(scales, (8, 16), True))]])
    stored.assert_holds(tmp_path, 1, {"w": values, "w_scale_inv": scales})
    with safe_open(stored.path_of(tmp_path, 1, manifest.files[1].name), "pt") as file:
        place = json.loads(file.metadata()["weightsync.boxes"])["w[16:32,0:48]"]
    assert place["quant"] == {"block": [8, 16], "pow2": True}


def test_all_that_cannot_be_stored_is_named(tmp_path):
    one = {"shape": torch.ones(2), "dtype": torch.ones(2), "wide": torch.ones(2, dtype=torch.complex128)}
    other = {"shape": torch.ones(3), "dtype": torch.ones(2).half()}
    with pytest.raises(PlanError) as caught:
        write_version(Objects(tmp_path), 1, [shards(one), shards(other)])
    assert [fault.partition(":")[0] for fault in caught.value.faults] == ["shape", "dtype", "wide"]


def test_a_commit_may_be_repeated_but_replaces_nothing(tmp_path):
    store, weights = Objects(tmp_path), {"w": torch.ones(3)}
    commit(store, write_version(store, 1, [shards(weights)], extras={"config.json": b"{}"}))
    with pytest.raises(Exists):
        write_version(store, 1, [shards({"w": torch.zeros(3)})], epoch=2)
    stored.assert_holds(tmp_path, 1, weights)
    assert stored.path_of(tmp_path, 1, "config.json").read_bytes() == b"{}"

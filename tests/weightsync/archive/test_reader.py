"""Any layout from any other, and only the bytes that it needs."""

import itertools
import random

import pytest
import torch

from tests import fp8_shards
from tests.archives import NBYTES, Rank, nudged, rows, store, weights
from tests.stored import bits
from weightsync import PlanError, Shard, shards
from weightsync.archive import assignment, windows
from weightsync.archive.heads import PIECE_BYTES, STORED_DTYPES
from weightsync.archive.objects import Objects
from weightsync.archive.reader import Reader
from weightsync.archive.writer import write_version


def grid(rng, shape):
    edges = [sorted({0, n, *(rng.randint(0, n) for _ in range(rng.randint(0, 2)))}) for n in shape]
    return list(itertools.product(*map(itertools.pairwise, edges)))


def part(name, whole, box):
    return Shard(name, whole[tuple(slice(*each) for each in box)], whole.shape, [start for start, _ in box])


def test_it_follows_a_chain_by_its_deltas(archive_url):
    assert Reader(archive_url).newest() is None
    history, rank = store(archive_url, 4), Rank(archive_url)
    newest = rank.reader.newest()
    assert (newest.version, newest.epoch, newest.step) == (4, 1, 40)
    assert rank.reader.record(5) is None and not rank.has(1)
    assert rank.load(1) == (0, NBYTES)
    for version, gap in ((2, 1), (4, 2)):
        assert not rank.has(version)
        disk_bytes, remote_bytes = rank.load(version)
        rank.assert_holds(history[version])
        assert disk_bytes == NBYTES and 0 < remote_bytes < gap * NBYTES / 50
    for version in (1, 2, 4):
        assert rank.has(version) and rank.load(version, offline=True) == (NBYTES, 0)
        rank.assert_holds(history[version])


@pytest.mark.parametrize("seed", range(24))
def test_random_layouts_and_casts(tmp_path, monkeypatch, seed):
    rng = random.Random(seed)
    monkeypatch.setattr(windows, "WINDOW_BYTES", rng.choice([1, 3, 128]) * PIECE_BYTES)
    monkeypatch.setattr(assignment, "FILE_BYTES", rng.choice([300_000, 1 << 30]))
    shapes = {"flat": (200_003,), "wide": (7, 70_001), "experts": (5, 211, 307), "tiny": (3, 2), "scalar": ()}
    history = [weights(seed, shapes)]
    history += [nudged(history[0], 1)]
    history += [nudged(history[1], 2) | {"flat": history[1]["flat"], "wide": weights(99, shapes)["wide"]}]
    cuts = [(name, box, rng.randrange(3)) for name, shape in shapes.items() for box in grid(rng, shape)]
    base = None
    for version, tensors in enumerate(history, 1):
        ranks = [[part(name, tensors[name], box) for name, box, its in cuts if its == rank] for rank in range(3)]
        base = write_version(Objects(tmp_path), version, ranks, base=base), ranks

    for _ in range(2):  # The second finds some of its pieces in the cache, in any version.
        own, frames = [], []
        for name, shape in shapes.items():
            box, order = rng.choice(grid(rng, shape)), rng.sample(range(len(shape)), len(shape))
            dtype = rng.choice([torch.bfloat16, torch.float32, torch.float16])
            frame = torch.full([box[dim][1] - box[dim][0] + 1 for dim in order], 7.0, dtype=dtype)
            view = frame[(slice(1, None),) * len(shape)].permute([order.index(dim) for dim in range(len(shape))])
            own.append(Shard(name, view, shape, [start for start, _ in box]))
            frames.append(frame)
        rank = Rank(tmp_path, own, use_cache=seed % 4 > 0)
        for version in rng.sample([1, 2, 3], 2):
            rank.load(version)
            rank.assert_holds(history[version - 1])
        assert all((frame.select(dim, 0) == 7).all() for frame in frames for dim in range(frame.ndim))


def test_every_dtype_ties_and_nothing(tmp_path):
    raw = torch.randint(2, (16, 64), dtype=torch.uint8)
    tensors = {name: raw.clone().view(getattr(torch, name)) for name in STORED_DTYPES} | {"empty": torch.ones(0, 3)}
    tensors |= dict.fromkeys(["embed", "head"], torch.randn(9, 5))
    write_version(Objects(tmp_path), 1, [shards(tensors)], extras={"config.json": b"{}", "blank": b""})
    reader = Reader(tmp_path)
    record = reader.newest()
    assert reader.extras(record) == {"config.json": b"{}", "blank": b""}
    assert {name for box in reader.boxes(record) for name in box.names} == set(tensors)

    untied = {name: torch.zeros(each.shape, dtype=each.dtype) for name, each in tensors.items()}
    tied = dict.fromkeys(["embed", "head", "unknown to the trainer"], torch.zeros(9, 5))
    for own in (untied, tied):
        reader.read(record, shards(own))
    assert all(torch.equal(bits(untied[name]), bits(tensors[name])) for name in tensors)
    assert torch.equal(tied["head"], tensors["embed"])
    assert reader.read(record, []) == (0, 0)


def test_a_version_that_does_not_fit_has_the_planners_faults(tmp_path):
    store(tmp_path)
    own = {"a": torch.zeros(512, 511), "b": torch.zeros(256, 1024, dtype=torch.int32), "nrom": torch.zeros(512)}
    rank = Rank(tmp_path, shards(own))
    with pytest.raises(PlanError) as caught:
        rank.load(1)
    assert sorted(fault.split(":")[0] for fault in caught.value.faults) == ["a", "b", "nrom"]
    assert not rank.has(1)


@pytest.mark.parametrize("stage_bytes", [1, 1 << 30])
@pytest.mark.parametrize(("block", "pow2"), [((4, 8), False), ((5, 2), True)])
def test_fp8_is_made_of_blocks_that_files_cut(tmp_path, monkeypatch, stage_bytes, block, pow2):
    monkeypatch.setattr(windows, "STAGE_BYTES", stage_bytes)
    shapes = fp8_shards.SHAPES | {"plain": (6, 6)}
    trainers = fp8_shards.by_rows(3, shapes)
    tensors = fp8_shards.load(trainers, fp8_shards.weights(1, shapes))
    write_version(Objects(tmp_path), 1, trainers)
    own = [
        fp8_shards.shard("w", (20, 26), [(0, 20), (8, 26)], None, block, pow2, transposed=True),
        fp8_shards.shard("w", (20, 26), [(0, 20), (0, 16)], None, block, pow2),
        fp8_shards.shard("experts", (3, 9, 16), [(1, 3), (0, 9), (0, 16)], None, block, pow2),
        fp8_shards.shard("plain", (6, 6), [(1, 6), (0, 6)], torch.float32),
    ]
    reader = Reader(tmp_path)
    reader.read(reader.newest(), own)
    fp8_shards.assert_holds(own, tensors)

    write_version(Objects(tmp_path), 2, [own[1:3]])  # What is stored in FP8 is copied.
    again = [fp8_shards.shard("w", (20, 26), [(0, 20), (0, 8)], None, block, pow2)]
    reader.read(reader.newest(), again)
    fp8_shards.assert_holds(again, tensors)


def test_a_rank_fetches_only_its_own_bytes(archive_url, monkeypatch):
    shapes = {"a": (1024, 512), "b": (512, 1024)}
    history, asked, get_range = store(archive_url, shapes=shapes), [], Objects.get_range
    monkeypatch.setattr(Objects, "get_range", lambda *call: asked.append(call[3] - call[2]) or get_range(*call))
    rank = Rank(archive_url, rows(1, 4, shapes))
    assert rank.load(1) == (0, 1 << 19)
    rank.assert_holds(history[1])
    assert sum(asked) < 1.01 * (1 << 19)


def test_a_large_version_is_read_from_the_disk_in_joined_windows(tmp_path, monkeypatch):
    monkeypatch.setattr(windows, "WINDOW_BYTES", PIECE_BYTES)
    monkeypatch.setattr(assignment, "FILE_BYTES", 600_000)
    monkeypatch.setattr("weightsync.archive.reader.DISK_WIDTH", 1)
    history, rank = store(tmp_path), Rank(tmp_path)
    rank.load(1)
    assert rank.load(1, offline=True) == (NBYTES, 0)
    rank.assert_holds(history[1])


def test_like_readers_of_a_process_share_one_plan(tmp_path, monkeypatch):
    plans, plan = [], windows.Contents._plan
    monkeypatch.setattr(windows.Contents, "_plan", lambda *call: plans.append(call) or plan(*call))
    history = store(tmp_path) | store(tmp_path, seed=1, first=2)
    ranks = [Rank(tmp_path), Rank(tmp_path), Rank(tmp_path, rows(1, 2))]
    for version, rank in itertools.product(history, ranks):
        rank.load(version)
        rank.assert_holds(history[version])
    assert len(plans) == 2


def test_a_prefetch_leaves_nothing_to_download(archive_url):
    history, rank = store(archive_url, 3), Rank(archive_url)
    rank.reader.prefetch(rank.reader.newest())
    assert rank.has(3) and rank.load(3, offline=True) == (NBYTES, 0)
    rank.assert_holds(history[3])

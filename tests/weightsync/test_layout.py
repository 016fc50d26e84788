import random
from collections import Counter
from itertools import pairwise, product

import numpy as np
import pytest
import torch

from weightsync._native import kernels
from weightsync.errors import PlanError
from weightsync.layout import Layout, check_writable
from weightsync.shard import Shard


def named(*tensors):
    return [Shard(f"t{index}", tensor) for index, tensor in enumerate(tensors)]


def meta(*shape):
    return torch.empty(shape, device="meta")


def gaps(layout):
    return list(zip(*(array.tolist() for array in layout.gaps()), strict=True))


def assorted(device="cpu"):
    fused, other = torch.zeros(8, 4, device=device), torch.zeros(3, dtype=torch.bfloat16, device=device)
    return named(fused[2:4], other, fused[4:6].T, torch.zeros(0, 4, device=device), other, fused[6, 0])


def test_a_mirror_has_a_segment_for_the_touched_span_of_each_storage():
    shards = assorted()
    layout = Layout.mirrored(shards)
    assert [(s.start, s.nbytes, s.address) for s in layout.segments] == [(32, 68, 0), (0, 6, 128)]
    assert [s.storage.data_ptr() for s in layout.segments] == [
        s.tensor.untyped_storage().data_ptr() for s in shards[:2]
    ]
    assert layout.manifest.addresses.tolist() == [0, 128, 32, 0, 128, 64]
    assert layout.manifest.strides.tolist() == [[16, 4], [2, 0], [4, 16], [0, 0], [2, 0], [0, 0]]
    assert layout.manifest.nbytes == 134


@pytest.mark.parametrize("build", [Layout.mirrored, Layout.packed])
def test_meta_tensors_give_the_manifest_that_real_ones_do(build):
    assert build(assorted("meta")).manifest == build(assorted()).manifest


@pytest.mark.parametrize("whole", [False, True])
def test_segments_never_touch(whole):
    segments = Layout.mirrored(named(*(torch.zeros(16) for _ in range(5))), whole=whole).segments
    assert len(segments) == 5
    assert all(b.address > a.address + a.nbytes and b.address % 64 == 0 for a, b in pairwise(segments))


def test_whole_storages_start_a_page_whatever_their_alignment():
    memory = np.zeros(5 * 8192, np.uint8)
    base = -memory.ctypes.data % 8192
    tensors = [torch.from_numpy(memory[base + start :][:100])[10:20] for start in (8, 8192, 16384 + 512, 24576 + 4)]
    layout = Layout.mirrored(named(*tensors), whole=True)
    assert [(s.start, s.nbytes, s.address) for s in layout.segments] == [(0, 100, a) for a in (0, 4096, 8192, 12288)]


def test_a_mirror_keeps_mixed_dtypes_aligned():
    raw = torch.zeros(64, dtype=torch.uint8)
    assert Layout.mirrored(named(raw[11:16], raw[16:32].view(torch.int64))).manifest.addresses.tolist() == [3, 8]


def test_packing_is_row_major_aligned_and_shares_ties():
    layout = Layout.packed(assorted())
    assert layout.manifest.addresses.tolist() == [0, 32, 40, 0, 32, 72]
    assert layout.manifest.strides.tolist() == [[16, 4], [2, 0], [8, 4], [0, 0], [2, 0], [0, 0]]
    assert (layout.manifest.nbytes, layout.segments, gaps(layout)) == (76, (), [])
    assert layout.manifest.same_boxes(Layout.mirrored(assorted()).manifest)


def test_unpacking_fills_the_views_and_nothing_else():
    fused, plain = torch.full((4, 6), -1.0), torch.full((2, 1, 3), -1.0)
    copies = Layout.packed(named(fused[:, :2].T, plain, plain, fused[:, 3:5])).unpacking()
    buffer = torch.arange(22.0)
    kernels.run(copies, buffer.data_ptr(), 0)
    assert copies["ndim"].tolist() == [2, 1, 2]
    assert fused.tolist() == [[row, 4 + row, -1, 14 + 2 * row, 15 + 2 * row, -1] for row in range(4)]
    assert torch.equal(plain.flatten(), buffer[8:14])


def test_no_shards_make_an_empty_layout():
    check_writable([])
    for layout in (Layout.mirrored([]), Layout.mirrored(named(torch.zeros(0)), whole=True), Layout.packed([])):
        assert (layout.manifest.nbytes, layout.segments, gaps(layout), len(layout.unpacking())) == (0, (), [], 0)


@pytest.mark.parametrize("build", [Layout.mirrored, Layout.packed, check_writable])
def test_freed_and_shrunk_storages_are_refused_together(build):
    shards = named(torch.zeros(4), torch.zeros(4), torch.zeros(4))
    shards[0].tensor.untyped_storage().resize_(0)
    shards[2].tensor.untyped_storage().resize_(15)
    with pytest.raises(PlanError, match=r"t0: .* needs 16 bytes .* has 0,.*\nt2: .* has 15,"):
        build(shards)


def test_gaps_are_the_bytes_that_no_shard_covers():
    vocabulary, fused = meta(8, 2), meta(3, 4)
    shards = named(vocabulary[1:6], fused[:, :1], fused[:, 1:3], meta(5))
    assert gaps(Layout.mirrored(shards, whole=True)) == [(0, 8), (48, 16), (4108, 4), (4124, 4), (4140, 4)]
    assert gaps(Layout.mirrored(shards)) == [(76, 4), (92, 4)]


def test_huge_interleaved_views_are_checked_without_listing_their_runs():
    gate_up, columns = meta(128, 2**14, 2**14), meta(2**24, 1000)
    shards = named(*(expert[:, half::2].T for expert in gate_up for half in (0, 1)), *columns.split(1, dim=1))
    check_writable(shards)
    assert gaps(Layout.mirrored(shards, whole=True)) == []


def test_overlaps_are_refused_by_name():
    fused, square, tied = torch.zeros(8, 4), torch.zeros(4, 4), torch.zeros(4)
    views = [fused[:5], fused[4:], square, square.T, torch.zeros(4).expand(2, 4), torch.zeros(9).unfold(0, 3, 2)]
    with pytest.raises(PlanError) as caught:
        check_writable(named(*views, tied, tied))
    assert sorted(" ".join(fault.split()[:4]) for fault in caught.value.faults) == [
        "t1: it overlaps t0",
        "t3: it overlaps t2",
        "t4: its view overlaps",
        "t5: its view overlaps",
    ]


def test_two_storages_over_one_memory_overlap():
    memory = np.zeros(8, np.float32)
    check_writable(named(torch.from_numpy(memory[:4]), torch.from_numpy(memory[4:])))
    with pytest.raises(PlanError, match="t1: it overlaps t0"):
        check_writable(named(torch.from_numpy(memory), torch.from_numpy(memory)))


def test_a_huge_overlap_is_refused_without_listing_its_runs():
    weight = meta(2**16, 2**16)
    with pytest.raises(PlanError, match="t0: its view overlaps another shard's"):
        check_writable(named(weight, weight[:, ::2]))


def random_view(rng, memory):
    if rng.random() < 0.3:
        size = [rng.randint(1, 3) for _ in range(rng.randint(0, 3))]
        return memory.as_strided(size, [rng.randint(0, 12) for _ in size], rng.randrange(40))
    starts = [rng.randrange(extent) for extent in memory.shape]
    box = tuple(slice(start, start + rng.randint(1, 5), rng.randint(1, 2)) for start in starts)
    return memory[box].permute(rng.sample(range(3), 3))


def test_overlaps_and_gaps_of_random_views_match_a_count_of_each_element():
    rng, refused = random.Random(0), 0
    for _ in range(400):
        memory = torch.arange(120, dtype=torch.int16).view(4, 5, 6)
        views = [random_view(rng, memory) for _ in range(rng.randint(1, 4))]
        unique = {repr(view.tolist()) if view.numel() > 1 else view.item(): view for view in views}.values()
        uses = Counter(element for view in unique for element in view.flatten().tolist())
        found = [byte for a, n in gaps(Layout.mirrored(named(*views), whole=True)) for byte in range(a, a + n)]
        assert found == [2 * element + byte for element, byte in product(range(120), (0, 1)) if element not in uses]
        if max(uses.values()) == 1:
            check_writable(named(*views))
        else:
            refused += 1
            with pytest.raises(PlanError):
                check_writable(named(*views))
    assert 50 < refused < 350

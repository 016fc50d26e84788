"""Deltas on a GPU, against those of the CPU."""

import gc
import random
import re
from contextlib import nullcontext

import numpy as np
import pytest
import torch

from tests._native.test_kernels import itemsize, make_copy
from tests.gpu import delta_emulation
from tests.gpu.rigs import Emulated
from tests.patches import BLOCK_BYTES, GUARD, HOST, PLAIN, Ends, flat, random_pieces, region
from weightsync._native import deltas as native
from weightsync._native.copies import DTYPES
from weightsync.deltas import Baseline, Patcher, Voucher
from weightsync.deltas.device import ferry, kernel, patcher, scanner, table
from weightsync.engine import DeviceMemory
from weightsync.engine.device.program import Program
from weightsync.errors import TransportError

CAST = "float32", "bfloat16"


@pytest.fixture
def gpu(gpu):
    with delta_emulation.installed() if isinstance(gpu, Emulated) else nullcontext():
        yield gpu


def assert_same_patches(layout, fractions, **rigs):
    """With those of two ends on the host. Each version arrives exactly."""
    ends, reference = Ends(*layout, **rigs), Ends(*layout)
    for step, fraction in enumerate(fractions):
        ends.disturb(fraction)
        reference.disturb(fraction)
        assert ends.sync(in_place=step % 2) == reference.scan()
    return ends


@pytest.mark.parametrize("dtypes", [*PLAIN, CAST, ("bfloat16", "float32")])
def test_every_width_in_whole_and_partial_blocks(gpu, dtypes):
    layout = flat(dtypes, BLOCK_BYTES // itemsize(dtypes[1]) + 48)
    assert_same_patches(layout, [0.03, 0.0002], source=gpu, baseline=gpu, receiver=gpu)


def test_boxes_of_any_order_and_alignment_in_several_batches(gpu, monkeypatch):
    monkeypatch.setattr(scanner, "BATCH_BYTES", 20_000)
    layout = random_pieces(random.Random(3), 7, [1, 300, 1500])
    ends = assert_same_patches(layout, [0.01, 0.01], source=gpu, baseline=gpu, receiver=gpu)
    target = gpu.put(torch.full((ends.region_bytes,), GUARD, dtype=torch.uint8))
    dense = np.concatenate([ends.baseline.dense(index) for index in range(7)])
    Program(gpu.device, dense).run(gpu.device.current_stream(), dst_base=target.data_ptr())
    assert torch.equal(gpu.get(target), ends.expected())


def test_strided_rows_of_vectors_need_no_stage_and_noise_goes_dense(gpu):
    rows = make_copy(CAST, [3, 50, 64], [20_000, 272, 4], [8000, 144, 2])
    ends = assert_same_patches(([rows], 60_000, 24_000), [0.01, 1, 0], source=gpu, baseline=gpu, receiver=gpu)
    assert not len(ends.scanner._table.staging)
    ends.values[:] = ends.rng.integers(256, size=len(ends.values))
    assert ends.scan() == [None]


@pytest.mark.parametrize("on_gpu", ["source", "baseline"])
def test_the_source_and_the_baseline_may_lie_apart(gpu, on_gpu, monkeypatch):
    monkeypatch.setattr(ferry, "SLOT_BYTES", 8000)
    assert_same_patches(random_pieces(random.Random(4), 6, [300, 1000], [CAST]), [0.01], **{on_gpu: gpu})


def test_vouchers_agree_and_a_wrong_bit_is_refused(gpu, monkeypatch):
    monkeypatch.setattr(patcher, "LIST_AT", (native.MAX_TASKS + 1) * native.TASK_BYTES)  # So it takes several launches.
    layout = random_pieces(random.Random(5), 4, [1, 1000], [CAST])
    ends, reference = Ends(*layout, source=gpu, receiver=gpu), Ends(*layout)
    results = Voucher(ends.pieces, gpu.device).run(0, 4)
    assert results == Voucher(reference.pieces, None).run(0, 4)
    patches = [patch for result in results for patch in result]
    ends.apply(patches)
    ends.base[ends.pieces[-1]["dst"][-1]] ^= 1
    with pytest.raises(TransportError, match="digest"):
        ends.apply(patches)
    with pytest.raises(TransportError, match="malformed"):
        ends.apply([patches[0][:-1]])
    ends.apply(patches[:1])


def test_device_memory_is_patched_while_the_current_stream_is_busy(gpu):
    ends = Ends(*flat(CAST, 1001), source=gpu, baseline=gpu, receiver=gpu)
    base, target = DeviceMemory(2002, gpu.device), DeviceMemory(2002, gpu.device)
    ends.disturb(0.01)
    gpu.assign(base.tensor, ends.base)
    gpu.assign(ends.source, gpu.put(torch.from_numpy(ends.values)))
    gpu.finish()
    applier = Patcher(base, target)
    with gpu.held():
        applier.apply(ends.scanner.run(0, 1)[0])
        assert torch.equal(gpu.peek(target.tensor), ends.expected())
    with pytest.raises(ValueError, match="same GPU"):
        Patcher(base, region(HOST.put(ends.expected())))


def test_many_pieces_are_one_launch_and_memory_goes_with_its_users(emulated):
    pieces = [make_copy(CAST, [256], [4], [2], src=1024 * i, dst=512 * i) for i in range(6)]
    with delta_emulation.installed():
        ends = Ends(pieces, 6144, 3072, source=emulated, baseline=emulated)
        before = emulated.device.calls.copy()
        assert all(ends.scanner.run(0, ends.scanner.stride))
        assert ends.scanner.stride == 6
        assert emulated.device.calls - before == {"scan": 1, "copy": 2}
        assert Baseline([], emulated.device).scanner([], emulated.device).run(0, 0) == []
    del ends
    gc.collect()
    assert not emulated.device.mappings


def instructions(capability, dtypes):
    """Those that reach memory, of the scan of these dtypes, or with none of the patch."""
    from tests.gpu.compile_kernel import compiled

    if dtypes:
        asm = compiled(capability, kernel.scan, 8, table.settings(tuple(map(DTYPES.index, dtypes))))
    else:
        asm = compiled(capability, kernel.patch, 3, table.PATCH_SETTINGS)
    return set(re.findall(r"\b(?:(?:ld|st)\.(?:global|local)|atom\.|bar\.)[.\w]*|\S*\.ftz\S*", asm["ptx"]))


def test_the_scan_compiles_to_whole_vectors():
    found = instructions(90, CAST)
    assert {"ld.global.v4.b32", "st.global.v4.b32"} <= found
    assert not found & {"ld.global.b16", "ld.global.b32"}
    assert not any("ftz" in each or "local" in each for each in found)


def test_the_patch_compiles_with_loads_that_see_its_own_stores():
    found = instructions(80, None)
    assert "bar.sync" in found
    assert not any(".nc" in each or "local" in each for each in found)

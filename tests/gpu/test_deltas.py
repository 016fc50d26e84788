"""Deltas on a GPU, against those of the CPU."""

import gc
import random
import re
import subprocess

import numpy as np
import pytest
import torch

from tests._native.test_deltas import REFUSALS, box
from tests._native.test_kernels import itemsize, make_copy
from tests.gpu.rigs import Real
from tests.patches import BLOCK_BYTES, GUARD, HOST, PLAIN, Ends, flat, random_pieces, region
from weightsync._native import deltas as native
from weightsync._native.copies import DTYPES
from weightsync.deltas import Baseline, Patcher, Voucher
from weightsync.deltas.device import codes, ferry, kernel, patcher, scanner, table
from weightsync.engine import DeviceMemory, Segments
from weightsync.engine.device.program import Program
from weightsync.errors import TransportError

CAST = "float32", "bfloat16"
SLOW = pytest.mark.slow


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
    assert_same_patches(layout, [0.004, 0.0002], source=gpu, baseline=gpu, receiver=gpu)


def assert_same_coding(gpu, dtype, changes):
    """`changes` has one for each word. They must not go dense."""
    layout = flat((dtype, dtype), len(changes))
    ends, reference = Ends(*layout, source=gpu, baseline=gpu, receiver=gpu), Ends(*layout)
    for each in (ends, reference):
        words = each.values.view(f"u{itemsize(dtype)}")
        words += changes.astype(words.dtype)
    [patches] = ends.sync(in_place=True)
    assert patches
    assert [patches] == reference.scan()


def placed(words, places, changes):
    result = np.zeros(words, np.int64)
    result[places] = changes
    return result


def drawn(words, fraction, magnitudes):
    rng = np.random.default_rng(0)
    return (rng.random(words) < fraction) * rng.choice([-1, 1], words) * rng.choice(magnitudes, words)


CODINGS = {
    "one unit, over several steps and windows": ("bfloat16", drawn(8192, 0.04, [1])),
    "a few larger, as from AdamW": ("bfloat16", drawn(8192, 0.04, [1] * 20 + [2, 2, 3, 5, 90, 20_000])),
    "magnitudes that outlast the gaps' window": ("bfloat16", drawn(600, 0.3, [9, 17, 300])),
    "every word": ("uint8", drawn(600, 1, [1, 1, 2])),
    "a window with no change": ("uint8", placed(2000, [*range(700), 1999], -1)),
    "the last word alone": ("uint8", placed(BLOCK_BYTES, -1, -128)),
    "the largest among the smallest": ("int64", placed(99, range(12), [-(2**63), 2**63 - 1, *[1] * 10])),
    "the largest alone": ("int64", placed(99, [0, 98], [-(2**63), 2**63 - 1])),
    "just below powers of two": ("int64", placed(99, range(4), [2**24, 2**25, -(2**54), 2**62])),
    "a head of three bytes": pytest.param("uint8", drawn(8300, 1, [1]), marks=SLOW),
}


@pytest.mark.parametrize(("dtype", "changes"), CODINGS.values(), ids=CODINGS)
def test_changes_are_coded_as_on_the_host(gpu, dtype, changes):
    assert_same_coding(gpu, dtype, changes)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", ["uint8", "bfloat16", "float32", "int64"])
@pytest.mark.parametrize("fraction", [0.0001, 0.01, 0.3, 1])
def test_thousands_of_programs_at_once_agree_with_the_host(dtype, fraction):
    """For races, which the interpreter cannot have."""
    with Real().installed() as rig:
        for magnitudes in ([1], [1] * 20 + [2, 3, 100]):
            assert_same_coding(rig, dtype, drawn((48 << 20) // itemsize(dtype) + 5, fraction, magnitudes))


def outcome(rig, memory, patch):
    """Its refusal, and the memory afterwards. That has two segments, with guards around them."""
    memory = rig.put(memory)
    rig.finish()
    segments = Segments(
        np.array([16, 80]), np.array([64, 64]), memory.data_ptr() + np.array([128, 32]), memory, device=rig.device
    )
    try:
        Patcher(segments, segments).apply([patch])
    except TransportError as error:
        return str(error), rig.get(memory)
    return None, rig.get(memory)


def assert_same_outcome(gpu, patch):
    guards = torch.full((256,), GUARD, dtype=torch.uint8)
    (refusal, memory), (expected_refusal, expected) = outcome(gpu, guards, patch), outcome(HOST, guards, patch)
    assert refusal == expected_refusal
    if "digest" in refusal:
        assert torch.equal(memory, expected)
    memory[32:96] = memory[128:192] = GUARD
    assert torch.equal(memory, guards)
    return refusal


def test_the_refusals_are_the_host_s(gpu):
    for patch, reason in REFUSALS.values():
        assert reason in assert_same_outcome(gpu, patch)


@SLOW
def test_noise_that_reaches_the_kernel_stays_within_its_box(gpu):
    """fuzz_patches.c tries the host's checks. These blocks pass them, and fill a segment to its last byte."""
    rng, refusals = random.Random(150), []
    stretches, room = np.array([[16, 64, 0, 0]]), np.zeros(native.MAX_LIST_BYTES, np.uint8)
    while len(refusals) < 100:
        kind, head = rng.randrange(4), bytes([rng.randrange(2, 12)])
        noise = bytes(
            rng.getrandbits(8) & rng.choice([255, rng.getrandbits(8), 0]) for _ in range(rng.randrange(1, 14))
        )
        patch = box(kind, axes=[(64 >> kind, 1 << kind)], body=head + noise)
        try:
            native.Agenda(room.copy(), room).add(stretches, patch)
        except native.Refused:
            continue
        refusals.append(assert_same_outcome(gpu, patch))
    assert len(set(refusals)) == 2, "both a change past the end, and a wrong digest"


@SLOW
def test_boxes_of_any_order_and_alignment_in_several_batches(gpu, monkeypatch):
    monkeypatch.setattr(scanner, "BATCH_BYTES", 8000)
    layout = random_pieces(random.Random(3), 7, [1, 100, 600])
    ends = assert_same_patches(layout, [0.01, 0.01], source=gpu, baseline=gpu, receiver=gpu)
    target = gpu.put(torch.full((ends.region_bytes,), GUARD, dtype=torch.uint8))
    dense = np.concatenate([ends.baseline.dense(index) for index in range(7)])
    Program(gpu.device, dense).run(gpu.device.current_stream(), dst_base=target.data_ptr())
    assert torch.equal(gpu.get(target), ends.expected())


def test_strided_rows_of_vectors_need_no_stage_and_noise_goes_dense(gpu):
    rows = make_copy(CAST, [3, 5, 64], [2000, 272, 4], [800, 144, 2])
    ends = assert_same_patches(([rows], 6000, 2400), [0.01, 0], source=gpu, baseline=gpu, receiver=gpu)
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
    ends = Ends(pieces, 6144, 3072, source=emulated, baseline=emulated)
    before = emulated.device.calls.copy()
    assert all(ends.scanner.run(0, ends.scanner.stride))
    assert ends.scanner.stride == 6
    assert emulated.device.calls - before == {"scan": 1, "encode": 1, "copy": 2}
    assert Baseline([], emulated.device).scanner([], emulated.device).run(0, 0) == []
    del ends
    gc.collect()
    assert not emulated.device.mappings


def instructions(folder, capability, function, arguments, settings):
    """Those that reach memory. It requires that no register spills, which only the assembler knows."""
    from triton import knobs

    from tests.gpu.compile_kernel import compiled

    asm = compiled(capability, function, arguments, settings)
    (folder / "cubin").write_bytes(asm["cubin"])
    assert " STACK:0 " in subprocess.check_output(
        [knobs.nvidia.cuobjdump.path, "-res-usage", folder / "cubin"], text=True
    )
    return re.findall(r"\b(?:(?:ld|st)\.global|atom\.|bar\.)[.\w]*|\S*\.ftz\S*", asm["ptx"])


def test_the_scan_compiles_to_whole_vectors(tmp_path):
    found = set(instructions(tmp_path, 90, kernel.scan, 9, table.settings(tuple(map(DTYPES.index, CAST)))))
    assert {"ld.global.v4.b32", "st.global.v4.b32"} <= found
    assert not found & {"ld.global.b16", "ld.global.b32"}
    assert not any("ftz" in each for each in found)


@pytest.mark.parametrize("capability", [90, pytest.param(80, marks=SLOW)])
def test_the_coder_compiles_with_a_barrier_between_clearing_and_setting(tmp_path, capability):
    found = instructions(tmp_path, capability, codes.encode, 4, table.ENCODE_SETTINGS)
    first_or = next(at for at, each in enumerate(found) if ".or." in each)
    assert found[first_or - 2 : first_or] == ["st.global.b64", "bar.sync"]


@pytest.mark.parametrize("capability", [90, pytest.param(80, marks=SLOW)])
def test_the_patch_compiles_with_loads_that_see_its_own_stores(tmp_path, capability):
    found = instructions(tmp_path, capability, kernel.patch, 3, table.PATCH_SETTINGS)
    assert "bar.sync" in found
    assert not any(".nc" in each for each in found)

"""The engine's operations, from and to a GPU."""

import gc
import random
import threading
import weakref
from pathlib import Path

import numpy as np
import pytest
import torch

from tests._native.test_kernels import make_copy
from tests.channels import eventually
from tests.gpu.rigs import PATIENCE_S
from tests.gpu.test_kernel import GUARD, noise, on_the_cpu, random_copies
from tests.transports import on_each, require
from weightsync import TransportError
from weightsync.engine import DeviceMemory, Engine, Pages, Segments, SharedMemory, scatter
from weightsync.engine.device import cargo, ring

transport = on_each("shm", "tcp", "efa-shuffled-rails")

SLOT_BYTES = 16 << 10


class Ends:
    def __init__(self, gpu, source, target):
        self.gpu, self.source, self.target = gpu, source, target

    def region(self, kind, nbytes):
        """Guarded memory at the target, and a link to it."""
        guards = torch.full((nbytes,), GUARD, dtype=torch.uint8)
        if kind == "host":
            memory = SharedMemory(nbytes)
            tensor = torch.frombuffer(memory.mapping, dtype=torch.uint8).copy_(guards)
        elif kind == "device":
            memory = DeviceMemory(nbytes, self.gpu.device)
            tensor = memory.tensor
            assert not self.gpu.get(tensor).any()
            self.gpu.assign(tensor, self.gpu.put(guards))
        else:
            memory = tensor = self.gpu.put(guards)
        self.last_region = self.target.register(memory)
        return tensor, self.source.connect(self.last_region.descriptor)

    def landed(self, tensor, imm, count=1):
        self.target.counter.wait(imm, count, timeout=PATIENCE_S)
        return self.gpu.peek(tensor)


def descriptors():
    gc.collect()
    return len(list(Path("/proc/self/fd").iterdir()))


def open_ends(gpu, transport, monkeypatch):
    monkeypatch.setattr(cargo, "MAPPED_CHUNK_BYTES", 4 * SLOT_BYTES)
    with Engine(transport, ring_bytes=ring.SLOTS * SLOT_BYTES) as source, Engine(transport) as target:
        yield Ends(gpu, source, target)
    assert not any(thread.name == "weightsync-gpu" for thread in threading.enumerate())


@pytest.fixture
def ends(gpu, transport, monkeypatch):
    yield from open_ends(gpu, transport, monkeypatch)


@pytest.fixture
def emulated_ends(emulated, transport, monkeypatch):
    yield from open_ends(emulated, transport, monkeypatch)


def guarded(payload, before, after):
    return torch.nn.functional.pad(payload, (before, after), value=GUARD)


@pytest.mark.parametrize("kind", ["host", "device", "tensor"])
def test_a_write_follows_the_stream_counts_once_and_changes_only_its_own_bytes(ends, kind):
    gpu, most = ends.gpu, 9 * SLOT_BYTES + 5
    tensor, link = ends.region(kind, most + 16)
    source = gpu.put(torch.zeros(most + 1, dtype=torch.uint8))
    for nbytes in (0, 1, SLOT_BYTES + 1, most):
        gpu.assign(source[1:][:nbytes], gpu.put(payload := noise(nbytes, nbytes)))
        link.write(source[1:][:nbytes], 3, imm=1).result(PATIENCE_S)
        assert torch.equal(ends.landed(tensor, 1), guarded(payload, 3, most + 13 - nbytes))
    link.cancel().result(PATIENCE_S)
    assert ends.target.counter.arrived(1) == 0


@pytest.mark.parametrize(("kind", "from_gpu"), [("host", 1), ("device", 1), ("device", 0), ("tensor", 0)])
def test_a_batch_of_strided_casts_is_replayed(ends, kind, from_gpu):
    pairs = [("float32", "bfloat16"), ("int16", "int16")]
    copies, source_bytes, target_bytes = random_copies(random.Random(2), 8 if from_gpu else 200, pairs)
    tensor, link = ends.region(kind, target_bytes)
    source = ends.gpu.put(noise(source_bytes)) if from_gpu else noise(source_bytes)
    absolute = copies.copy()
    absolute["src"] += source.data_ptr()
    batch = link.prepare(absolute, owner=source, device=ends.gpu.device if from_gpu else None)
    for seed in (1, 2):
        values = noise(source_bytes, seed)
        ends.gpu.assign(source, ends.gpu.put(values)) if from_gpu else source.copy_(values)
        batch.submit(imm=seed).result(PATIENCE_S)
        assert torch.equal(ends.landed(tensor, seed), on_the_cpu(copies, values, target_bytes))


@pytest.mark.parametrize("is_pinned", [False, True])
def test_pages_and_scatter(ends, is_pinned):
    pages, source = noise(12 * 4096).view(12, 4096), ends.gpu.put(noise(12 * 4096))
    if is_pinned:
        ends.source.pin(source)
    (first, one), (second, other) = ends.region("device", 8 * 4096), ends.region("tensor", 100)
    one.write_pages(source, 4096, Pages([11, 0, 5, 6, 2], 4096), Pages([1, 7, 3, 4, 0], 4096), imm=1)
    expected = torch.full((8, 4096), GUARD, dtype=torch.uint8)
    expected[[1, 7, 3, 4, 0]] = pages[[11, 0, 5, 6, 2]]
    assert torch.equal(ends.landed(first, 1), expected.flatten())

    scatter([(one, source[7:17], 0), (other, source[:90], 4), (other, pages[1, :2], 0)], imm=2).result(PATIENCE_S)
    assert torch.equal(ends.landed(first, 2, 3)[:10], pages[0, 7:17])
    assert torch.equal(ends.gpu.peek(second)[2:], guarded(pages[0, :90], 2, 6))
    assert torch.equal(ends.gpu.peek(second)[:2], pages[1, :2])


def test_segments_of_a_gpu_are_one_region(ends):
    tensors = [ends.gpu.put(torch.zeros(nbytes, dtype=torch.uint8)) for nbytes in (50, 70)]
    pointers = np.array([tensor.data_ptr() for tensor in tensors])
    segments = Segments(np.array([0, 64]), np.array([50, 70]), pointers, tensors, device=ends.gpu.device)
    region = ends.target.register(segments)
    link = ends.source.connect(region.descriptor)
    scatter([(link, ends.gpu.put(noise(50)), 0), (link, noise(70, 1), 64)], imm=1)
    assert torch.equal(ends.landed(tensors[0], 1, 2), noise(50))
    assert torch.equal(ends.gpu.peek(tensors[1]), noise(70, 1))


def test_bad_writes_are_refused_before_anything_starts(ends):
    _, link = ends.region("device", 64)
    source = ends.gpu.put(noise(64))
    with pytest.raises(ValueError, match="64 bytes at offset 1 leaves the region"):
        link.write(source, 1)
    with pytest.raises(ValueError, match="leaves the source"):
        link.write_pages(source, 32, Pages([2], 32), Pages([0], 32))
    with pytest.raises(ValueError, match="must be contiguous"):
        link.write(source[::2])
    freed = ends.gpu.put(noise(64))
    freed.untyped_storage().resize_(0)
    with pytest.raises(ValueError, match="has no memory"):
        link.write(freed)
    with pytest.raises(ValueError, match="32 bits"):
        link.write(source, imm=-1)
    with pytest.raises(TypeError):
        link.write("text")
    link.close()
    with pytest.raises(TransportError, match="closed here"):
        link.write(source)


def test_a_write_that_waits_for_the_stream_blocks_nobody_keeps_its_source_and_can_be_cancelled(ends):
    (tensor, link), (_, closed) = ends.region("device", 64), ends.region("device", 64)
    link.write(ends.gpu.put(noise(1)), 63).result(PATIENCE_S)
    source, other = ends.gpu.put(noise(16)), ends.gpu.put(noise(16, 1))
    storage = weakref.ref(source.untyped_storage())
    with ends.gpu.held():
        cancelled, kept = link.write(other, 0, imm=1), link.write(source, 16, imm=2)
        lost = closed.write(other, imm=1)
        del source
        link.cancel(1).result(PATIENCE_S)
        closed.close()
        with pytest.raises(TransportError, match="cancelled"):
            cancelled.result(0)
        with pytest.raises(TransportError, match="closed here"):
            lost.result(PATIENCE_S)
        assert not kept.done()
        assert storage() is not None
    kept.result(PATIENCE_S)
    assert torch.equal(ends.landed(tensor, 2)[:63], guarded(noise(16), 16, 31))
    assert ends.target.counter.arrived(1) == 0
    link.write(other).result(PATIENCE_S)
    eventually(lambda: storage() is None)


@pytest.mark.parametrize("kind", ["device", "tensor"])
def test_nothing_lands_after_a_cancel_in_the_middle_of_a_write(ends, kind):
    nbytes = 256 * SLOT_BYTES
    tensor, link = ends.region(kind, nbytes)
    link.write(b"", imm=9).result(PATIENCE_S)
    steps = link.steps
    written = link.write(ends.gpu.put(torch.zeros(nbytes, dtype=torch.uint8)), imm=1)
    while link.steps < steps + 3 and not written.done():
        pass
    link.cancel(1).result(PATIENCE_S)
    then = ends.gpu.peek(tensor)
    assert ends.target.counter.arrived(1) == (written.exception(PATIENCE_S) is None)
    link.write(ends.gpu.put(then[:1]), imm=2)
    assert torch.equal(ends.landed(tensor, 2), then)


def test_a_closed_region_fails_the_writes_to_it(ends):
    _, link = ends.region("device", 64)
    source = ends.gpu.put(noise(64))
    link.write(source).result(PATIENCE_S)
    ends.last_region.close()
    eventually(lambda: link.write(source, imm=1).exception(PATIENCE_S))
    assert ends.target.counter.arrived(1) == 0


# ---- Which way a write takes, which only the emulation can tell ----


def calls_for(ends, link, tensor, source):
    ends.gpu.device.calls.clear()
    link.write(source, imm=1).result(PATIENCE_S)
    assert torch.equal(ends.landed(tensor, 1), source)
    return set(ends.gpu.device.calls)


@pytest.mark.parametrize("is_open", [True, False])
def test_each_transport_takes_the_shortest_way_that_is_open(emulated_ends, transport, is_open):
    ends, device = emulated_ends, emulated_ends.gpu.device
    device.is_reachable = device.can_map = is_open
    tensor, link = ends.region("device", SLOT_BYTES)
    first = calls_for(ends, link, tensor, ends.gpu.put(noise(SLOT_BYTES)))
    is_direct = is_open and transport != "tcp"
    assert ("pinned" not in first) == is_direct == (not device.driver.calls["cuMemcpyHtoDAsync_v2"])
    assert device.driver.calls["cuFlushGPUDirectRDMAWrites"]
    assert calls_for(ends, link, tensor, ends.gpu.put(noise(SLOT_BYTES, 1))) == {"copy"}
    with ends.source.pin(source := ends.gpu.put(noise(SLOT_BYTES, 2))):
        assert calls_for(ends, link, tensor, source) == (set() if is_direct and transport == "efa" else {"copy"})


def test_a_pin_that_is_closed_outlasts_the_write_that_reads_through_it(emulated_ends):
    ends = emulated_ends
    tensor, link = ends.region("device", 4 << 20)
    link.write(b"").result(PATIENCE_S)
    steps, pin = link.steps, ends.source.pin(source := ends.gpu.put(noise(4 << 20)))
    written = link.write(source, imm=1)
    while link.steps == steps and not written.done():
        pass
    pin.close()
    assert torch.equal(ends.landed(tensor, 1), source)
    written.result(PATIENCE_S)
    assert pin._pinned not in ends.source._core.open


def test_a_replay_plans_allocates_and_registers_nothing(emulated_ends):
    ends = emulated_ends
    _, link = ends.region("device", 4096)
    source = ends.gpu.put(torch.ones(2048))
    copy = make_copy(("float32", "bfloat16"), [2048], [4], [2], src=source.data_ptr())
    batch = link.prepare(copy, device=ends.gpu.device)
    batch.submit().result(PATIENCE_S)
    ends.gpu.device.calls.clear()
    batch.submit().result(PATIENCE_S)
    assert ends.gpu.device.calls == {"launch": 1}


def test_a_failed_gpu_fails_the_write_and_the_count(emulated_ends):
    ends, device = emulated_ends, emulated_ends.gpu.device
    device.is_reachable = False
    _, link = ends.region("tensor", 64)
    device.has_failed = True
    with pytest.raises(TransportError, match="the GPU has failed"):
        link.write(ends.gpu.put(noise(64))).result(PATIENCE_S)
    for imm, call in enumerate(["cuMemcpyHtoDAsync_v2", "cuStreamSynchronize", "cuFlushGPUDirectRDMAWrites"]):
        device.driver.failing = {call}
        link.write(bytes(64), imm=imm)
        with pytest.raises(TransportError, match="is void"):
            ends.target.counter.wait(imm, timeout=PATIENCE_S)


def test_stalled_links_do_not_starve_another(emulated):
    """Their region's engine is stuck in a call of the driver."""
    stuck, source = type(emulated.device)(), emulated.put(noise(64 * SLOT_BYTES))
    released = threading.Event()
    stuck.driver.before_a_call = lambda: released.wait(PATIENCE_S)
    with Engine("shm", ring_bytes=ring.SLOTS * SLOT_BYTES) as engine, Engine("shm") as slow, Engine("shm") as fast:
        try:
            region = slow.register(stuck.adopt(torch.zeros_like(source)))
            links = [engine.connect(region.descriptor) for _ in range(ring.SLOTS + 2)]
            released.set()
            scatter((link, source[:1], 0) for link in links).result(PATIENCE_S)
            released.clear()
            stalled = [link.write(source) for link in links]
            eventually(lambda: all(link._feeds[emulated.device].held for link in links))
            target = torch.zeros_like(source)
            engine.connect(fast.register(target).descriptor).write(source, imm=1)
            fast.counter.wait(1, timeout=PATIENCE_S)
            assert torch.equal(target, source)
            assert not any(each.done() for each in stalled)
            assert emulated.device.calls["pinned"] <= len(links) + ring.SLOTS // 2 + 1
            for link in links:
                link.close()
        finally:
            released.set()


def test_a_ring_that_cannot_grow_makes_do(emulated_ends, monkeypatch):
    def no_memory(_nbytes):
        raise TransportError("no memory just now")

    ends, source = emulated_ends, emulated_ends.gpu.put(noise(5 * SLOT_BYTES))
    tensor, link = ends.region("tensor", source.nbytes)
    link.write(source[:1]).result(PATIENCE_S)
    monkeypatch.setattr(ends.gpu.device, "allocate", no_memory)
    monkeypatch.setattr(ends.gpu.device, "pinned", no_memory)
    link.write(source, imm=1)
    assert torch.equal(ends.landed(tensor, 1), source)


def test_a_writer_lets_go_of_device_memory_whose_region_is_closed(emulated):
    before = descriptors()
    with Engine(require("shm")) as source, Engine("shm") as target:
        with target.register(DeviceMemory(64, emulated.device)) as region:
            link = source.connect(region.descriptor)
            link.write(emulated.put(noise(64))).result(PATIENCE_S)
            assert len(emulated.device.mappings) == 2
        eventually(lambda: not emulated.device.mappings)
    assert descriptors() <= before

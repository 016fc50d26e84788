"""As much of the layer that is CUDA's alone as can be checked without a GPU."""

import ctypes
import mmap
import os
import subprocess
import sys
from contextlib import nullcontext
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest
import torch
import triton

from tests._native.test_kernels import make_copy
from weightsync import TransportError
from weightsync.engine import DeviceMemory, Engine, gpus
from weightsync.engine.memory import fd_of

ROOT = Path(__file__).parents[2]


def test_the_engine_imports_nothing_of_cuda_until_it_is_needed():
    code = (
        "import sys; from weightsync.engine import Engine, DeviceMemory; Engine('shm').close();"
        "print([name for name in sys.modules if name.startswith(('torch', 'triton', 'cuda', 'weightsync.engine.dev'))])"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "[]\n"


def test_a_missing_extra_is_named(monkeypatch):
    monkeypatch.delitem(sys.modules, "weightsync.engine.device.cuda", raising=False)
    monkeypatch.delattr("weightsync.engine.device.cuda", raising=False)
    monkeypatch.setitem(sys.modules, "cuda.bindings", None)
    with pytest.raises(TransportError, match=r"needs cuda.bindings.*weightsync\[cuda\]"):
        DeviceMemory(1)


def test_a_device_that_is_no_gpu_is_refused():
    with pytest.raises(ValueError, match="must be a GPU"):
        DeviceMemory(1, "cpu")


@pytest.mark.parametrize("pair", ["float32-bfloat16", "int16-int16"])
@pytest.mark.parametrize("capability", [80, 90])
def test_the_kernel_compiles_with_128_bit_loads_and_stores(capability, pair):
    from tests.gpu.compile_kernel import accesses

    found = accesses(capability, pair.split("-"))
    assert {"ld.global.v4.b32", "st.global.v4.b32"} <= found
    assert not any("shared" in each or "local" in each or "ftz" in each for each in found)


def test_the_driver_gets_the_arguments_that_its_header_asks_for(tmp_path):
    headers = [Path(triton.__file__).parent / "backends/nvidia/include", ROOT / "_native/src"]
    flags = ["-shared", "-fPIC", "-D_GNU_SOURCE", "-Wl,-soname,libcuda.so.1", *(f"-I{each}" for each in headers)]
    subprocess.run(
        ["cc", *flags, "-o", tmp_path / "libcuda.so.1", ROOT / "tests/gpu/stub_libcuda.c", "-ldl"], check=True
    )
    code = f"import ctypes; stub = ctypes.CDLL('{tmp_path}/libcuda.so.1'); import {__name__} as t; t.drive(stub)"
    subprocess.run([sys.executable, "-c", code], cwd=ROOT, check=True)


def drive(stub):
    """In a process whose driver is the stub. Of torch's CUDA side, only streams and pinned memory are needed."""
    from weightsync.engine.device import block_kernel, block_stream, cuda

    def stream(handle, _device=None):
        return SimpleNamespace(cuda_stream=handle, record_event=lambda: SimpleNamespace(query=lambda: True))

    torch.cuda.ExternalStream, torch.cuda.current_stream = stream, lambda _: stream(0)
    torch.cuda.device = torch.cuda.stream = nullcontext
    cuda.CudaDevice.pinned = lambda _, nbytes: torch.empty(nbytes, dtype=torch.uint8)
    cuda.HOOK_BYTES = 1024
    device = cuda.CudaDevice(0)
    assert device.pci_address == "0000:3B:00.0"
    capturing = mock.patch.object(torch.cuda, "current_stream", lambda _: stream(1))
    with capturing, pytest.raises(TransportError, match="cannot be captured"):
        gpus.Mark(device)
    with pytest.raises(TransportError, match=r"cannot get 2,097,152 MiB.*CUDA_ERROR_OUT_OF_MEMORY"):
        DeviceMemory(2 << 40, device)
    no_headers = mock.patch.object(cuda.kernel.move, "run", side_effect=subprocess.CalledProcessError(1, "gcc"))
    with no_headers, pytest.raises(TransportError, match=r"gcc.*Python's headers"):
        device.launch(device.stream, None, 1, (), {})
    no_headers = mock.patch.object(block_kernel.quantise, "run", side_effect=subprocess.CalledProcessError(1, "gcc"))
    with no_headers, pytest.raises(TransportError, match=r"gcc.*Python's headers"):
        block_stream.of(device).launch(None, 1, (), {"ROWS": 1, "COLUMNS": 1, "IN_VECTORS": 0})
    assert block_stream.of(device).stream is not device.stream

    descriptors = len(os.listdir("/proc/self/fd"))  # noqa: PTH208
    drive_memory(device, stub)
    assert len(os.listdir("/proc/self/fd")) == descriptors  # noqa: PTH208
    stub.thread_is_as_it_was.restype = ctypes.c_bool
    assert stub.thread_is_as_it_was()


def drive_memory(device, stub):
    source, target = DeviceMemory(5000, device), DeviceMemory(5000, device)
    values, landed = (np.ctypeslib.as_array((ctypes.c_uint8 * 5000).from_address(m.pointer)) for m in (source, target))
    assert not landed.any()
    assert not os.get_inheritable(fd_of(target))
    values[:] = np.arange(5000) % 251

    stretch = device.expose(target.pointer + mmap.PAGESIZE - 1, 2)
    assert (os.fstat(stretch.dmabuf).st_size, stretch.dmabuf_offset) == (2 * mmap.PAGESIZE, mmap.PAGESIZE - 1)
    os.close(stretch.dmabuf)

    with Engine("shm") as engine, mock.patch.object(device, "pinned", wraps=device.pinned) as pinned:
        link = engine.connect(engine.register(target).descriptor)
        pinned.reset_mock()
        link.write(source, imm=1)
        engine.counter.wait(1, timeout=60)
        assert np.array_equal(landed, values)
        assert not pinned.called  # It was mapped.

        rows = np.full((50, 40), 255, np.uint8)
        link.prepare(make_copy(("uint8", "uint8"), [50, 40], [40, 1], [100, 1], src=rows.ctypes.data)).submit(imm=1)
        engine.counter.wait(1, timeout=60)
    values.reshape(50, 100)[:, :40] = rows
    assert np.array_equal(landed, values)
    assert ctypes.c_int.in_dll(stub, "flushes").value
    assert ctypes.c_int.in_dll(stub, "synced_pointers").value


@pytest.mark.gpu
def test_the_callers_device_stays_current_and_gets_no_context():
    code = (
        "import torch; from weightsync.doctor import gpu; last = torch.cuda.device_count() - 1;"
        "gpu.write('shm', last); assert torch.cuda.current_device() == 0;"
        "assert not last or not torch._C._cuda_hasPrimaryContext(0)"
    )
    subprocess.run([sys.executable, "-c", code], check=True)

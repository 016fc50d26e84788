"""A `gpus.Device` on the CPU. Its memory is the host's, and its kernels run under Triton's interpreter.

Its streams are as lazy as they may be: work runs only once somebody has waited for it. So a missing wait shows, as
bytes that are stale.
"""

import ctypes
import functools
import importlib.util
import mmap
import os
import threading
from collections import Counter, deque
from ctypes import CFUNCTYPE, POINTER, c_int, c_size_t, c_uint64, c_void_p
from unittest import mock

import numpy as np
import torch

from weightsync._native.device import ENTRY_POINTS, Hook
from weightsync.engine.memory import Stretch
from weightsync.errors import TransportError

HOOK_BYTES = 16 << 10  # Small, so that the halves take turns.

_lock = threading.RLock()  # The interpreter patches Triton while it runs.


@functools.cache
def interpreted(name):
    """A copy of the module as under TRITON_INTERPRET=1. The variable itself would also bind a real GPU's tests."""
    from triton import JITFunction, knobs

    spec = importlib.util.find_spec(name)
    module = importlib.util.module_from_spec(spec)
    importlib.import_module(name)  # Not within the scope, which would bind what it imports for good.
    with knobs.runtime.scope():
        knobs.runtime.interpret = True
        spec.loader.exec_module(module)
    for key, value in vars(module).items():
        if isinstance(value, JITFunction):
            setattr(module, key, as_interpreted(value))
    return module


def as_interpreted(function):
    return getattr(interpreted(function.fn.__module__), function.fn.__name__)


class Stream:
    def __init__(self):
        self.work, self.ended = deque(), 0
        self.held_at = None
        """No work from this position on runs."""

    @property
    def position(self):
        with _lock:
            return self.ended + len(self.work)

    def put(self, call, *addresses):
        with _lock:
            self.work.append((call, addresses))

    def run_to(self, position):
        """Returns whether it got there."""
        with _lock:
            while self.ended < position and self.ended != self.held_at:
                self.work.popleft()[0]()
                self.ended += 1
            return self.ended >= position


class Event:
    def __init__(self, stream):
        self.stream, self.position, self.was_asked = stream, stream.position, False


class BlockStream:
    """Stands in for `block_stream.BlockStream`."""

    def __init__(self, device):
        self.stream, self._device = Stream(), device

    def run(self, kernel, programs, first, arguments, settings):
        import triton.language as tl

        reductions = {  # Triton's own were defined for the compiler.
            "sum": lambda block, axis: tl.reduce(block, axis, tl.standard._sum_combine),
            "max": lambda block, axis=None: tl.reduce(block, axis, tl.standard._elementwise_max),
            "cumsum": lambda block, axis: tl.associative_scan(block, axis, tl.standard._sum_combine),
        }

        def run():
            with np.errstate(all="ignore"), mock.patch.multiple(tl, **reductions):
                as_interpreted(kernel)[(programs,)](first, *arguments, **settings)

        if programs:
            self._device.calls[kernel.fn.__name__] += 1
            self.stream.put(run, arguments[-1])

    def launch(self, words, programs, arguments, constants):
        from weightsync.engine.device import block_kernel

        self.run(block_kernel.quantise, programs, words, arguments, constants)


class EmulatedDevice:
    pci_address = "0000:ff:1f.0"

    def __init__(self):
        self.stream, self.current = Stream(), Stream()
        self.blocks = BlockStream(self)
        self.driver = Driver()
        self.calls = Counter()
        self.mappings = {}
        self.faults = []
        self.is_reachable = self.can_map = True
        """By NICs, and by a peer's GPU."""
        self.has_failed = False

    @property
    def hook(self):
        return self.driver.hook.address

    def current_stream(self):
        return self.current

    def record(self, stream):
        return Event(stream)

    def has_passed(self, event):
        if self.has_failed:
            raise TransportError("the GPU has failed")
        was_asked, event.was_asked = event.was_asked, True
        return event.stream.run_to(event.position) if was_asked else event.stream.ended >= event.position

    def copy(self, stream, dst, src, nbytes):
        self.calls["copy"] += 1
        stream.put(functools.partial(ctypes.memmove, dst, src, nbytes), dst, src)

    def launch(self, stream, words, tiles, arguments, constants):
        def run():
            with np.errstate(all="ignore"):
                interpreted("weightsync.engine.device.kernel").move[(tiles,)](words, *arguments, **constants)

        if arguments[2]:  # Otherwise it only has the kernel compiled.
            self.calls["launch"] += 1
        stream.put(run, *arguments[3:])

    def upload(self, array):
        self.calls["upload"] += 1
        return torch.from_numpy(array.copy())

    def pinned(self, nbytes):
        self.calls["pinned"] += 1
        return torch.full((nbytes,), 0xEE, dtype=torch.uint8)

    def allocate(self, nbytes):
        self.calls["allocate"] += 1
        fd = os.memfd_create("emulated-gpu")
        os.ftruncate(fd, nbytes)
        return fd, self._map(fd, nbytes)

    def map(self, fd, nbytes):
        self.calls["map"] += 1
        if not self.can_map:
            raise TransportError("no such GPU here")
        return self._map(fd, nbytes)

    def unmap(self, pointer, nbytes):
        with _lock:
            for stream in (self.stream, self.current, self.blocks.stream, self.driver.stream):
                if any(0 <= at - pointer < nbytes for _, addresses in stream.work for at in addresses):
                    self.faults.append("memory was unmapped under a kernel")
                    stream.work.clear()
            self.mappings.pop(pointer).close()

    def wrap(self, pointer, nbytes, owner):
        memory = (ctypes.c_char * nbytes).from_address(pointer)
        memory.owner = owner
        return self.adopt(torch.frombuffer(memory, dtype=torch.uint8))

    def expose(self, pointer, nbytes):
        """An emulated NIC reaches only the host's memory, so a GPU within its reach must pass for that."""
        self.calls["expose"] += 1
        return Stretch(pointer, nbytes, on_device=not self.is_reachable)

    def adopt(self, tensor):
        tensor.untyped_storage().emulated_gpu = self
        return tensor

    def _map(self, fd, nbytes):
        mapping = mmap.mmap(fd, nbytes)
        pointer = ctypes.addressof(ctypes.c_char.from_buffer(mapping))
        self.mappings[pointer] = mapping
        return pointer


def holding(memory):
    """Stands in for `gpus.holding`."""
    storage = memory.untyped_storage() if isinstance(memory, torch.Tensor) else memory
    return getattr(storage, "emulated_gpu", None)


class _Side(ctypes.Structure):
    _fields_ = (
        *(("x_bytes", c_size_t), ("y", c_size_t), ("memory_type", c_int)),
        *(("host", c_uint64), ("device", c_uint64), ("array", c_void_p), ("pitch", c_size_t)),
    )


class _Rows(ctypes.Structure):
    _fields_ = (("src", _Side), ("dst", _Side), ("width_bytes", c_size_t), ("height", c_size_t))


class Driver:
    """The calls of libcuda.so.1 that `_native/src/device/device.c` makes. Each fails without the context."""

    def __init__(self):
        self.stream, self.calls, self.failing = Stream(), Counter(), set()
        self.before_a_call = lambda: None
        self._events, self._thread = {}, {}
        signatures = {
            "cuCtxPushCurrent_v2": (self._push, c_void_p),
            "cuCtxPopCurrent_v2": (self._pop, c_void_p),
            "cuThreadExchangeStreamCaptureMode": (lambda mode: None, POINTER(c_int)),
            "cuMemcpyHtoDAsync_v2": (self._copy, c_uint64, c_uint64, c_size_t, c_void_p),
            "cuMemcpy2DAsync_v2": (self._copy_rows, POINTER(_Rows), c_void_p),
            "cuEventRecord": (lambda event, _: self._events.update({event: self.stream.position}), c_void_p, c_void_p),
            "cuEventSynchronize": (lambda event: self.stream.run_to(self._events.get(event, 0)), c_void_p),
            "cuStreamSynchronize": (lambda _: self.stream.run_to(self.stream.position), c_void_p),
            "cuFlushGPUDirectRDMAWrites": (lambda target, scope: None, c_int, c_int),
        }
        self._functions = [self._export(name, *signatures[name]) for name in ENTRY_POINTS]
        addresses = [ctypes.cast(function, c_void_p).value for function in self._functions]
        self.hook = Hook(addresses, 1, 2, (3, 4), np.zeros(HOOK_BYTES, np.uint8), True)

    def _export(self, name, function, *types):
        def call(*arguments):
            self.before_a_call()
            self.calls[name] += 1
            if name in self.failing or not (function == self._push or self._thread.get(threading.get_ident())):
                return 1
            return int(function(*arguments) is False)

        return CFUNCTYPE(c_int, *types)(call)

    def _push(self, context):
        if threading.get_ident() in self._thread:  # An earlier call has left it there.
            return False
        self._thread[threading.get_ident()] = context
        return True

    def _pop(self, _):
        del self._thread[threading.get_ident()]

    def _copy(self, dst, src, nbytes, _):
        self.stream.put(functools.partial(ctypes.memmove, dst, src, nbytes), dst)

    def _copy_rows(self, rows, _):
        src, dst, width = rows[0].src, rows[0].dst, rows[0].width_bytes
        for row in range(rows[0].height):
            self._copy(dst.device + row * dst.pitch, src.host + row * src.pitch, width, None)
        return (src.memory_type, dst.memory_type) == (1, 2) and min(src.pitch, dst.pitch) >= width

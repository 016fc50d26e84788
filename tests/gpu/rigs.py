"""What a test does with a GPU, on an emulated one and on a real one."""

import ctypes
import functools
import gc
import threading
from contextlib import contextmanager
from unittest import mock

import torch

from tests.gpu import emulation
from weightsync.engine import gpus

PATIENCE_S = 60


class Emulated:
    def __init__(self):
        self.device = emulation.EmulatedDevice()

    @contextmanager
    def installed(self):
        with (
            mock.patch.object(gpus, "holding", emulation.holding),
            mock.patch("weightsync.rollout.kv.memory._gpu_of", emulation.holding),
            mock.patch("weightsync.engine.device.block_stream.of", lambda device: device.blocks),
        ):
            yield self
        assert not self.device.faults

    def put(self, tensor):
        """A copy on the GPU, with the same strides."""
        return self.device.adopt(tensor.clone())

    def get(self, tensor):
        """A copy on the host, after the work on the current stream."""
        self.finish()
        return self.peek(tensor)

    def peek(self, tensor):
        """A copy on the host, which waits for nothing."""
        return tensor.clone()

    def assign(self, target, source):
        """Puts a copy between two tensors of the GPU on the current stream, behind work that takes a while."""
        self.device.current.put(lambda: target.copy_(source))

    def finish(self):
        assert self.device.current.run_to(self.device.current.position)

    @contextmanager
    def held(self):
        """Meanwhile the current stream is busy: nothing that is put on it runs."""
        stream = self.device.current
        stream.held_at = stream.position
        stream.put(lambda: None)
        try:
            yield
        finally:
            stream.held_at = None


@functools.cache
def _side_stream():
    """One for all tests. Many would come to share a hardware queue with the stream that is held, and wait for it."""
    return torch.cuda.Stream()


class Real:
    """Works on the default stream, which is the current one on every thread that a test starts."""

    def __init__(self):
        self.device = gpus.named("cuda")
        self.side = _side_stream()
        torch.cuda._sleep(1)  # Loading a kernel can wait for a stream that is held.

    @contextmanager
    def installed(self):
        yield self
        torch.cuda.synchronize()

    def put(self, tensor):
        return tensor.cuda()

    def get(self, tensor):
        return tensor.cpu()

    def peek(self, tensor):
        with torch.cuda.stream(self.side):
            return tensor.cpu()

    def assign(self, target, source):
        torch.cuda._sleep(20_000_000)
        target.copy_(source)

    def finish(self):
        torch.cuda.current_stream().synchronize()

    @contextmanager
    def held(self):
        from cuda.bindings import driver

        gc.collect()  # Unmapping the memory of an earlier test could wait for the stream.
        word = torch.zeros(1, dtype=torch.int32, pin_memory=True)
        self.finish()  # It also makes the context this thread's.
        (status,) = driver.cuStreamWaitValue32(torch.cuda.current_stream().cuda_stream, word.data_ptr(), 1, 0)
        assert status == driver.CUresult.CUDA_SUCCESS

        def release():
            ctypes.c_int32.from_address(word.data_ptr()).value = 1

        rescue = threading.Timer(PATIENCE_S, release)
        rescue.start()
        try:
            yield
            assert rescue.is_alive(), "something waited for the stream that was held"
        finally:
            rescue.cancel()
            release()
            self.finish()


RIGS = {"emulated": Emulated, "cuda": Real}

"""The owner of a `ws_cuda` (src/device/device.h). `device.pyi` documents it."""

from libc.stdint cimport int64_t, uintptr_t
from libc.string cimport memcpy

from weightsync._native.copies import ITEMSIZES


cdef extern from "device/device.h":
    enum:
        WS_NUM_DTYPES

    ctypedef struct ws_cuda_driver:
        pass

    ctypedef struct ws_cuda:
        ws_cuda_driver driver
        void *context
        void *stream
        void *events[2]
        char *staging
        int64_t half_bytes
        bint flushes
        int64_t itemsizes[WS_NUM_DTYPES]

    void ws_cuda_open(ws_cuda *)


ENTRY_POINTS = (
    "cuCtxPushCurrent_v2",
    "cuCtxPopCurrent_v2",
    "cuThreadExchangeStreamCaptureMode",
    "cuMemcpyHtoDAsync_v2",
    "cuMemcpy2DAsync_v2",
    "cuEventRecord",
    "cuEventSynchronize",
    "cuStreamSynchronize",
    "cuFlushGPUDirectRDMAWrites",
)
assert len(ENTRY_POINTS) * sizeof(uintptr_t) == sizeof(ws_cuda_driver)


cdef class Hook:
    cdef ws_cuda cuda
    cdef unsigned char[::1] staging

    def __cinit__(
        self, entry_points, uintptr_t context, uintptr_t stream, events, unsigned char[::1] staging not None, bint flushes
    ):
        cdef uintptr_t address
        cdef int index
        if len(entry_points) != len(ENTRY_POINTS) or not all(entry_points):
            raise ValueError(f"a hook needs the address of each of {ENTRY_POINTS}")
        if not len(staging) or len(staging) % 32:
            raise ValueError(f"a hook's staging must be a positive multiple of 32 bytes, not {len(staging)}")
        for index, address in enumerate(entry_points):
            memcpy(<char *>&self.cuda.driver + index * sizeof(address), &address, sizeof(address))
        for index in range(WS_NUM_DTYPES):
            self.cuda.itemsizes[index] = ITEMSIZES[index]
        for index in range(2):
            self.cuda.events[index] = <void *><uintptr_t>events[index]
        self.staging = staging
        self.cuda.context, self.cuda.stream, self.cuda.flushes = <void *>context, <void *>stream, flushes
        self.cuda.staging, self.cuda.half_bytes = <char *>&staging[0], len(staging) // 2
        ws_cuda_open(&self.cuda)

    @property
    def address(self):
        return <uintptr_t>&self.cuda

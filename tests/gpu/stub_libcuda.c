/* A libcuda.so.1 with no GPU behind it, built against NVIDIA's header. It checks the arguments that reach it through
 * cuda-bindings and `_native/src/device/device.c` against the rules in that header. Its memory is the host's. */
#include <cuda.h>
#include <dlfcn.h>
#include <stdio.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include "device/device.h"

#define SAME_PLACE(ours, theirs) _Static_assert(offsetof(ws_cuda_rows, ours) == offsetof(CUDA_MEMCPY2D, theirs), #theirs)
SAME_PLACE(src.memory_type, srcMemoryType);
SAME_PLACE(src.host, srcHost);
SAME_PLACE(src.pitch, srcPitch);
SAME_PLACE(dst.memory_type, dstMemoryType);
SAME_PLACE(dst.device, dstDevice);
SAME_PLACE(dst.pitch, dstPitch);
SAME_PLACE(width_bytes, WidthInBytes);
SAME_PLACE(height, Height);

#define GRANULARITY (2 << 20)
#define CONTEXT ((CUcontext)0xC0)
#define STREAM ((CUstream)0x50)
#define EVENT ((CUevent)0xE0)
#define POSIX_FD CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR

static __thread int depth;
static __thread CUstreamCaptureMode capture_mode;
int flushes, synced_pointers;

static CUresult unless(bool is_fine) { return is_fine ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE; }
static CUresult in_context(bool is_fine) {
    return depth && capture_mode == CU_STREAM_CAPTURE_MODE_RELAXED ? unless(is_fine) : CUDA_ERROR_INVALID_CONTEXT;
}
static bool is_here(CUmemLocation location) { return location.type == CU_MEM_LOCATION_TYPE_DEVICE && !location.id; }
bool thread_is_as_it_was(void) { return !depth && capture_mode == CU_STREAM_CAPTURE_MODE_GLOBAL; }

CUresult cuGetProcAddress(const char *name, void **found, int version, cuuint64_t flags, CUdriverProcAddressQueryResult *r) {
    char versioned[128];
    void *self = dlopen("libcuda.so.1", RTLD_NOW | RTLD_NOLOAD);
    snprintf(versioned, sizeof versioned, "%s_v2", name);
    *found = dlsym(self, versioned) ?: dlsym(self, name);
    return CUDA_SUCCESS;
}

CUresult cuInit(unsigned flags) { return unless(!flags); }
CUresult cuDriverGetVersion(int *version) { return unless(*version = CUDA_VERSION); }
CUresult cuDeviceGet(CUdevice *device, int ordinal) { return unless(!(*device = ordinal)); }
CUresult cuDeviceGetPCIBusId(char *id, int length, CUdevice d) { return unless(snprintf(id, length, "0000:3B:00.0") < length); }
CUresult cuDevicePrimaryCtxRetain(CUcontext *context, CUdevice device) { return unless(*context = CONTEXT); }
CUresult cuCtxPushCurrent(CUcontext context) { return unless(context == CONTEXT && ++depth); }
CUresult cuCtxPopCurrent(CUcontext *context) { return unless(depth--); }
CUresult cuCtxGetStreamPriorityRange(int *least, int *greatest) { return in_context((*least = 0, *greatest = -5)); }

/* Everything is supported, and a NIC's writes are not ordered. */
CUresult cuDeviceGetAttribute(int *value, CUdevice_attribute attribute, CUdevice device) {
    *value = attribute != CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_WRITES_ORDERING;
    return CUDA_SUCCESS;
}

CUresult cuThreadExchangeStreamCaptureMode(CUstreamCaptureMode *mode) {
    CUstreamCaptureMode before = capture_mode;
    capture_mode = *mode, *mode = before;
    return CUDA_SUCCESS;
}

/* ---- Streams ---- */

CUresult cuStreamCreateWithPriority(CUstream *stream, unsigned flags, int priority) {
    return in_context((*stream = STREAM) && flags == CU_STREAM_NON_BLOCKING && priority == -5);
}

CUresult cuStreamIsCapturing(CUstream stream, CUstreamCaptureStatus *status) {
    *status = stream ? CU_STREAM_CAPTURE_STATUS_ACTIVE : CU_STREAM_CAPTURE_STATUS_NONE;
    return in_context(true);
}

CUresult cuStreamSynchronize(CUstream stream) { return in_context(stream == STREAM); }
CUresult cuEventCreate(CUevent *event, unsigned flags) { return in_context(*event = EVENT); }
CUresult cuEventRecord(CUevent event, CUstream stream) { return in_context(event == EVENT && stream == STREAM); }
CUresult cuEventSynchronize(CUevent event) { return in_context(event == EVENT); }

CUresult cuFlushGPUDirectRDMAWrites(CUflushGPUDirectRDMAWritesTarget target, CUflushGPUDirectRDMAWritesScope scope) {
    flushes++;
    return in_context(target == CU_FLUSH_GPU_DIRECT_RDMA_WRITES_TARGET_CURRENT_CTX &&
                      scope == CU_FLUSH_GPU_DIRECT_RDMA_WRITES_TO_OWNER);
}

CUresult cuMemsetD8Async(CUdeviceptr dst, unsigned char value, size_t nbytes, CUstream stream) {
    return in_context(memset((void *)dst, value, nbytes) && stream == STREAM);
}

CUresult cuMemcpyHtoDAsync(CUdeviceptr dst, const void *src, size_t nbytes, CUstream stream) {
    return in_context(memcpy((void *)dst, src, nbytes) && stream == STREAM);
}

CUresult cuMemcpyAsync(CUdeviceptr dst, CUdeviceptr src, size_t nbytes, CUstream stream) {
    return cuMemcpyHtoDAsync(dst, (void *)src, nbytes, stream);
}

CUresult cuMemcpy2DAsync(const CUDA_MEMCPY2D *c, CUstream stream) {
    for (size_t row = 0; row < c->Height; row++)
        memcpy((char *)c->dstDevice + row * c->dstPitch, (char *)c->srcHost + row * c->srcPitch, c->WidthInBytes);
    return in_context(c->srcMemoryType == CU_MEMORYTYPE_HOST && c->dstMemoryType == CU_MEMORYTYPE_DEVICE && stream == STREAM);
}

/* ---- Memory: a handle is a memfd ---- */

CUresult cuMemGetAllocationGranularity(size_t *nbytes, const CUmemAllocationProp *p, CUmemAllocationGranularity_flags f) {
    return unless((*nbytes = GRANULARITY) && is_here(p->location));
}

CUresult cuMemCreate(CUmemGenericAllocationHandle *handle, size_t nbytes, const CUmemAllocationProp *p, unsigned long long f) {
    if (nbytes > 1ull << 40) return CUDA_ERROR_OUT_OF_MEMORY;
    return in_context(p->type == CU_MEM_ALLOCATION_TYPE_PINNED && p->requestedHandleTypes == POSIX_FD &&
                      is_here(p->location) && p->allocFlags.gpuDirectRDMACapable && nbytes % GRANULARITY == 0 &&
                      !ftruncate(*handle = memfd_create("stub", 0), nbytes) && write(*handle, "stale", 5) == 5);
}

CUresult cuMemExportToShareableHandle(void *fd, CUmemGenericAllocationHandle handle, CUmemAllocationHandleType type,
                                      unsigned long long flags) {
    return in_context(type == POSIX_FD && (*(int *)fd = dup(handle)) >= 0);
}

CUresult cuMemImportFromShareableHandle(CUmemGenericAllocationHandle *handle, void *fd, CUmemAllocationHandleType type) {
    return in_context(type == POSIX_FD && (int)(*handle = dup((intptr_t)fd)) >= 0);
}

CUresult cuMemRelease(CUmemGenericAllocationHandle handle) { return in_context(!close(handle)); }

CUresult cuMemAddressReserve(CUdeviceptr *at, size_t nbytes, size_t alignment, CUdeviceptr hint, unsigned long long f) {
    *at = (CUdeviceptr)mmap(NULL, nbytes, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    return in_context(nbytes % GRANULARITY == 0);
}

CUresult cuMemMap(CUdeviceptr at, size_t nbytes, size_t offset, CUmemGenericAllocationHandle handle, unsigned long long f) {
    struct stat file;
    return in_context(!offset && !fstat(handle, &file) && (size_t)file.st_size == nbytes &&
                      mmap((void *)at, nbytes, PROT_NONE, MAP_SHARED | MAP_FIXED, handle, 0) != MAP_FAILED);
}

CUresult cuMemSetAccess(CUdeviceptr at, size_t nbytes, const CUmemAccessDesc *access, size_t count) {
    return in_context(count == 1 && is_here(access->location) && access->flags == CU_MEM_ACCESS_FLAGS_PROT_READWRITE &&
                      !mprotect((void *)at, nbytes, PROT_READ | PROT_WRITE));
}

CUresult cuMemUnmap(CUdeviceptr at, size_t nbytes) { return in_context(!mprotect((void *)at, nbytes, PROT_NONE)); }
CUresult cuMemAddressFree(CUdeviceptr at, size_t nbytes) { return in_context(!munmap((void *)at, nbytes)); }

CUresult cuPointerSetAttribute(const void *value, CUpointer_attribute attribute, CUdeviceptr at) {
    return in_context(attribute == CU_POINTER_ATTRIBUTE_SYNC_MEMOPS && *(int *)value == 1 && ++synced_pointers);
}

/* The descriptor is a file of the range's length. */
CUresult cuMemGetHandleForAddressRange(void *fd, CUdeviceptr at, size_t nbytes, CUmemRangeHandleType type,
                                       unsigned long long flags) {
    return in_context(type == CU_MEM_RANGE_HANDLE_TYPE_DMA_BUF_FD && (at | nbytes) % getpagesize() == 0 &&
                      !ftruncate(*(int *)fd = memfd_create("dmabuf", 0), nbytes));
}

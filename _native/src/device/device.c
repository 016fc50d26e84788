#include "device.h"

#include <errno.h>
#include <string.h>

enum { MEMORY_HOST = 1, MEMORY_DEVICE = 2, CAPTURE_RELAXED = 2, FLUSH_CURRENT_CONTEXT = 0, FLUSH_TO_OWNER = 100 };
#define MAX_PITCH INT32_MAX

/* Makes the GPU this thread's. In the relaxed mode, a call does not spoil another thread's graph capture. */
static bool enter(ws_cuda *cuda, int *mode) {
    if (cuda->driver.push_context(cuda->context)) return false;
    *mode = CAPTURE_RELAXED;
    cuda->driver.exchange_capture_mode(mode);
    return true;
}

static int leave(ws_cuda *cuda, int mode, int result) {
    cuda->driver.exchange_capture_mode(&mode);
    cuda->driver.pop_context(&(void *){NULL});
    return result ? EIO : 0;
}

/* An event that was never recorded counts as passed. */
static int turn_to_other_half(ws_cuda *cuda) {
    int result = cuda->driver.record(cuda->events[cuda->half], cuda->stream);
    if (result || (result = cuda->driver.await_event(cuda->events[!cuda->half]))) return result;
    cuda->half = !cuda->half;
    cuda->used_bytes = 0;
    return 0;
}

/* Starts the copies of elements [first, first + count), which lie at `staged`: a call for each plane, where it can. */
static int scatter(ws_cuda *cuda, const ws_copy *box, const char *staged, int64_t dst, int64_t first, int64_t count) {
    int64_t size = cuda->itemsizes[box->dst_dtype], run = 1;
    int outer = box->ndim - 1; /* the innermost dimension that is not part of a run */
    for (; outer >= 0 && (box->dst_strides[outer] == run * size || box->shape[outer] == 1); outer--)
        run *= box->shape[outer];

    int result = 0;
    for (int64_t moved; count && !result; staged += moved * size, first += moved, count -= moved) {
        int64_t at = dst + first % run * size, rows = 0, pitch = outer < 0 ? 0 : box->dst_strides[outer];
        for (int64_t dim = outer, index = first / run; dim >= 0; index /= box->shape[dim--])
            at += index % box->shape[dim] * box->dst_strides[dim];
        if (first % run == 0 && pitch >= run * size && pitch <= MAX_PITCH)
            rows = smaller(count / run, box->shape[outer] - first / run % box->shape[outer]);
        if (rows > 1) {
            ws_cuda_side from = {.memory_type = MEMORY_HOST, .host = staged, .pitch = run * size};
            ws_cuda_side to = {.memory_type = MEMORY_DEVICE, .device = at, .pitch = pitch};
            result = cuda->driver.copy_rows(&(ws_cuda_rows){from, to, run * size, rows}, cuda->stream);
            moved = rows * run;
        } else {
            moved = smaller(count, run - first % run);
            result = cuda->driver.copy(at, staged, moved * size, cuda->stream);
        }
    }
    return result;
}

static int unpack(ws_device *device, const ws_copy *box, const char *packed, int64_t dst, int64_t first, int64_t count) {
    ws_cuda *cuda = (ws_cuda *)device;
    int64_t size = cuda->itemsizes[box->dst_dtype];
    int mode, result = 0;
    if (!enter(cuda, &mode)) return EIO;
    pthread_mutex_lock(&cuda->lock);
    while (count && !result) {
        int64_t fitting = smaller(count, (cuda->half_bytes - cuda->used_bytes) / size);
        if (!fitting) {
            result = turn_to_other_half(cuda);
            continue;
        }
        char *staged = cuda->staging + cuda->half * cuda->half_bytes + cuda->used_bytes;
        memcpy(staged, packed, fitting * size);
        cuda->used_bytes += fitting * size;
        cuda->is_copying = true;
        result = scatter(cuda, box, staged, dst, first, fitting);
        packed += fitting * size, first += fitting, count -= fitting;
    }
    pthread_mutex_unlock(&cuda->lock);
    return leave(cuda, mode, result);
}

static int settle(ws_device *device) {
    ws_cuda *cuda = (ws_cuda *)device;
    int mode, result = 0;
    if (!enter(cuda, &mode)) return EIO;
    pthread_mutex_lock(&cuda->lock);
    if (cuda->is_copying && !(result = cuda->driver.await_stream(cuda->stream))) {
        cuda->is_copying = false;
        cuda->used_bytes = 0;
    }
    pthread_mutex_unlock(&cuda->lock);
    if (!result && cuda->flushes) result = cuda->driver.flush_writes(FLUSH_CURRENT_CONTEXT, FLUSH_TO_OWNER);
    return leave(cuda, mode, result);
}

void ws_cuda_open(ws_cuda *cuda) {
    cuda->device = (ws_device){unpack, settle};
    pthread_mutex_init(&cuda->lock, NULL);
}

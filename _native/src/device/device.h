/* The `ws_device` of a CUDA GPU: parcels pass through pinned host memory, one half of which fills while the other is
 * being copied. The few declarations that it needs of the driver are repeated here, so that building needs no toolkit. */
#pragma once

#include <pthread.h>

#include "engine/transport.h"

/* CUDA_MEMCPY2D */
typedef struct {
    size_t x_bytes, y;
    int memory_type;
    const void *host;
    uint64_t device;
    void *array;
    size_t pitch;
} ws_cuda_side;

typedef struct {
    ws_cuda_side src, dst;
    size_t width_bytes, height;
} ws_cuda_rows;

/* In the order of ENTRY_POINTS (device.pyx). Each gives a CUresult, which is 0 for success. */
typedef struct {
    int (*push_context)(void *context);
    int (*pop_context)(void **context);
    int (*exchange_capture_mode)(int *mode);
    int (*copy)(uint64_t dst, const void *src, size_t nbytes, void *stream);
    int (*copy_rows)(const ws_cuda_rows *rows, void *stream);
    int (*record)(void *event, void *stream);
    int (*await_event)(void *event);
    int (*await_stream)(void *stream);
    int (*flush_writes)(int target, int scope);
} ws_cuda_driver;

typedef struct {
    ws_device device;
    ws_cuda_driver driver;
    void *context, *stream, *events[2];
    char *staging;
    int64_t half_bytes; /* a multiple of every element size */
    bool flushes;       /* kernels see a NIC's writes only after a flush */
    int64_t itemsizes[WS_NUM_DTYPES];

    pthread_mutex_t lock; /* guards the rest */
    int half;
    int64_t used_bytes;
    bool is_copying;
} ws_cuda;

/* The fields between `device` and `lock` are the caller's to fill, and the rest must be zero. */
void ws_cuda_open(ws_cuda *cuda);

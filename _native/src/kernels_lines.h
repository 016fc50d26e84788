/* The loop over rows that every instruction set shares. Each supplies only the making of one cache line. */
#pragma once

#include "kernels_floats.h"
#include "kernels_rows.h"

/* Stores LINE_BYTES at `dst`, which is aligned if `store` is WS_STREAMING. */
typedef void ws_line(const char *src, char *dst, ws_store store);

/* Stores `length` elements through the cache. */
typedef void ws_part(const char *restrict src, char *restrict dst, int64_t length);

static inline void copy_part(const char *restrict src, char *restrict dst, int64_t length) { memcpy(dst, src, length); }

#define DEFINE_PART(cast, from, to)                                                                  \
    WS_INLINE void cast##_part(const char *restrict src, char *restrict dst, int64_t length) {       \
        for (int64_t i = 0; i < length; i++)                                                         \
            STORE(to, dst + i * sizeof(to), cast(LOAD(from, src + i * sizeof(from))));               \
    }

DEFINE_PART(fp32_to_bf16, uint32_t, uint16_t)
DEFINE_PART(fp32_to_fp16, uint32_t, uint16_t)
DEFINE_PART(bf16_to_fp32, uint16_t, uint32_t)
DEFINE_PART(fp16_to_fp32, uint16_t, uint32_t)

/* Constant wherever it is used, so that the compiler makes one loop for each kernel. */
typedef struct {
    ws_line *line;
    ws_part *part;
    int64_t src_size, dst_size;
} ws_steps;

WS_INLINE void move_rows(ws_steps steps, ws_rows rows, ws_store store) {
    int64_t per_line = LINE_BYTES / steps.dst_size;
    for (int64_t row = 0; row < rows.count; row++) {
        const char *src = rows.src + row * rows.src_stride;
        char *dst = rows.dst + row * rows.dst_stride;
        int64_t done = store == WS_STREAMING ? smaller(-(uintptr_t)dst % LINE_BYTES / steps.dst_size, rows.length) : 0;
        if (done) steps.part(src, dst, done);
        for (; done + per_line <= rows.length; done += per_line)
            steps.line(src + done * steps.src_size, dst + done * steps.dst_size, store);
        if (done < rows.length)
            steps.part(src + done * steps.src_size, dst + done * steps.dst_size, rows.length - done);
    }
}

WS_INLINE void run_kernel(ws_steps steps, const ws_rows *rows, ws_store store) {
    /* Elements that straddle cache lines cannot be streamed. */
    bool aligned = ((uintptr_t)rows->dst | rows->dst_stride) % steps.dst_size == 0;
    if (store == WS_STREAMING && aligned) move_rows(steps, *rows, WS_STREAMING);
    else move_rows(steps, *rows, WS_CACHED);
}

#define DEFINE_KERNEL(target, cast, src_size, dst_size)                                  \
    target static void cast##_rows(const ws_rows *rows, ws_store store) {                \
        run_kernel((ws_steps){cast##_line, cast##_part, src_size, dst_size}, rows, store); \
    }

/* Defines `ws_<name>` from the including file's `supported` and its five `_line` functions. */
#define DEFINE_KERNELS(name, target)              \
    DEFINE_KERNEL(target, copy, 1, 1)             \
    DEFINE_KERNEL(target, fp32_to_bf16, 4, 2)     \
    DEFINE_KERNEL(target, fp32_to_fp16, 4, 2)     \
    DEFINE_KERNEL(target, bf16_to_fp32, 2, 4)     \
    DEFINE_KERNEL(target, fp16_to_fp32, 2, 4)     \
    const ws_kernels ws_##name = {                \
        #name, supported, copy_rows, fp32_to_bf16_rows, fp32_to_fp16_rows, bf16_to_fp32_rows, fp16_to_fp32_rows};

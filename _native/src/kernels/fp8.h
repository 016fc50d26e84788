/* The loops over one FP8 block, for each instruction set to inline its own `quantise_line` into. */
#pragma once

#include "floats.h"
#include "rows.h"

/* Quantises LINE_BYTES elements. The scale is finite, and no element is much above 448 times it.
 *
 * A vector kernel divides without dividing: with `inverse` the rounded 1 / scale, it takes q = x * inverse, and then
 * q + (x - q * scale) * inverse in two fused steps. The tests compare that with a true division around every tie of
 * the format, for any or all of the 2^23 mantissas of the scale. */
typedef void ws_quantise_line(const char *src, char *dst, int dtype, float scale, float inverse, ws_store store);

/* Adding ROUNDER(e) to a magnitude with the exponent field e leaves its e4m3fn in the sum's low byte: the last bit is
 * worth the format's step there, and the bits above that hold the exponent. Subnormals count as MIN_EXPONENT. */
#define MIN_EXPONENT 121
#define ROUNDER(e) (((e) + 20) * (1 << 23) + ((e) - MIN_EXPONENT) * 8)

WS_INLINE int64_t size_of(int dtype) { return dtype == WS_FLOAT32 ? 4 : 2; }

WS_INLINE uint32_t load_as_fp32(const char *src, int dtype) {
    if (dtype == WS_FLOAT32) return LOAD(uint32_t, src);
    return dtype == WS_BFLOAT16 ? bf16_to_fp32(LOAD(uint16_t, src)) : fp16_to_fp32(LOAD(uint16_t, src));
}

WS_INLINE void quantise_part(const char *restrict src, char *restrict dst, int64_t count, int dtype, float scale) {
    for (int64_t i = 0; i < count; i++) {
        uint32_t quotient = bits_of(float_of(load_as_fp32(src + i * size_of(dtype), dtype)) / scale);
        dst[i] = (quotient >> 24 & 0x80) | narrow(quotient, 3, 7, 0x7e);
    }
}

/* Meanwhile it prefetches the next block, so that the arithmetic hides the wait for memory. */
WS_INLINE void quantise_as(ws_quantise_line *line, ws_rows rows, int dtype, float scale, intptr_t ahead) {
    const int64_t size = size_of(dtype), whole = rows.length & -LINE_BYTES;
    const float inverse = 1 / scale;
    for (int64_t row = 0; row < rows.count; row++) {
        const char *src = rows.src + row * rows.src_stride;
        char *dst = rows.dst + row * rows.dst_stride;
        ws_store store = (uintptr_t)dst % LINE_BYTES ? WS_CACHED : WS_STREAMING;
        for (int64_t at = 0; at < whole; at += LINE_BYTES) {
            for (int64_t nth = 0; nth < size; nth++)
                __builtin_prefetch((const char *)((intptr_t)src + ahead + at * size + nth * LINE_BYTES), 0, 2);
            line(src + at * size, dst + at, dtype, scale, inverse, store);
        }
        quantise_part(src + whole * size, dst + whole, rows.length - whole, dtype, scale);
    }
}

WS_INLINE void quantise_any(ws_quantise_line *line, const ws_rows *rows, int dtype, float scale, intptr_t ahead) {
    if (dtype == WS_FLOAT32) quantise_as(line, *rows, WS_FLOAT32, scale, ahead);
    else if (dtype == WS_BFLOAT16) quantise_as(line, *rows, WS_BFLOAT16, scale, ahead);
    else quantise_as(line, *rows, WS_FLOAT16, scale, ahead);
}

/* Magnitudes order as their bits do, with NaN on top. */
#define DEFINE_LARGEST(type, mask)                                                       \
    WS_INLINE type largest_##type(ws_rows rows) {                                        \
        enum { LANES = LINE_BYTES / sizeof(type) };                                      \
        type lanes[LANES] = {0}, largest = 0;                                            \
        const int64_t whole = rows.length & -LANES;                                      \
        for (int64_t row = 0; row < rows.count; row++) {                                 \
            const char *src = rows.src + row * rows.src_stride;                          \
            for (int64_t at = 0; at < whole; at += LANES) {                              \
                _Pragma("GCC unroll 1") for (int lane = 0; lane < LANES; lane++) {       \
                    type magnitude = LOAD(type, src + (at + lane) * sizeof(type)) & mask; \
                    lanes[lane] = magnitude > lanes[lane] ? magnitude : lanes[lane];     \
                }                                                                        \
            }                                                                            \
            for (int64_t at = whole; at < rows.length; at++) {                           \
                type magnitude = LOAD(type, src + at * sizeof(type)) & mask;             \
                largest = magnitude > largest ? magnitude : largest;                     \
            }                                                                            \
        }                                                                                \
        _Pragma("GCC unroll 1") for (int lane = 0; lane < LANES; lane++)                 \
            largest = lanes[lane] > largest ? lanes[lane] : largest;                     \
        return largest;                                                                  \
    }

DEFINE_LARGEST(int16_t, INT16_MAX)
DEFINE_LARGEST(int32_t, INT32_MAX)

WS_INLINE uint32_t largest_any(const ws_rows *rows, int dtype) {
    if (dtype == WS_FLOAT32) return largest_int32_t(*rows);
    int16_t largest = largest_int16_t(*rows);
    return load_as_fp32((const char *)&largest, dtype);
}

/* The casts that are too rare to have a vector kernel. Like torch, they reach every narrow float by way of fp32. */
#include "floats.h"
#include "rows.h"

static bool is_integer(int dtype) { return dtype <= WS_INT64; }
static bool is_float(int dtype) { return dtype >= WS_FLOAT16 && dtype <= WS_FLOAT8_E5M2; }

/* Mirrors CASTABLE (copies.py). */
bool ws_castable(int src_dtype, int dst_dtype) {
    if (src_dtype == dst_dtype) return true;
    if (is_float(src_dtype)) return is_float(dst_dtype);
    return (is_integer(src_dtype) || src_dtype == WS_BOOL) && (is_integer(dst_dtype) || is_float(dst_dtype));
}

static int64_t load_integer(int dtype, const char *src) {
    switch (dtype) {
    case WS_BOOL: return *src != 0;
    case WS_UINT8: return LOAD(uint8_t, src);
    case WS_INT8: return LOAD(int8_t, src);
    case WS_INT16: return LOAD(int16_t, src);
    case WS_INT32: return LOAD(int32_t, src);
    default: return LOAD(int64_t, src);
    }
}

static uint32_t load_fp32(int dtype, const char *src) {
    switch (dtype) {
    case WS_FLOAT8_E4M3FN: return e4m3fn_to_fp32(*src);
    case WS_FLOAT8_E5M2: return e5m2_to_fp32(*src);
    case WS_FLOAT16: return fp16_to_fp32(LOAD(uint16_t, src));
    case WS_BFLOAT16: return bf16_to_fp32(LOAD(uint16_t, src));
    case WS_FLOAT32: return LOAD(uint32_t, src);
    case WS_FLOAT64: return fp64_to_fp32(LOAD(double, src));
    default: return bits_of((float)load_integer(dtype, src));
    }
}

static double load_fp64(int dtype, const char *src) {
    return is_float(dtype) ? fp32_to_fp64(load_fp32(dtype, src)) : (double)load_integer(dtype, src);
}

static void cast_element(int from, int to, const char *src, char *dst) {
    switch (to) {
    case WS_UINT8:
    case WS_INT8: STORE(uint8_t, dst, load_integer(from, src)); break;
    case WS_INT16: STORE(uint16_t, dst, load_integer(from, src)); break;
    case WS_INT32: STORE(uint32_t, dst, load_integer(from, src)); break;
    case WS_INT64: STORE(int64_t, dst, load_integer(from, src)); break;
    case WS_FLOAT8_E4M3FN: STORE(uint8_t, dst, fp32_to_e4m3fn(load_fp32(from, src))); break;
    case WS_FLOAT8_E5M2: STORE(uint8_t, dst, fp32_to_e5m2(load_fp32(from, src))); break;
    case WS_FLOAT16: STORE(uint16_t, dst, fp32_to_fp16(load_fp32(from, src))); break;
    case WS_BFLOAT16: STORE(uint16_t, dst, fp32_to_bf16(load_fp32(from, src))); break;
    case WS_FLOAT32: STORE(uint32_t, dst, load_fp32(from, src)); break;
    case WS_FLOAT64: STORE(double, dst, load_fp64(from, src)); break;
    }
}

void ws_cast_rows(const ws_cast *cast, const ws_rows *rows) {
    const ws_cast how = *cast;
    for (int64_t row = 0; row < rows->count; row++) {
        const char *src = rows->src + row * rows->src_stride;
        char *dst = rows->dst + row * rows->dst_stride;
        for (int64_t left = rows->length; left; left--, src += how.src_size, dst += how.dst_size)
            cast_element(how.src_dtype, how.dst_dtype, src, dst);
    }
}

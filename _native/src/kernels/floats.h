/* Conversions between float formats, on bit patterns, rounding to nearest even as torch does.
 *
 * No result depends on floating-point arithmetic with subnormals, which a process may have set to flush to zero.
 * A NaN gets the same bits under every instruction set, so that trainers on different CPUs send the same bytes. */
#pragma once

#include <stdint.h>

#define FP32_SIGN 0x80000000u
#define FP32_INFINITY 0x7f800000u
#define FP32_NAN 0x7fc00000u
#define BF16_NAN 0x7fc0

static inline uint32_t bits_of(float value) { return (union { float value; uint32_t bits; }){value}.bits; }
static inline float float_of(uint32_t bits) { return (union { uint32_t bits; float value; }){bits}.value; }
static inline float power_of_two(int exponent) { return float_of((uint32_t)(127 + exponent) << 23); }
static inline int is_nan(uint32_t fp32) { return (int32_t)(fp32 & ~FP32_SIGN) > (int32_t)FP32_INFINITY; }

/* Compilers will not vectorise a `?:` that has floating-point arithmetic on one side. */
static inline uint32_t blend(int condition, uint32_t yes, uint32_t no) { return no ^ ((yes ^ no) & -condition); }

/* Rounds the magnitude of an fp32 to a narrower format, giving `largest` for everything above that. */
static inline uint32_t narrow(uint32_t fp32, int mantissa_bits, int bias, int32_t largest) {
    int32_t magnitude = fp32 & ~FP32_SIGN, dropped = 23 - mantissa_bits;
    uint32_t half = (1u << (dropped - 1)) - 1 + (magnitude >> dropped & 1);
    uint32_t normal = (magnitude + half - ((uint32_t)(127 - bias) << 23)) >> dropped;
    /* The last bit of `rounder` is worth the format's smallest subnormal, so adding to it does the rounding. */
    float rounder = power_of_two(1 - bias + dropped);
    uint32_t subnormal = bits_of(float_of(magnitude) + rounder) - bits_of(rounder);
    int32_t rounded = blend(magnitude < (128 - bias) << 23, subnormal, normal);
    return rounded < largest ? rounded : largest;
}

/* The fp32 of a finite magnitude in a narrower format. */
static inline uint32_t widen(int32_t magnitude, int mantissa_bits, int bias) {
    uint32_t normal = (magnitude << (23 - mantissa_bits)) + ((127 - bias) << 23);
    uint32_t subnormal = bits_of((float)magnitude * power_of_two(1 - bias - mantissa_bits));
    return blend(magnitude < 1 << mantissa_bits, subnormal, normal);
}

static inline uint16_t fp32_to_bf16(uint32_t fp32) {
    return is_nan(fp32) ? BF16_NAN : (fp32 + 0x7fff + (fp32 >> 16 & 1)) >> 16;
}

static inline uint32_t bf16_to_fp32(uint16_t bf16) { return (uint32_t)bf16 << 16; }

static inline uint16_t fp32_to_fp16(uint32_t fp32) {
    uint32_t nan = 0x7e00 | (fp32 >> 13 & 0x3ff);
    return (fp32 >> 16 & 0x8000) | blend(is_nan(fp32), nan, narrow(fp32, 10, 15, 0x7c00));
}

static inline uint32_t fp16_to_fp32(uint16_t fp16) {
    int32_t magnitude = fp16 & 0x7fff;
    uint32_t not_finite = blend(magnitude == 0x7c00, FP32_INFINITY, FP32_NAN | magnitude << 13);
    return (uint32_t)(fp16 & 0x8000) << 16 | blend(magnitude < 0x7c00, widen(magnitude, 10, 15), not_finite);
}

/* The format has no infinity: whatever is too large becomes 448, its largest number. */
static inline uint8_t fp32_to_e4m3fn(uint32_t fp32) {
    return (fp32 >> 24 & 0x80) | blend(is_nan(fp32), 0x7f, narrow(fp32, 3, 7, 0x7e));
}

static inline uint32_t e4m3fn_to_fp32(uint8_t fp8) {
    int32_t magnitude = fp8 & 0x7f;
    return (uint32_t)(fp8 & 0x80) << 24 | blend(magnitude == 0x7f, FP32_NAN, widen(magnitude, 3, 7));
}

static inline uint8_t fp32_to_e5m2(uint32_t fp32) {
    return (fp32 >> 24 & 0x80) | blend(is_nan(fp32), 0x7f, narrow(fp32, 2, 15, 0x7c));
}

static inline uint32_t e5m2_to_fp32(uint8_t fp8) { return fp16_to_fp32(fp8 << 8); }

static inline uint32_t fp64_to_fp32(double value) {
    double magnitude = __builtin_fabs(value);
    if (!(magnitude < 0x1p-126)) return bits_of((float)value);
    /* As in `narrow`: the last bit of 2^-97 is worth 2^-149. */
    uint32_t subnormal = (union { double value; uint64_t bits; }){magnitude + 0x1p-97}.bits;
    return (__builtin_signbit(value) ? FP32_SIGN : 0) | subnormal;
}

static inline double fp32_to_fp64(uint32_t fp32) {
    if (fp32 & FP32_INFINITY) return float_of(fp32);
    return (fp32 & ~FP32_SIGN) * (fp32 & FP32_SIGN ? -0x1p-149 : 0x1p-149);
}

/* Kernels for AVX2 with F16C, where two registers are a cache line. */
#ifdef __x86_64__
#include <cpuid.h>
#include <immintrin.h>

#include "kernels_lines.h"

#define AVX2 __attribute__((target("avx2,f16c")))

static bool supported(void) {
    unsigned eax, ebx, ecx, edx;
    __builtin_cpu_init();
    /* Only recent compilers know "f16c" as an argument of __builtin_cpu_supports. */
    return __builtin_cpu_supports("avx2") && __get_cpuid(1, &eax, &ebx, &ecx, &edx) && (ecx & bit_F16C);
}

AVX2 static inline __m256i load(const char *src) { return _mm256_loadu_si256((const void *)src); }

AVX2 static inline void put(char *dst, __m256i low, __m256i high, ws_store store) {
    if (store == WS_STREAMING) {
        _mm256_stream_si256((void *)dst, low);
        _mm256_stream_si256((void *)(dst + 32), high);
    } else {
        _mm256_storeu_si256((void *)dst, low);
        _mm256_storeu_si256((void *)(dst + 32), high);
    }
}

AVX2 static inline __m256i round_to_bf16(__m256i bits) {
    __m256i odd = _mm256_and_si256(_mm256_srli_epi32(bits, 16), _mm256_set1_epi32(1));
    __m256i rounded = _mm256_srli_epi32(_mm256_add_epi32(_mm256_add_epi32(bits, odd), _mm256_set1_epi32(0x7fff)), 16);
    __m256 nan = _mm256_cmp_ps(_mm256_castsi256_ps(bits), _mm256_castsi256_ps(bits), _CMP_UNORD_Q);
    return _mm256_blendv_epi8(rounded, _mm256_set1_epi32(BF16_NAN), _mm256_castps_si256(nan));
}

AVX2 static inline __m256i load_as_bf16(const char *src) {
    __m256i packed = _mm256_packus_epi32(round_to_bf16(load(src)), round_to_bf16(load(src + 32)));
    return _mm256_permute4x64_epi64(packed, _MM_SHUFFLE(3, 1, 2, 0)); /* Packing works within 128-bit lanes. */
}

AVX2 static inline __m256i load_as_fp16(const char *src) {
    __m128i low = _mm256_cvtps_ph(_mm256_castsi256_ps(load(src)), _MM_FROUND_TO_NEAREST_INT);
    __m128i high = _mm256_cvtps_ph(_mm256_castsi256_ps(load(src + 32)), _MM_FROUND_TO_NEAREST_INT);
    return _mm256_inserti128_si256(_mm256_castsi128_si256(low), high, 1);
}

AVX2 static inline __m256i load_from_bf16(const char *src) {
    return _mm256_slli_epi32(_mm256_cvtepu16_epi32(_mm_loadu_si128((const void *)src)), 16);
}

AVX2 static inline __m256i load_from_fp16(const char *src) {
    return _mm256_castps_si256(_mm256_cvtph_ps(_mm_loadu_si128((const void *)src)));
}

AVX2 static inline void copy_line(const char *src, char *dst, ws_store store) {
    put(dst, load(src), load(src + 32), store);
}

AVX2 static inline void fp32_to_bf16_line(const char *src, char *dst, ws_store store) {
    put(dst, load_as_bf16(src), load_as_bf16(src + 64), store);
}

AVX2 static inline void fp32_to_fp16_line(const char *src, char *dst, ws_store store) {
    put(dst, load_as_fp16(src), load_as_fp16(src + 64), store);
}

AVX2 static inline void bf16_to_fp32_line(const char *src, char *dst, ws_store store) {
    put(dst, load_from_bf16(src), load_from_bf16(src + 16), store);
}

AVX2 static inline void fp16_to_fp32_line(const char *src, char *dst, ws_store store) {
    put(dst, load_from_fp16(src), load_from_fp16(src + 16), store);
}

DEFINE_KERNELS(avx2, AVX2)
#endif

/* Kernels for AVX-512, where a register is a cache line. */
#ifdef __x86_64__
#include <immintrin.h>

#include "kernels_lines.h"

#define AVX512 __attribute__((target("avx512f,avx512bw,avx512vl")))

static bool supported(void) {
    __builtin_cpu_init();
    return __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
           __builtin_cpu_supports("avx512vl");
}

AVX512 static inline void put(char *dst, __m512i line, ws_store store) {
    if (store == WS_STREAMING) _mm512_stream_si512((void *)dst, line);
    else _mm512_storeu_si512(dst, line);
}

AVX512 static inline __m512i join(__m256i low, __m256i high) {
    return _mm512_inserti64x4(_mm512_castsi256_si512(low), high, 1);
}

/* Not VCVTNEPS2BF16, which flushes subnormals to zero. */
AVX512 static inline __m256i load_as_bf16(const char *src) {
    __m512i bits = _mm512_loadu_si512(src);
    __m512i odd = _mm512_and_si512(_mm512_srli_epi32(bits, 16), _mm512_set1_epi32(1));
    __m512i rounded = _mm512_srli_epi32(_mm512_add_epi32(_mm512_add_epi32(bits, odd), _mm512_set1_epi32(0x7fff)), 16);
    __mmask16 nan = _mm512_cmp_ps_mask(_mm512_castsi512_ps(bits), _mm512_castsi512_ps(bits), _CMP_UNORD_Q);
    return _mm512_cvtepi32_epi16(_mm512_mask_mov_epi32(rounded, nan, _mm512_set1_epi32(BF16_NAN)));
}

AVX512 static inline __m256i load_as_fp16(const char *src) {
    return _mm512_cvtps_ph(_mm512_loadu_ps(src), _MM_FROUND_TO_NEAREST_INT);
}

AVX512 static inline void copy_line(const char *src, char *dst, ws_store store) {
    put(dst, _mm512_loadu_si512(src), store);
}

AVX512 static inline void fp32_to_bf16_line(const char *src, char *dst, ws_store store) {
    put(dst, join(load_as_bf16(src), load_as_bf16(src + 64)), store);
}

AVX512 static inline void fp32_to_fp16_line(const char *src, char *dst, ws_store store) {
    put(dst, join(load_as_fp16(src), load_as_fp16(src + 64)), store);
}

AVX512 static inline void bf16_to_fp32_line(const char *src, char *dst, ws_store store) {
    put(dst, _mm512_slli_epi32(_mm512_cvtepu16_epi32(_mm256_loadu_si256((const void *)src)), 16), store);
}

AVX512 static inline void fp16_to_fp32_line(const char *src, char *dst, ws_store store) {
    put(dst, _mm512_castps_si512(_mm512_cvtph_ps(_mm256_loadu_si256((const void *)src))), store);
}

DEFINE_KERNELS(avx512, AVX512)
#endif

/* The codec for AVX-512, where a register is a cache line. */
#ifdef __x86_64__
#include <immintrin.h>

#include "block.h"

#define TARGET __attribute__((target("avx512f,avx512bw,avx512vl,bmi,bmi2")))

static bool supported(void) {
    __builtin_cpu_init();
    return __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
           __builtin_cpu_supports("avx512vl") && __builtin_cpu_supports("bmi") && __builtin_cpu_supports("bmi2");
}

typedef __m512i ws_sums;

TARGET WS_INLINE void absorb(ws_sums *sums, const char *line, const uint64_t *keys) {
    __m512i pairs = _mm512_add_epi32(_mm512_loadu_si512(line), _mm512_load_si512(keys));
    __m512i swapped = _mm512_shuffle_epi32(pairs, _MM_PERM_CDAB);
    *sums = _mm512_add_epi64(*sums, _mm512_add_epi64(_mm512_mul_epu32(pairs, swapped), swapped));
}

/* Not _mm512_reduce_add_epi64, whose sums are signed. */
TARGET WS_INLINE uint64_t total(const ws_sums *sums) {
    uint64_t lanes[8], sum = 0;
    _mm512_storeu_si512(lanes, *sums);
    for (int lane = 0; lane < 8; lane++) sum += lanes[lane];
    return sum;
}

TARGET WS_INLINE uint64_t differing(const char *line, const char *other) {
    return _mm512_cmpneq_epi8_mask(_mm512_loadu_si512(line), _mm512_loadu_si512(other));
}

TARGET WS_INLINE void stream(const char *line, char *target) {
    _mm512_stream_si512((void *)target, _mm512_loadu_si512(line));
}

TARGET WS_INLINE int nth_bit(uint64_t word, int n) { return __builtin_ctzll(_pdep_u64(1ull << n, word)); }

#include "lines.h"
DEFINE_CODEC(avx512)
#endif

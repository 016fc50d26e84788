/* The codec for AVX2, where a cache line is two registers. */
#ifdef __x86_64__
#include <immintrin.h>

#include "block.h"

#define TARGET __attribute__((target("avx2,bmi,bmi2")))

static bool supported(void) {
    __builtin_cpu_init();
    return __builtin_cpu_supports("avx2") && __builtin_cpu_supports("bmi") && __builtin_cpu_supports("bmi2");
}

typedef __m256i ws_sums;

TARGET WS_INLINE __m256i half(const void *line, int which) { return _mm256_loadu_si256((const __m256i *)line + which); }

TARGET WS_INLINE void absorb(ws_sums *sums, const char *line, const uint64_t *keys) {
    for (int which = 0; which < 2; which++) {
        __m256i pairs = _mm256_add_epi32(half(line, which), half(keys, which));
        __m256i swapped = _mm256_shuffle_epi32(pairs, 0xb1);
        *sums = _mm256_add_epi64(*sums, _mm256_add_epi64(_mm256_mul_epu32(pairs, swapped), swapped));
    }
}

TARGET WS_INLINE uint64_t total(const ws_sums *sums) {
    uint64_t lanes[4];
    _mm256_storeu_si256((__m256i *)lanes, *sums);
    return lanes[0] + lanes[1] + lanes[2] + lanes[3];
}

TARGET WS_INLINE uint64_t differing(const char *line, const char *other) {
    uint32_t low = _mm256_movemask_epi8(_mm256_cmpeq_epi8(half(line, 0), half(other, 0)));
    uint32_t high = _mm256_movemask_epi8(_mm256_cmpeq_epi8(half(line, 1), half(other, 1)));
    return ~((uint64_t)high << 32 | low);
}

TARGET WS_INLINE void stream(const char *line, char *target) {
    for (int which = 0; which < 2; which++) _mm256_stream_si256((__m256i *)target + which, half(line, which));
}

TARGET WS_INLINE int nth_bit(uint64_t word, int n) { return __builtin_ctzll(_pdep_u64(1ull << n, word)); }

#include "lines.h"
DEFINE_CODEC(avx2)
#endif

/* The codec in plain C. C has no streaming store, so this goes through the cache. */
#include "block.h"

#define TARGET

static bool supported(void) { return true; }

typedef uint64_t ws_sums;

WS_INLINE void absorb(ws_sums *sums, const char *line, const uint64_t *keys) {
    for (int pair = 0; pair < LINE_BYTES / 8; pair++) {
        uint32_t a = LOAD(uint32_t, line + 8 * pair) + (uint32_t)keys[pair];
        uint32_t b = LOAD(uint32_t, line + 8 * pair + 4) + (uint32_t)(keys[pair] >> 32);
        *sums += (uint64_t)a * b + ((uint64_t)a << 32 | b);
    }
}

WS_INLINE uint64_t total(const ws_sums *sums) { return *sums; }

/* The sum carries into the top bit of each byte that is not zero, and the product gathers those bits. */
WS_INLINE uint64_t differing(const char *line, const char *other) {
    const uint64_t lower = 0x7f7f7f7f7f7f7f7f;
    uint64_t bytes = 0;
    for (int at = 0; at < LINE_BYTES; at += 8) {
        uint64_t bits = LOAD(uint64_t, line + at) ^ LOAD(uint64_t, other + at);
        bytes |= ((((bits & lower) + lower) | bits) & ~lower) * 0x0002040810204081 >> 56 << at;
    }
    return bytes;
}

WS_INLINE void stream(const char *line, char *target) { memcpy(target, line, LINE_BYTES); }

WS_INLINE int nth_bit(uint64_t word, int n) {
    while (n--) word &= word - 1;
    return __builtin_ctzll(word);
}

#include "lines.h"
DEFINE_CODEC(portable)

/* Digests a box: packs it chunk by chunk, sums each chunk in lanes, and chains the sums. */
#include "rows.h"

/* Small enough to stay in the cache between packing and summing, and tall enough for the tiles of a transposed source.
 * It is part of the digest's definition. */
#define CHUNK_BYTES (256 << 10)

/* The finaliser of SplitMix64. Being a bijection, it never loses a difference. */
static uint64_t chain(uint64_t digest, uint64_t value) {
    uint64_t x = (digest ^ value) + 0x9e3779b97f4a7c15;
    x = (x ^ x >> 30) * 0xbf58476d1ce4e5b9;
    x = (x ^ x >> 27) * 0x94d049bb133111eb;
    return x ^ x >> 31;
}

bool ws_copy_digest(const ws_copy *copy, const char *src, uint64_t *digest, const bool *stop) {
    _Alignas(LINE_BYTES) char chunk[CHUNK_BYTES];
    int64_t size = ws_itemsize(copy->dst_dtype), elements = ws_copy_elements(copy);
    *digest = elements * size;
    for (int64_t first = 0; first < elements; first += CHUNK_BYTES / size) {
        if (__atomic_load_n(stop, __ATOMIC_RELAXED)) return false;
        int64_t count = smaller(elements - first, CHUNK_BYTES / size);
        int64_t nbytes = count * size, padding = -nbytes & (LINE_BYTES - 1);
        uint32_t sums[LINE_WORDS];
        ws_copy_pack(copy, src, chunk, first, count);
        memset(chunk + nbytes, 0, padding);
        ws_sum_lines(chunk, (nbytes + padding) / LINE_BYTES, sums);
        for (int lane = 0; lane < LINE_WORDS; lane += 2)
            *digest = chain(*digest, sums[lane] | (uint64_t)sums[lane + 1] << 32);
    }
    return true;
}

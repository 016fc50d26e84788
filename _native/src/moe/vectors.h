/* One instruction set's loops. rows.c includes this once for each, with NAMED, TARGET, WIDTH and STREAM defined. */

typedef uint32_t NAMED(words) __attribute__((vector_size(WIDTH)));
typedef int32_t NAMED(ints) __attribute__((vector_size(WIDTH)));
typedef float NAMED(floats) __attribute__((vector_size(WIDTH)));
#define words NAMED(words)
#define ints NAMED(ints)
#define floats NAMED(floats)

/* Streams whole lines to aligned places. */
TARGET static void NAMED(fan_out)(const char *src, const char *next, char *const *dst, int count, int64_t nbytes) {
    for (int64_t start = 0; start < nbytes; start += TURN_BYTES) {
        int64_t end = start + TURN_BYTES < nbytes ? start + TURN_BYTES : nbytes;
        for (int i = 0; i < count; i++) {
            char *place = dst[i];
            for (int64_t at = start; at < end; at += LINE_BYTES) {
                if (!i) __builtin_prefetch(next + at, 0, 2);
                for (int part = 0; part < LINE_BYTES; part += WIDTH) {
                    words vector = LOAD(words, src + at + part);
                    STREAM(place + at + part, vector);
                }
            }
        }
    }
}

/* As fp32_to_bf16, but leaves the result in the high half of each word. */
TARGET WS_INLINE words NAMED(rounded)(floats sum) {
    words bits = (words)sum, nan = (words)((ints)(bits & ~FP32_SIGN) > (int32_t)FP32_INFINITY);
    return ((bits + 0x7fff + (bits >> 16 & 1)) & 0xffff0000 & ~nan) | (nan & FP32_NAN);
}

/* Sums whole lines. A word holds two bf16, which are summed apart, so that nothing is shuffled. */
TARGET static void NAMED(sum)(const char *const *src, const char *const *next, const float *weights, int count, char *dst,
                              int64_t nbytes) {
    for (int64_t at = 0; at < nbytes; at += LINE_BYTES) {
        floats low[LINE_BYTES / WIDTH] = {0}, high[LINE_BYTES / WIDTH] = {0};
        int64_t ahead = at + PREFETCH_BYTES;
        const char *const *later = ahead < nbytes ? src : next;
        ahead = ahead < nbytes ? ahead : ahead - nbytes;
        for (int k = 0; k < count; k++) {
            __builtin_prefetch(later[k] + ahead);
            for (int part = 0; part < LINE_BYTES / WIDTH; part++) {
                words pairs = LOAD(words, src[k] + at + part * WIDTH);
                low[part] += (floats)(pairs << 16) * weights[k];
                high[part] += (floats)(pairs & 0xffff0000) * weights[k];
            }
        }
        for (int part = 0; part < LINE_BYTES / WIDTH; part++) {
            words pairs = NAMED(rounded)(low[part]) >> 16 | NAMED(rounded)(high[part]);
            memcpy(dst + at + part * WIDTH, &pairs, WIDTH);
        }
    }
}

#undef words
#undef ints
#undef floats
#undef NAMED
#undef TARGET
#undef WIDTH
#undef STREAM

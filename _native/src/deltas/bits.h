/* A block's changes as bits, and back. Each instruction set compiles its own copy, for its shifts and bit counts. */
#pragma once

#include "block.h"

/* The most that one load or store moves, at any position within a byte. */
#define STEP_BITS 56

WS_INLINE int floor_log2(uint64_t value) { return 63 - __builtin_clzll(value); }
WS_INLINE uint64_t low_bits(uint64_t value, int count) { return value & ((1ull << count) - 1); }
WS_INLINE int gap_bits(uint32_t words, uint32_t count) { return floor_log2((words - count) / count | 1); }

/* |change| - 1, which is below 2^63. */
WS_INLINE uint64_t excess(int64_t change) { return change < 0 ? ~change : change - 1; }

typedef struct {
    uint8_t *out;
    uint64_t held, count;
} ws_bits;

WS_INLINE void put(ws_bits *bits, uint64_t value, int count) {
    bits->held |= value << bits->count;
    bits->count += count;
    STORE(uint64_t, bits->out, bits->held);
    bits->out += bits->count >> 3;
    bits->held >>= bits->count & 56;
    bits->count &= 7;
}

WS_INLINE void put_unary(ws_bits *bits, uint64_t value) {
    for (; __builtin_expect(value >= STEP_BITS, 0); value -= STEP_BITS) put(bits, 0, STEP_BITS);
    put(bits, 1ull << value, value + 1);
}

WS_INLINE void put_magnitudes(ws_bits *bits, const int64_t *by, int64_t count) {
    uint64_t lengths = 0;
    for (int64_t i = 0; i < count; i++) lengths += floor_log2(excess(by[i]) | 1);
    int order = lengths / count;
    put_unary(bits, order);
    for (int64_t i = 0; i < count; i++) {
        uint64_t value = excess(by[i]) + (1ull << order);
        int length = floor_log2(value), zeros = length - order;
        value = low_bits(value, length);
        if (__builtin_expect(zeros + length < STEP_BITS, 1)) {
            put(bits, (2 * value + 1) << zeros, zeros + 1 + length);
        } else {
            put_unary(bits, zeros);
            put(bits, low_bits(value, length / 2), length / 2);
            put(bits, value >> length / 2, length - length / 2);
        }
    }
}

/* Each `put` waits for the last, so it takes four codes at a time. A sign and k bits are at most 14. */
WS_INLINE void put_gaps(ws_bits *bits, const ws_changes *changes, int k) {
    uint16_t lows[WS_BLOCK_BYTES], highs[WS_BLOCK_BYTES];
    int64_t count = changes->count, whole = count / 4 * 4;
    lows[0] = 2 * low_bits(changes->at[0], k) + (changes->by[0] < 0), highs[0] = changes->at[0] >> k;
    for (int64_t i = 1; i < count; i++) {
        uint16_t gap = changes->at[i] - changes->at[i - 1] - 1;
        lows[i] = 2 * (gap & ((1 << k) - 1)) + ((uint64_t)changes->by[i] >> 63), highs[i] = gap >> k;
    }
    for (int64_t i = 0; i < whole; i += 4) {
        uint64_t four = 0;
        for (int j = 3; j >= 0; j--) four = four << (k + 1) | lows[i + j];
        put(bits, four, 4 * (k + 1));
    }
    for (int64_t i = whole; i < count; i++) put(bits, lows[i], k + 1);
    int64_t i = 0;
    while (i < count) {
        int length = i + 4 <= count ? highs[i] + highs[i + 1] + highs[i + 2] + highs[i + 3] + 4 : STEP_BITS + 1;
        if (length > STEP_BITS) {
            put_unary(bits, highs[i++]);
            continue;
        }
        uint64_t four = 0;
        for (int j = 3; j >= 0; j--) four = (2 * four + 1) << highs[i + j];
        put(bits, four, length), i += 4;
    }
}

WS_INLINE uint8_t *encode_block(const ws_changes *changes, int64_t words, uint8_t *out) {
    int64_t count = changes->count;
    uint64_t large = 0;
    for (int64_t i = 0; i < count; i++) large |= ((uint64_t)changes->by[i] + 1) & ~2ull;
    ws_bits bits = {put_varint(out, 2 * count + (large != 0))};
    if (!count) return bits.out;
    put_gaps(&bits, changes, gap_bits(words, count));
    if (large) put_magnitudes(&bits, changes->by, count);
    return bits.out + (bits.count > 0);
}

/* At least STEP_BITS bits. Positions count bits from `in`. */
WS_INLINE uint64_t peek(const uint8_t *in, int64_t position) {
    return LOAD(uint64_t, in + (position >> 3)) >> (position & 7);
}

/* Gives 64 for any more than 63. */
WS_INLINE int take_unary(const uint8_t *in, int64_t *position) {
    uint64_t bits = low_bits(peek(in, *position), 32) | peek(in, *position + 32) << 32;
    int zeros = bits ? __builtin_ctzll(bits) : 64;
    *position += zeros + 1;
    return zeros;
}

/* Multiplies changes of 1 and -1 by their magnitudes. Gives the position after those, or one past `limit`. */
WS_INLINE int64_t take_magnitudes(const uint8_t *in, int64_t position, int64_t limit, int64_t *by, int64_t count) {
    int order = take_unary(in, &position);
    for (int64_t i = 0; i < count && position <= limit; i++) {
        uint64_t bits = peek(in, position), value;
        int zeros = __builtin_ctzll(bits | 1ull << STEP_BITS), length = zeros + order;
        if (__builtin_expect(zeros + length < STEP_BITS, 1)) {
            value = low_bits(bits >> (zeros + 1), length);
            position += zeros + 1;
        } else {
            length = take_unary(in, &position) + order;
            if (length > 63) return limit + 1;
            value = low_bits(low_bits(peek(in, position), 32) | peek(in, position + 32) << 32, length);
        }
        position += length;
        by[i] *= value + (1ull << length) - (1ull << order) + 1;
    }
    return position;
}

WS_INLINE const uint8_t *decode_block(const uint8_t *in, const uint8_t *end, int64_t words, ws_changes *changes) {
    int64_t head = take_varint(&in, end), count = head / 2, limit = 8 * (end - in);
    if (head < 0 || head == 1 || count > words) return NULL;
    changes->count = count;
    if (!count) return in;
    int k = gap_bits(words, count);
    int64_t start = count * (k + 1), i = 0, lows = 0, at = 0, zeros = 0;
    for (int64_t position = start; i < count; position += STEP_BITS) {
        if (position >= limit) return NULL;
        for (uint64_t ones = low_bits(peek(in, position), STEP_BITS); ones && i < count; ones &= ones - 1, i++) {
            uint64_t low = low_bits(peek(in, i * (k + 1)), k + 1);
            zeros = position - start + __builtin_ctzll(ones) - i;
            lows += low >> 1;
            changes->at[i] = at = (zeros << k) + lows + i;
            changes->by[i] = -(int64_t)(low & 1) | 1;
        }
    }
    /* Places rise, so the last vouches for them all. */
    int64_t position = start + zeros + count;
    if (at >= words || position > limit) return NULL;
    if (head & 1) position = take_magnitudes(in, position, limit, changes->by, count);
    return position <= limit ? in + (position + 7) / 8 : NULL;
}

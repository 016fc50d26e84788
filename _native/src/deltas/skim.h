/* Finds a block's parts and its end, many changes at a time, so that a GPU can decode all blocks at once. */
#pragma once

#include "bits.h"

/* Passes the codes whose last bits are set in `ends`, up to `left` of them. If more are left, it passes `length`. */
TARGET WS_INLINE int pass(uint64_t ends, int length, int64_t *left) {
    int codes = __builtin_popcountll(ends);
    if (codes >= *left) length = nth_bit(ends, *left - 1) + 1, codes = *left;
    *left -= codes;
    return length;
}

/* Gives the position after them, or one past `limit`. */
TARGET WS_INLINE int64_t pass_magnitudes(const uint8_t *in, int64_t position, int64_t limit, int order, int64_t left) {
    while (left && position <= limit) {
        uint64_t bits = peek(in, position), ends = 0;
        int length = 0;
        for (int runs = 0; order < RUN_ORDERS && runs < STEP_BITS / RUN_BITS; runs++) {
            uint64_t run = ws_runs[order][low_bits(bits, RUN_BITS)];
            ends |= run / 16 << length;
            length += run % 16, bits >>= run % 16;
        }
        if (ends) {
            position += pass(ends, length, &left);
        } else {
            length = take_unary(in, &position) + order;
            if (length > 63) return limit + 1;
            position += length, left--;
        }
    }
    return position;
}

TARGET static const uint8_t *skim(const uint8_t *origin, const uint8_t *in, const uint8_t *end, int64_t words,
                                  ws_outline *outline) {
    int64_t head = take_varint(&in, end), count = head / 2, limit = 8 * (end - origin);
    if (head < 0 || head == 1 || count > words) return NULL;
    *outline = (ws_outline){count, 8 * (in - origin)};
    if (!count) return in;
    int k = outline->k = gap_bits(words, count);
    int64_t start = outline->lows + count * (k + 1), position = start;
    for (int64_t left = count; left;) {
        if (position >= limit) return NULL;
        position += pass(low_bits(peek(origin, position), STEP_BITS), STEP_BITS, &left);
    }
    if (position > limit || ((position - start - count) << k) + count > words) return NULL;
    if (head & 1) {
        outline->j = take_unary(origin, &position);
        outline->magnitudes = position;
        position = pass_magnitudes(origin, position, limit, outline->j, count);
    }
    return position <= limit ? origin + (position + 7) / 8 : NULL;
}

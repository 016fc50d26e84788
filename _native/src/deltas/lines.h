/* The loops over a block's cache lines, which every instruction set shares. The file that includes this defines
 *
 *   TARGET                            the attribute of its functions
 *   ws_sums                           partial sums, which start as zeros
 *   absorb(sums, line, keys)          adds a line to them
 *   total(sums)
 *   differing(line, other)            a bit for each byte that differs
 *   stream(line, target)              where `target` is aligned
 *   nth_bit(word, n)                  where the set bit is that has n others below it
 *   supported() */
#pragma once

#include "skim.h"

#define BLOCK_LINES (WS_BLOCK_BYTES / LINE_BYTES)
#define KEYS(line) (ws_keys + (line) * (LINE_BYTES / 8))

/* Fetches the `nth` line of the block after this one. Its four pages take turns: see MAX_LANES (kernels_lines.h).
 * On Ice Lake a scan is a tenth faster if they go to the first cache than if they stop at the second. */
WS_INLINE void prefetch(const char *block, int64_t nth) {
    uintptr_t page = ((uintptr_t)block + WS_BLOCK_BYTES + 4095) / 4096 * 4096;
    __builtin_prefetch((const char *)(page + nth % 4 * 4096 + nth / 4 * LINE_BYTES));
}

/* The bytes after the last whole line, and zeros. */
WS_INLINE const char *last_line(char *line, const char *bytes, int64_t nbytes) {
    memset(line, 0, LINE_BYTES);
    return memcpy(line, bytes + nbytes / LINE_BYTES * LINE_BYTES, nbytes % LINE_BYTES);
}

TARGET static uint64_t sum(const char *bytes, int64_t nbytes) {
    ws_sums sums = {0};
    char last[LINE_BYTES];
    int64_t lines = nbytes / LINE_BYTES;
    for (int64_t line = 0; line < lines; line++) {
        prefetch(bytes, line);
        absorb(&sums, bytes + line * LINE_BYTES, KEYS(line));
    }
    if (nbytes % LINE_BYTES) absorb(&sums, last_line(last, bytes, nbytes), KEYS(lines));
    return total(&sums);
}

/* The lines that differ. They are listed first, with no branch, since a branch on each would often be mispredicted. */
typedef struct {
    int64_t count, fetched;
    uint64_t bytes[BLOCK_LINES + 1];
    int32_t lines[BLOCK_LINES + 1];
} ws_marks;

WS_INLINE void take_marked(const char *now, char *old, const ws_marks *marks, ws_changes *changes, int width) {
    int64_t count = 0, fetched = marks->fetched;
    for (int64_t i = 0, marked = marks->count; i < marked; i++) {
        uint64_t words = marks->bytes[i], start = marks->lines[i] * LINE_BYTES;
        if (fetched < BLOCK_LINES) prefetch(now, fetched), prefetch(old, fetched++);
        for (int shift = 1; shift < width; shift *= 2) words |= words >> shift;
        words &= UINT64_MAX / ((1 << width) - 1);
        do {
            uint64_t at = start + __builtin_ctzll(words), word = load_word(now + at, width);
            uint64_t change = word - load_word(old + at, width);
            store_word(old + at, word, width);
            changes->at[count] = at / width;
            changes->by[count++] = load_word((const char *)&change, width);
        } while (words &= words - 1);
    }
    changes->count = count;
}

TARGET static uint64_t compare(const char *now, char *old, int64_t nbytes, int width, ws_changes *changes) {
    ws_sums sums = {0};
    ws_marks marks;
    /* Memory would idle while the changes are taken, so that does the last of the fetching, by what the last block
     * had. With 1% of bf16 changed, a scan on Ice Lake is a tenth faster for it. */
    marks.fetched = BLOCK_LINES - smaller(2 * changes->count, BLOCK_LINES / 2);
    int64_t lines = nbytes / LINE_BYTES, count = 0;
    for (int64_t line = 0; line < lines; line++) {
        if (line < marks.fetched) prefetch(now, line), prefetch(old, line);
        absorb(&sums, now + line * LINE_BYTES, KEYS(line));
        marks.lines[count] = line;
        marks.bytes[count] = differing(now + line * LINE_BYTES, old + line * LINE_BYTES);
        count += marks.bytes[count] != 0;
    }
    if (nbytes % LINE_BYTES) {
        char last[2][LINE_BYTES];
        absorb(&sums, last_line(last[0], now, nbytes), KEYS(lines));
        marks.lines[count] = lines;
        marks.bytes[count] = differing(last[0], last_line(last[1], old, nbytes));
        count += marks.bytes[count] != 0;
    }
    marks.count = count;
    BY_WIDTH(width, take_marked, now, old, &marks, changes);
    return total(&sums);
}

TARGET static uint64_t rebuild(const char *base, char *target, int64_t nbytes, int width, const ws_changes *changes) {
    _Alignas(LINE_BYTES) char block[WS_BLOCK_BYTES + LINE_BYTES];
    memcpy(block, base, nbytes);
    memset(block + nbytes, 0, LINE_BYTES);
    BY_WIDTH(width, add_words, block, changes);
    ws_sums sums = {0};
    int64_t head = smaller(-(uintptr_t)target % LINE_BYTES, nbytes), lines = (nbytes - head) / LINE_BYTES, line = 0;
    memcpy(target, block, head);
    for (; line < lines; line++) {
        prefetch(base, line);
        absorb(&sums, block + line * LINE_BYTES, KEYS(line));
        stream(block + head + line * LINE_BYTES, target + head + line * LINE_BYTES);
    }
    for (; line * LINE_BYTES < nbytes; line++) absorb(&sums, block + line * LINE_BYTES, KEYS(line));
    int64_t done = head + lines * LINE_BYTES;
    memcpy(target + done, block + done, nbytes - done);
    return total(&sums);
}

TARGET static uint8_t *encode(const ws_changes *changes, int64_t words, uint8_t *out) {
    return encode_block(changes, words, out);
}

TARGET static const uint8_t *decode(const uint8_t *in, const uint8_t *end, int64_t words, ws_changes *changes) {
    return decode_block(in, end, words, changes);
}

#define DEFINE_CODEC(name) \
    const ws_codec ws_codec_##name = {#name, supported, sum, compare, rebuild, encode, decode, skim};

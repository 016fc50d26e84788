/* Patches: how elements of a region differ from a base, and a digest of what they must be afterwards.
 * Archives store them (docs/archive-format.md), so this format must never change.
 *
 * Integers are little-endian. A varint has seven bits in each byte, lowest first, and the top bit set in all but the
 * last. Bits fill a byte from its lowest. unary(q) is q zeros and a one.
 *
 *   patch   u64 digest, then one or more boxes, up to its end. It covers at most WS_MAX_COVERED_BYTES.
 *   box     u8      log2(bytes in an element) + 8 * (ndim - 1)
 *           varint  the offset of its first element in the region
 *           ndim x  varint extent, varint stride in bytes; outermost first
 *           varint  the number of the first of its blocks that this patch has
 *           u16     how many blocks follow; at least one
 *
 * A box lies within one segment. Its elements, packed in row-major order, are cut into blocks of WS_BLOCK_BYTES. A
 * block is `words` integers as wide as an element, or of 8 bytes if that is wider. A change is the new word less the
 * old one, wrapped and signed. Its gap is the number of unchanged words between it and the change before.
 *
 *   block   varint  2 * n + large, where n words change, and `large` is 0 if each does so by 1 or -1
 *           n x     1 bit, set if the change is negative; the low k bits of its gap
 *           n x     unary(gap >> k), where k = floor(log2(max((words - n) / n, 1)))
 *           if large: unary(j), then for each change, with v = |change| - 1 + 2^j and b = floor(log2(v)):
 *                   unary(b - j); the low b bits of v
 *           zeros, up to a whole byte
 *
 * The digest is the sum of mix(sum ^ salt) over the blocks, modulo 2^64. `mix` is SplitMix64, and `salt` is ws_salt,
 * which depends on the box and the block's number. For `sum`, pad the block's new bytes with zeros to a multiple of
 * 64, add ws_keys to them as 32-bit integers, and over each pair (a, b) of the results add up a * b + (a << 32) + b.
 * That is the NH hash with one more term. A difference within one 32-bit integer always shows, and any other is
 * missed about once in 2^32 times at worst. It is meant for accidents, not attacks. */
#pragma once

#include "kernels.h"

#define WS_MAX_PATCH_BYTES ((128 << 10) - 64)
#define WS_MAX_COVERED_BYTES (32 << 20)
#define WS_BLOCK_BYTES (16 << 10)

/* The outputs of SplitMix64 from the seed 0. */
extern uint64_t ws_keys[WS_BLOCK_BYTES / 8];

static inline uint64_t ws_mix(uint64_t x) {
    x += 0x9e3779b97f4a7c15;
    x = (x ^ x >> 30) * 0xbf58476d1ce4e5b9;
    x = (x ^ x >> 27) * 0x94d049bb133111eb;
    return x ^ x >> 31;
}

/* Like their namesakes in kernels.h, which they switch too. */
const char *ws_delta_instruction_set(int index);
bool ws_delta_use_instruction_set(const char *name);

/* ---- encode.c ---- */

/* One piece's patches, each after its length as a u32. Start with zeros, and free `bytes`. */
typedef struct {
    uint8_t *bytes;
    int64_t nbytes, capacity;
} ws_patches;

/* WS_DENSE: the patches would be no smaller than the piece, or were not so for its first eighth and 64 KiB. */
typedef enum { WS_ENCODED, WS_DENSE, WS_NO_MEMORY } ws_outcome;

/* Encodes checked copies. `baselines` has the address of each one's packed elements, which are brought up to date
 * whatever the outcome. If it is NULL the patches have no changes, and the outcome is never WS_DENSE. */
ws_outcome ws_scan(const ws_copy *copies, int64_t count, const int64_t *baselines, ws_patches *patches);

/* What a GPU found in one block. At `offset` in a list lie the changes, as words, and from the next even
 * byte on their places, as u16. */
typedef struct {
    uint64_t sum;
    int64_t changes, offset;
} ws_finding;

/* Like ws_scan, from a finding for each block of the copies. `list` is NULL where there is no baseline. */
ws_outcome ws_encode(const ws_copy *copies, int64_t count, const ws_finding *findings, const char *list,
                     ws_patches *patches);

/* ---- decode.c ---- */

/* A stretch of the region, and where it lies in the base and in the target. They rise and do not overlap. */
typedef struct {
    int64_t offset, nbytes, base, target;
} ws_stretch;

typedef struct {
    const ws_stretch *stretches;
    int64_t count;
} ws_region;

typedef enum { WS_APPLIED, WS_MALFORMED, WS_OUTSIDE, WS_DIFFERS } ws_verdict;

/* Takes any bytes. After a refusal the elements that the patch names are undefined. It fences its stores. */
ws_verdict ws_apply(ws_region region, const uint8_t *patch, int64_t nbytes);

/* One block, for a GPU to apply. `base` and `target` point at the box, which is one of bytes here: each axis is an
 * extent and a stride, innermost first. `is_aligned` if the block is whole, aligned integers of 8 bytes on both sides.
 * At `offset` in a list lie the changes, as int64, and then their places, as u16. */
typedef struct {
    int64_t base, target, first, nbytes, changes, offset, width, is_aligned, ndim, axes[WS_MAX_DIMS + 1][2];
    uint64_t salt;
} ws_task;

/* The most that one patch can make: a box takes 8 bytes or more, and a change 2 bits or more. */
#define WS_MAX_TASKS (WS_MAX_PATCH_BYTES / 8 + WS_MAX_COVERED_BYTES / WS_BLOCK_BYTES)
#define WS_MAX_LIST_BYTES (WS_MAX_PATCH_BYTES * 4 * 10 + WS_MAX_TASKS * 8)

typedef struct {
    ws_task *tasks;
    char *list;
    int64_t num_tasks, list_bytes;
} ws_agenda;

/* Checks a patch as ws_apply does, but for its digest, and adds its blocks to an agenda with that much room left. */
ws_verdict ws_decode(ws_region region, const uint8_t *patch, int64_t nbytes, ws_agenda *agenda, uint64_t *digest);

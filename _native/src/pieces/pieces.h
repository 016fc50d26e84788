/* The digests of an archive's pieces (docs/archive-format.md), at the speed of memory. */
#pragma once

#include "kernels/kernels.h"

/* XXH3 has other rules for shorter inputs, which are left to its library. */
#define WS_MIN_PIECE_BYTES 241

typedef struct {
    const char *start;
    int64_t nbytes;
} ws_piece;

/* Takes the XXH3 digest of each piece that is long enough, and runs checked copies that read those pieces.
 *
 * The pieces rise, and no byte is copied before the digest has read it. If the copies' sources rise too, each byte comes
 * from memory once. */
void ws_digest_and_copy(const ws_piece *pieces, int64_t count, uint64_t *digests, const ws_copy *copies,
                        int64_t num_copies);

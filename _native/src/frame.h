/* Frames: the two-sided part of a link. Fields are little-endian, as on every supported machine.
 *
 *   header | the message's bytes
 *   header | record | packed elements | record | packed elements | ...     (a parcel)
 *
 * A parcel carries what a one-sided write cannot, or not well: strided boxes, small ones, and anything for memory that
 * the transport cannot reach. It says where each element goes, so the receiver needs no plan. */
#pragma once

#include "transport.h"

typedef enum {
    WS_FRAME_MESSAGE = 1,
    WS_FRAME_PARCEL,
    WS_FRAME_PART, /* a parcel of an operation that will end with `imm` */
    WS_FRAME_LAST, /* that end: counts once unpacked */
} ws_frame_kind;

typedef struct {
    uint64_t key;
    uint32_t kind, imm;
} ws_frame_header;

/* Elements [first, first + count) of a box follow. Only the destination's half of `box` is meaningful. */
typedef struct {
    ws_copy box;
    int64_t first, count;
} ws_record;

/* Acts on a frame from a peer. A frame with a wrong key, or a record that leaves the region, stores nothing. */
void ws_frame_receive(ws_hub *hub, const ws_inbox *inbox, const char *frame, size_t nbytes);

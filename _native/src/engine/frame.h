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
    WS_FRAME_PART, /* a parcel of an operation that will end with `signal` */
    WS_FRAME_LAST, /* that end: counts once unpacked */
    WS_FRAME_OWN,  /* this kind and higher ones are for a transport's own use, and ignored here */
} ws_frame_kind;

typedef struct {
    uint64_t key, kind;
    ws_signal signal;
} ws_frame_header;

/* `nbytes` for `offset` of the region follow. If `nbytes` is WS_BOXED, a ws_box_record comes first. */
typedef struct {
    int64_t offset, nbytes;
} ws_record;

#define WS_BOXED (-1)

/* Elements [first, first + count) of a box that starts at that offset. Only the destination's half of `box` counts. */
typedef struct {
    ws_copy box;
    int64_t first, count;
} ws_box_record;

/* Acts on a frame from a peer. A frame with a wrong key, or a record that leaves the region, stores nothing. */
void ws_frame_receive(ws_hub *hub, const ws_inbox *inbox, const char *frame, size_t nbytes);

/* Counts the immediate of a one-sided write. */
void ws_inbox_arrive(ws_hub *hub, const ws_inbox *inbox, uint32_t imm);

/* Finishes the stores that this process has begun in the region. Returns 0 or an errno. */
int ws_inbox_settle(const ws_inbox *inbox);

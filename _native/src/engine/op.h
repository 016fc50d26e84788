/* An operation on one link, and how far it has got. */
#pragma once

#include "frame.h"

/* What a write carries: a list of copies, or pages. Sources are absolute. Its owner has checked it against the region,
 * and keeps it until its operations have finished. */
typedef struct {
    int64_t nbytes;
    bool on_device; /* its sources are a GPU's: pinned, and in the destination's dtype */

    const ws_copy *copies; /* none of them empty */
    const int64_t *starts; /* the bytes before each */
    int64_t num_copies;

    const ws_page *pages; /* if there are no copies */
    int64_t page_bytes;
} ws_payload;

struct ws_op {
    ws_op *next;
    uint64_t ticket;
    enum { WS_OP_WRITE, WS_OP_MESSAGE, WS_OP_FLUSH } kind;

    const ws_copy *copy; /* the one that is being sent */
    int64_t sent;        /* elements of it */
    int64_t left_bytes;  /* of the whole operation */
    const ws_page *page; /* if not NULL, `copy` is `page_copy`, and stands for this page */
    ws_copy page_copy;
    bool on_device, signals;
    ws_signal signal;

    bool begun, cut; /* its first, and its last, piece has been made */
    int pieces;      /* made, and not yet done */
    int error;
    bool orphaned; /* its link is gone, but the NIC still has some of its pieces */

    /* A frame that needs no packing: a message, or a signal alone. */
    int64_t message_bytes;
    ws_frame_header header;
    char message[];
};

ws_op *ws_op_message(uint64_t ticket, const char *message, int64_t nbytes);
ws_op *ws_op_flush(uint64_t ticket);
/* Writes one of `stripes` near-equal parts of the payload. `signal` may be NULL. */
ws_op *ws_op_write(uint64_t ticket, const ws_payload *payload, int stripe, int stripes, const ws_signal *signal);

/* Stores about one piece's worth straight into a mapped region. */
void ws_op_store(ws_op *op, char *mapped);

/* Makes the next piece for piece->link. False if that must wait for a slot, or if the link has broken. */
bool ws_op_cut(ws_op *op, ws_piece *piece);

/* An operation: a message, or a list of copies with an optional immediate, and how far it has got. */
#pragma once

#include "frame.h"

struct ws_op {
    ws_op *next;
    uint64_t ticket;

    const ws_copy *copy, *end; /* what is left to send */
    int64_t sent;              /* elements of `copy` */
    bool signals;
    uint32_t imm;

    bool begun, cut; /* its first, and its last, piece has been made */
    int in_flight;

    /* A frame that needs no staging: a message, or an immediate alone. */
    int64_t message_bytes; /* -1 for copies */
    ws_frame_header header;
    char message[];
};

ws_op *ws_op_message(uint64_t ticket, const char *message, int64_t nbytes);
/* `copies` have absolute sources, have passed ws_copy_check, are not empty, and outlive the operation. */
ws_op *ws_op_copies(uint64_t ticket, const ws_copy *copies, int64_t num_copies, bool signals, uint32_t imm);

/* Stores about one piece's worth straight into a mapped region. */
void ws_op_store(ws_op *op, char *mapped);

/* Whether the next piece is packed into a slot. */
bool ws_op_needs_slot(const ws_op *op, const ws_link *link);
/* Makes the next piece, in piece->slot if it needs one. */
void ws_op_cut(ws_op *op, const ws_link *link, ws_piece *piece);

/* Notes: what the two ends of an `efa` link say about the link itself. Any of them may be dropped, repeated or overtaken.
 *
 * The writer says HELLO until it has an answer, and again whenever its pieces go unanswered. The inbox's port answers
 * with a STATUS, and sends one whenever the count has grown or the link has ended. BYE lets it forget the link. */
#pragma once

#include "order.h"
#include "wire.h"

enum { WS_NOTE_HELLO = WS_FRAME_FLUSH + 1, WS_NOTE_STATUS, WS_NOTE_BYE };

typedef struct {
    uint64_t key, kind; /* as in a frame's header; only HELLO has the region's key */
    uint64_t link;      /* the writer's name for it, which is random */
    ws_address from;

    /* A STATUS. */
    uint64_t token;   /* for the key of the link's frames; its low half is the link's number, for immediates */
    uint32_t count;   /* as in ws_order */
    uint32_t error;   /* nonzero ends the link */
    ws_target target; /* where the region begins */
    uint64_t nbytes;  /* that can be written there */
} ws_note;

_Static_assert(sizeof(ws_note) <= WS_MAX_NOTE_BYTES, "a note must fit in a post");

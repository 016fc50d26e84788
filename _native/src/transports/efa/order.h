/* Gives a link whose pieces arrive in any order the guarantees of transport.h. It does no I/O.
 *
 * The writer numbers all that it posts, and never runs more than WS_ORDER_WINDOW ahead of the count that the inbox's
 * port has told it. A frame has its number in signal.reserved. A write has the low bits of it in its immediate, below
 * the link's own number. The user's immediate follows its write in a WS_FRAME_LAST with no records.
 *
 * Bytes are stored as they come. Whatever counts, a message or a flush waits until all lower numbers have come. */
#pragma once

#include "engine/frame.h"

#define WS_ORDER_WINDOW 64
/* So many links of one port can be told apart in an immediate. */
#define WS_ORDER_LINKS ((UINT64_C(1) << 32) / WS_ORDER_WINDOW)

/* A header alone, which calls ws_inbox_settle when its turn comes. */
enum { WS_FRAME_FLUSH = WS_FRAME_OWN };

typedef struct ws_held ws_held;

typedef struct {
    ws_hub *hub;
    const ws_inbox *inbox;
    int64_t *room_bytes; /* for frames that wait; links may share it */

    uint32_t count;  /* all numbers below it have come and taken effect; it wraps around */
    uint64_t landed; /* a bit for each of the next ones, like `held` by number % WS_ORDER_WINDOW */
    ws_held *held[WS_ORDER_WINDOW];
} ws_order;

static inline uint32_t ws_order_imm(uint32_t link, uint32_t number) {
    return link * WS_ORDER_WINDOW + number % WS_ORDER_WINDOW;
}
static inline uint32_t ws_order_link(uint32_t imm) { return imm / WS_ORDER_WINDOW; }

/* A write has landed, or a frame has come, whose header is then overwritten. After an errno, only clearing may follow. */
int ws_order_write(ws_order *order, uint32_t imm);
int ws_order_frame(ws_order *order, char *frame, size_t nbytes);

/* Drops what is waiting. */
void ws_order_clear(ws_order *order);

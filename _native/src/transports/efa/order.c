#include "order.h"

#include <stdlib.h>
#include <string.h>

struct ws_held {
    size_t nbytes;
    char frame[];
};

static uint64_t bit(uint32_t number) { return UINT64_C(1) << number % WS_ORDER_WINDOW; }

static int act(ws_order *order, const char *frame, size_t nbytes) {
    ws_frame_header header;
    memcpy(&header, frame, sizeof header);
    if (header.kind == WS_FRAME_FLUSH) return ws_inbox_settle(order->inbox);
    ws_frame_receive(order->hub, order->inbox, frame, nbytes);
    return 0;
}

static int hold(ws_order *order, uint32_t number, const char *frame, size_t nbytes) {
    ws_held *held = (int64_t)nbytes > *order->room_bytes ? NULL : malloc(sizeof *held + nbytes);
    if (!held) return ENOBUFS;
    *order->room_bytes -= held->nbytes = nbytes;
    memcpy(held->frame, frame, nbytes);
    order->held[number % WS_ORDER_WINDOW] = held;
    return 0;
}

static void drop(ws_order *order, ws_held **held) {
    if (*held) *order->room_bytes += (*held)->nbytes;
    free(*held);
    *held = NULL;
}

static int land(ws_order *order, uint32_t number) {
    for (order->landed |= bit(number); order->landed & bit(order->count); order->landed &= ~bit(order->count++)) {
        ws_held **held = &order->held[order->count % WS_ORDER_WINDOW];
        int error = *held ? act(order, (*held)->frame, (*held)->nbytes) : 0;
        drop(order, held);
        if (error) return error;
    }
    return 0;
}

int ws_order_write(ws_order *order, uint32_t imm) { return order->landed & bit(imm) ? EPROTO : land(order, imm); }

int ws_order_frame(ws_order *order, char *frame, size_t nbytes) {
    ws_frame_header header;
    if (nbytes < sizeof header) return EPROTO;
    memcpy(&header, frame, sizeof header);
    uint32_t number = header.signal.reserved;
    uint64_t kind = header.kind;
    if (number - order->count >= WS_ORDER_WINDOW || order->landed & bit(number)) return EPROTO;
    if (kind < WS_FRAME_MESSAGE || kind > WS_FRAME_FLUSH) return EPROTO;
    if (kind == WS_FRAME_MESSAGE && nbytes > sizeof header + WS_MAX_MESSAGE_BYTES) return EPROTO;

    header.key = order->inbox->key;
    header.signal.reserved = 0;
    if (kind == WS_FRAME_LAST) header.kind = WS_FRAME_PART;
    memcpy(frame, &header, sizeof header);
    if (header.kind == WS_FRAME_PARCEL || header.kind == WS_FRAME_PART)
        ws_frame_receive(order->hub, order->inbox, frame, nbytes);
    if (kind == WS_FRAME_PARCEL || kind == WS_FRAME_PART) return land(order, number);

    /* Of a last parcel, only the header is left to wait. */
    header.kind = kind;
    memcpy(frame, &header, sizeof header);
    if (kind != WS_FRAME_MESSAGE) nbytes = sizeof header;
    return (number == order->count ? act(order, frame, nbytes) : hold(order, number, frame, nbytes)) ?: land(order, number);
}

void ws_order_clear(ws_order *order) {
    for (int i = 0; i < WS_ORDER_WINDOW; i++) drop(order, &order->held[i]);
}

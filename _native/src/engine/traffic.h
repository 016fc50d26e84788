/* A port's links: whose turn it is, and which pieces are in flight. Only whoever works the port calls these. */
#pragma once

#include "op.h"
#include "sources.h"

#define WS_NEVER INT64_MAX
#define NS_PER_MS 1000000

typedef struct ws_traffic {
    const ws_transport *transport;
    void *state;
    ws_hub *hub;
    ws_traits traits;
    ws_sources sources;

    ws_link *links; /* those that have not broken */
    ws_link *favourite;
    int64_t favoured_until_ns;
    ws_piece *pieces, *spare_pieces;
    int64_t pieces_done;
} ws_traffic;

int64_t ws_now_ns(void);

void ws_traffic_connect(ws_traffic *traffic, ws_link *link);
void ws_traffic_disconnect(ws_traffic *traffic, ws_link *link);
void ws_traffic_submit(ws_traffic *traffic, ws_link *link, ws_op *op);
/* Stops the writes that signal `*imm`, or all if that is NULL, unless their last piece has been posted. */
void ws_traffic_cancel(ws_link *link, const uint32_t *imm);

/* Gives one link, or each, about WS_PIECE_BYTES of work. Returns when there is more: 0 for now. */
int64_t ws_traffic_turn(ws_traffic *traffic, ws_link *link);
int64_t ws_traffic_round(ws_traffic *traffic);

/* After the last link. Closes the transport. */
void ws_traffic_close(ws_traffic *traffic);

#include "traffic.h"

#include <errno.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

/* A refused post is retried when a piece is done, or after a quarter of the time that the link has been blocked. */
#define MIN_RETRY_NS (1 * NS_PER_MS)
#define MAX_RETRY_NS (100 * NS_PER_MS)
/* Where the thread carries the bytes, one link at a time is the favourite, and has the thread to itself for as long as it
 * keeps up this rate. One stream suits the caches better: over tcp on loopback, by about 7%. A link that is slower or
 * stalls holds the others up by no more than the credit. */
#define FAVOURITE_BYTES_PER_NS 1.25
#define FAVOURITE_CREDIT_NS (5 * NS_PER_MS)
/* What a piece costs of its link's turn, at least. */
#define MIN_TURN_BYTES (8 << 10)

int64_t ws_now_ns(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec * INT64_C(1000000000) + now.tv_nsec;
}

static int64_t clamp(int64_t value, int64_t low, int64_t high) { return value < low ? low : value > high ? high : value; }

static void finish(ws_traffic *traffic, ws_op *op) {
    ws_hub_finish(traffic->hub, op->ticket, op->error);
    free(op);
}

/* ---- Pieces ---- */

/* Makes the operation's next piece, unless the link has no room for it. */
static ws_piece *next_piece(ws_traffic *traffic, ws_link *link, ws_op *op) {
    const ws_traits *traits = &traffic->traits;
    if (link->in_flight == traits->window || (traits->window_bytes && link->in_flight_bytes >= traits->window_bytes))
        return NULL;
    if (!traffic->spare_pieces) traffic->spare_pieces = ws_new(sizeof(ws_piece));
    ws_piece *piece = traffic->spare_pieces, *next_spare = piece->next;
    memset(piece, 0, offsetof(ws_piece, runs));
    piece->traffic = traffic, piece->link = link, piece->op = op;
    piece->pin = NULL, piece->slot = NULL, piece->nbytes = 0;
    if (!ws_op_cut(op, piece)) return NULL;

    traffic->spare_pieces = next_spare;
    if ((piece->next = traffic->pieces)) piece->next->previous = &piece->next;
    *(piece->previous = &traffic->pieces) = piece;
    op->begun = true;
    op->pieces++;
    piece->last = op->cut;
    return piece;
}

static void release(ws_piece *piece) {
    ws_traffic *traffic = piece->traffic;
    ws_sources_release(&traffic->sources, piece);
    if ((*piece->previous = piece->next)) piece->next->previous = piece->previous;
    piece->next = traffic->spare_pieces;
    traffic->spare_pieces = piece;
    if (!--piece->op->pieces && piece->op->orphaned) finish(traffic, piece->op);
}

void ws_piece_done(ws_piece *piece, int error) {
    ws_link *link = piece->link;
    if (!piece->op->error) piece->op->error = error;
    if (link) {
        link->in_flight--, link->in_flight_bytes -= piece->nbytes;
        if (!link->error) link->error = error;
        if (!error) ws_link_step(link);
    }
    piece->traffic->pieces_done++;
    release(piece);
}

/* ---- Links ---- */

static void finish_delivered(ws_traffic *traffic, ws_link *link) {
    for (ws_op *op; (op = link->ops) && op->cut && !op->pieces;) {
        link->ops = op->next;
        finish(traffic, op);
    }
}

static void drop_unposted(ws_link *link, int error) {
    link->unposted->op->error = error;
    release(link->unposted);
    link->unposted = NULL;
}

/* An operation fails only when the NIC has let go of its sources. */
static void tear_down(ws_traffic *traffic, ws_link *link) {
    ws_link **at = &traffic->links;
    while (*at && *at != link) at = &(*at)->next;
    if (!*at) return;
    *at = link->next;
    traffic->sources.num_writers -= link->nbytes > 0;
    if (traffic->favourite == link) traffic->favourite = NULL;

    if (link->unposted) drop_unposted(link, link->error);
    finish_delivered(traffic, link);
    for (ws_op *op = link->ops; op; op = op->next) op->error = op->error ?: link->error;
    bool stopped = !link->state || traffic->transport->disconnect(traffic->state, link);
    for (ws_piece *piece = traffic->pieces, *next; piece; piece = next) {
        next = piece->next;
        if (piece->link != link) continue;
        if (stopped) release(piece);
        else piece->link = NULL;
    }
    for (ws_op *op; (op = link->ops);) {
        link->ops = op->next;
        if (!(op->orphaned = op->pieces)) finish(traffic, op);
    }
    ws_hub_finish(traffic->hub, link->ticket, link->error);
}

void ws_traffic_connect(ws_traffic *traffic, ws_link *link) {
    link->traits = &traffic->traits;
    link->sources = &traffic->sources;
    link->next = traffic->links;
    traffic->links = link;
    traffic->sources.num_writers += link->nbytes > 0;
    link->error = traffic->transport->connect(traffic->state, link);
}

void ws_traffic_disconnect(ws_traffic *traffic, ws_link *link) {
    if (!link->error) link->error = ECANCELED;
    tear_down(traffic, link);
}

void ws_traffic_submit(ws_traffic *traffic, ws_link *link, ws_op *op) {
    if (link->error) {
        tear_down(traffic, link);
        op->error = link->error;
        finish(traffic, op);
        return;
    }
    *(link->ops ? &link->ops_tail->next : &link->ops) = op;
    link->ops_tail = op;
}

void ws_traffic_cancel(ws_link *link, const uint32_t *imm) {
    for (ws_op *op = link->ops; op; op = op->next) {
        if (op->kind != WS_OP_WRITE || (imm && !(op->signals && op->signal.imm == *imm))) continue;
        if (link->unposted && link->unposted->op == op) drop_unposted(link, WS_CANCELLED);
        if (!op->cut) op->error = WS_CANCELLED;
        op->cut = true;
    }
}

/* ---- Turns ---- */

static void credit(ws_traffic *traffic, ws_link *link, bool last, int64_t nbytes) {
    if (last) {
        if (traffic->favourite == link) traffic->favourite = NULL;
    } else if (!traffic->favourite) {
        traffic->favourite = link;
        traffic->favoured_until_ns = ws_now_ns() + FAVOURITE_CREDIT_NS;
    } else if (traffic->favourite == link) {
        int64_t now = ws_now_ns(), left = traffic->favoured_until_ns - now;
        left = clamp(left, -FAVOURITE_CREDIT_NS, FAVOURITE_CREDIT_NS) + nbytes / FAVOURITE_BYTES_PER_NS;
        traffic->favoured_until_ns = now + clamp(left, -FAVOURITE_CREDIT_NS, FAVOURITE_CREDIT_NS);
    }
}

/* Posts the piece that is ready. Returns when the link next has work. */
static int64_t post(ws_traffic *traffic, ws_link *link) {
    if (link->retry_at_ns && traffic->pieces_done == link->pieces_done_then && ws_now_ns() < link->retry_at_ns)
        return link->retry_at_ns;
    ws_piece *piece = link->unposted;
    bool last = piece->last;
    int64_t nbytes = piece->nbytes;

    link->in_flight++, link->in_flight_bytes += nbytes;
    int error = traffic->transport->post(traffic->state, piece);
    if (!error) {
        if (traffic->traits.cpu_bound) credit(traffic, link, last, nbytes);
        link->unposted = NULL;
        link->blocked_since_ns = link->retry_at_ns = 0;
        return 0;
    }
    link->in_flight--, link->in_flight_bytes -= nbytes;
    if (error != EAGAIN) {
        link->error = error;
        return 0;
    }
    int64_t now = ws_now_ns();
    if (!link->blocked_since_ns) link->blocked_since_ns = now;
    link->pieces_done_then = traffic->pieces_done;
    return link->retry_at_ns = now + clamp((now - link->blocked_since_ns) / 4, MIN_RETRY_NS, MAX_RETRY_NS);
}

/* Does one piece's worth, and adds that to `nbytes`. Returns when the link next has work. */
static int64_t step(ws_traffic *traffic, ws_link *link, int64_t *nbytes) {
    if (!link->unposted) {
        ws_op *op = link->ops;
        while (op && op->cut) op = op->next;
        if (!op || !link->ready) return WS_NEVER;
        if (link->mapped && op->left_bytes && !op->on_device) {
            *nbytes += op->left_bytes;
            ws_op_store(op, link->mapped);
            *nbytes -= op->left_bytes;
            ws_link_step(link);
            if (op->left_bytes) return 0;
        }
        /* A first piece never waits, so neither do messages and small writes. */
        if (op->begun && traffic->favourite && traffic->favourite != link && ws_now_ns() < traffic->favoured_until_ns)
            return traffic->favoured_until_ns;
        if (!(link->unposted = next_piece(traffic, link, op))) return link->error ? 0 : WS_NEVER;
    }
    *nbytes += link->unposted->nbytes < MIN_TURN_BYTES ? MIN_TURN_BYTES : link->unposted->nbytes;
    return post(traffic, link);
}

int64_t ws_traffic_turn(ws_traffic *traffic, ws_link *link) {
    int64_t due_ns = 0;
    for (int64_t nbytes = 0; !due_ns && !link->error && nbytes < WS_PIECE_BYTES;) {
        due_ns = step(traffic, link, &nbytes);
        finish_delivered(traffic, link);
    }
    if (!link->error) return due_ns;
    tear_down(traffic, link);
    return 0; /* Disconnecting may have finished pieces of other links. */
}

int64_t ws_traffic_round(ws_traffic *traffic) {
    int64_t due_ns = WS_NEVER;
    for (ws_link *link = traffic->links, *next; link; link = next) {
        next = link->next;
        int64_t link_due_ns = ws_traffic_turn(traffic, link);
        if (link_due_ns < due_ns) due_ns = link_due_ns;
    }
    return due_ns;
}

void ws_traffic_close(ws_traffic *traffic) {
    if (traffic->transport->stop) traffic->transport->stop(traffic->state);
    while (traffic->pieces) release(traffic->pieces);
    for (ws_piece *piece; (piece = traffic->spare_pieces); free(piece)) traffic->spare_pieces = piece->next;
    ws_sources_close(&traffic->sources);
    traffic->transport->close(traffic->state);
}

/* The sending side of a port. A link makes its connection when it has a piece and none, be that the first time or after
 * a failure that cost nothing.
 *
 * Each has a completion queue of its own, so a stalled link takes no room from the others, and no completion outlives
 * its link. */
#include "verbs.h"

#ifdef WS_HAS_VERBS

#include <stdlib.h>

/* Enough for a frame that is only a signal. The NIC then need not fetch it. */
#define INLINE_BYTES 64

struct verbs_link {
    verbs_socket socket;
    verbs_link *next, **previous; /* in the port's `busy_links` while the NIC has some of its pieces, else in `links` */
    ws_link *link;

    enum { UNCONNECTED, DIALLING, INTRODUCED, CONNECTED } phase;
    verbs_queue queue;
    struct ibv_qp *qp;
    verbs_card ours;
    int epoch;
    uint32_t inline_bytes;

    /* A ring. Those before `completed` are over, and those before `posted` have gone to the NIC. */
    ws_piece *pieces[VERBS_WINDOW];
    uint64_t completed, posted, taken;

    ws_piece *flush;
    bool flush_sent, flush_answered; /* in either order */
};

static void file_under(verbs_link **list, verbs_link *v) {
    LIST_DROP(v);
    LIST_ADD(list, v);
}

/* Afterwards the NIC reads none of its pieces. */
static void hang_up(verbs_port *port, verbs_link *v) {
    if (v->qp) ibv.destroy_qp(v->qp);
    if (v->queue.cq) ibv.destroy_cq(v->queue.cq);
    verbs_socket_close(&v->socket, port->epoll);
    v->qp = NULL, v->queue.cq = NULL, v->phase = UNCONNECTED;
    file_under(&port->links, v);
}

static void break_link(verbs_port *port, verbs_link *v, int error) {
    if (!v->link->error) v->link->error = error;
    hang_up(port, v);
}

/* ---- Posting ---- */

/* One chain of work requests, of which only the last reports. */
static int post_piece(verbs_link *v, const ws_piece *piece) {
    struct ibv_sge sources[WS_MAX_RUNS];
    struct ibv_send_wr requests[WS_MAX_RUNS], *last = requests, *refused;
    *last = (struct ibv_send_wr){.opcode = IBV_WR_SEND}; /* A flush is an empty frame. */
    for (int i = 0; i < piece->num_runs; i++) {
        const ws_run *run = &piece->runs[i];
        sources[i] = (struct ibv_sge){(uintptr_t)run->source, run->nbytes, ((struct ibv_mr *)piece->handle)->lkey};
        last = &requests[i];
        *last = (struct ibv_send_wr){.next = last + 1, .sg_list = &sources[i], .num_sge = 1,
                                     .opcode = piece->kind == WS_WRITE ? IBV_WR_RDMA_WRITE : IBV_WR_SEND,
                                     .wr.rdma = {v->socket.card.base + run->offset, v->socket.card.rkey}};
    }
    last->next = NULL;
    last->send_flags = IBV_SEND_SIGNALED;
    if (piece->kind == WS_FRAME && piece->runs[0].nbytes <= v->inline_bytes) last->send_flags |= IBV_SEND_INLINE;
    if (piece->signals) last->opcode = IBV_WR_RDMA_WRITE_WITH_IMM, last->imm_data = htobe32(piece->imm);
    return ibv_post_send(v->qp, requests, &refused);
}

/* A chain that is refused may have begun, so the link breaks with its pieces in the ring, and their sources in place. */
static void post_taken(verbs_port *port, verbs_link *v) {
    if (v->completed == v->posted && v->posted < v->taken) file_under(&port->busy_links, v);
    for (int error; v->posted < v->taken;)
        if ((error = post_piece(v, v->pieces[v->posted++ % VERBS_WINDOW]))) return break_link(port, v, error);
}

static void dial(verbs_port *port, verbs_link *v) {
    v->phase = DIALLING;
    int error = verbs_socket_dial(&v->socket, port->epoll, &v->link->address);
    if (error) break_link(port, v, error);
}

int verbs_post(void *state, ws_piece *piece) {
    verbs_link *v = piece->link->state;
    if (piece->kind == WS_FLUSH && v->flush) return EAGAIN;
    if (piece->kind == WS_FLUSH) v->flush = piece, v->flush_sent = v->flush_answered = false;
    v->pieces[v->taken++ % VERBS_WINDOW] = piece;
    if (v->phase == CONNECTED) post_taken(state, v);
    else if (v->phase == UNCONNECTED) dial(state, v);
    return 0;
}

/* ---- Completions ---- */

static int errno_of(enum ibv_wc_status status) {
    switch (status) {
    case IBV_WC_REM_ACCESS_ERR:
        return EFAULT;
    case IBV_WC_RETRY_EXC_ERR:
        return ETIMEDOUT;
    default:
        return ECOMM;
    }
}

static void advance_flush(verbs_link *v, bool *step) {
    *step = true;
    if (!v->flush_sent || !v->flush_answered) return;
    ws_piece_done(v->flush, 0);
    v->flush = NULL;
}

static bool reap(verbs_port *port, verbs_link *v) {
    struct ibv_wc done[VERBS_WINDOW];
    if (v->phase != CONNECTED || v->completed == v->posted) return false;
    int count = ibv_poll_cq(v->queue.cq, VERBS_WINDOW, done), error = count < 0 ? ECOMM : 0;
    for (int i = 0; i < count && !error; i++) {
        if (done[i].status != IBV_WC_SUCCESS) {
            error = errno_of(done[i].status);
        } else {
            ws_piece *piece = v->pieces[v->completed++ % VERBS_WINDOW];
            if (piece == v->flush) advance_flush(v, &v->flush_sent);
            else ws_piece_done(piece, 0);
        }
    }
    if (error) break_link(port, v, error);
    else if (v->completed == v->posted) file_under(&port->links, v);
    return count;
}

bool verbs_links_reap(verbs_port *port, bool arm) {
    bool any = false;
    for (verbs_link *v = port->busy_links, *next; v; v = next) {
        next = v->next;
        if (arm) verbs_queue_arm(&v->queue);
        any |= reap(port, v);
    }
    return any;
}

/* ---- Failures ---- */

/* At either end. What became of a piece in flight cannot be known, and sending it again could count it twice. */
static void on_qp_failure(verbs_port *port, verbs_socket *socket, int error) {
    verbs_link *v = (verbs_link *)socket;
    reap(port, v);
    if (v->link->error || v->completed < v->posted || (v->flush && v->phase == CONNECTED))
        return break_link(port, v, error);
    hang_up(port, v);
    if (v->posted < v->taken) dial(port, v);
}

static void review(verbs_port *port, verbs_link *list) {
    for (verbs_link *v = list, *next; v; v = next) {
        next = v->next;
        if (v->qp && v->epoch != port->nic.epoch) on_qp_failure(port, &v->socket, port->nic.dead ? ENODEV : ENETRESET);
    }
}

void verbs_links_review(verbs_port *port) {
    review(port, port->busy_links);
    review(port, port->links);
}

/* ---- Connecting ---- */

static int introduce(verbs_port *port, verbs_link *v) {
    /* When a queue pair fails, all its work requests report. */
    int depth = port->traits.window * (v->link->direct ? port->traits.max_runs : 1);
    int error = verbs_socket_dialled(&v->socket, port->epoll) ?: verbs_queue_open(&port->nic, &v->queue, depth);
    if (error) return error;
    struct ibv_qp_init_attr wanted = {.qp_context = &v->socket, .send_cq = v->queue.cq, .recv_cq = v->queue.cq,
                                      .cap = {.max_send_wr = depth, .max_recv_wr = 1, .max_send_sge = 1,
                                              .max_recv_sge = 1, .max_inline_data = INLINE_BYTES}};
    if ((error = verbs_qp_open(&port->nic, &wanted, 0, &v->qp, &v->ours))) return error;
    v->ours.key = v->link->key;
    v->inline_bytes = wanted.cap.max_inline_data, v->epoch = port->nic.epoch, v->phase = INTRODUCED;
    return verbs_socket_send(&v->socket, &v->ours, sizeof v->ours);
}

static int read_answer(verbs_port *port, verbs_link *v) {
    const verbs_card *theirs = &v->socket.card;
    int error = verbs_socket_read_card(&v->socket);
    if (error) return error;
    if (theirs->key != v->link->key || theirs->error < 0 || theirs->error == WS_CANCELLED) return EPROTO;
    error = theirs->error ?: verbs_card_check(&port->nic, theirs) ?: verbs_qp_connect(&port->nic, v->qp, &v->ours, theirs);
    if (error) return error;
    v->phase = CONNECTED;
    post_taken(port, v);
    return 0;
}

static int read_news(verbs_port *port, verbs_link *v) {
    char news;
    int error = verbs_socket_read_byte(&v->socket, &news);
    reap(port, v);
    if (error || v->link->error) return error;
    if (news == VERBS_QP_FAILED) on_qp_failure(port, &v->socket, ECOMM);
    else if (news == VERBS_FLUSHED && v->flush) advance_flush(v, &v->flush_answered);
    else return EPROTO;
    return 0;
}

static void on_ready(verbs_port *port, verbs_socket *socket) {
    verbs_link *v = (verbs_link *)socket;
    int error = v->phase == DIALLING ? introduce(port, v)
                : v->phase == INTRODUCED ? read_answer(port, v) : read_news(port, v);
    if (error && error != VERBS_LATER) break_link(port, v, error);
}

int verbs_connect(void *state, ws_link *link) {
    verbs_link *v = link->state = ws_new(sizeof *v);
    v->socket = (verbs_socket){.fd = -1, .on_ready = on_ready, .on_qp_failure = on_qp_failure};
    v->link = link;
    LIST_ADD(&((verbs_port *)state)->links, v);
    link->ready = true;
    return 0;
}

bool verbs_disconnect(void *state, ws_link *link) {
    verbs_link *v = link->state;
    hang_up(state, v);
    LIST_DROP(v);
    free(v);
    link->state = NULL;
    return true;
}

#endif

/* The receiving side of a port: its listener, its stocks of receives, and a queue pair for each link that calls. */
#include "verbs.h"

#ifdef WS_HAS_VERBS

#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

#include "engine/traffic.h"

/* All links share two stocks, so memory does not grow with their number. Regions have their own, since a write with an
 * immediate takes a receive too, and must not wait behind a flood of messages. Together they stay within RECEIVE_BYTES
 * (transports.py). Untuned. */
#define REGION_RECEIVES 96
#define MAILBOX_RECEIVES 112
#define MAILBOX_RECEIVE_BYTES (WS_MAX_MESSAGE_BYTES + 4096)

#define BATCH 16
#define BUCKETS 1024
/* Connections that have not shown a key. One more pushes the oldest out. */
#define MAX_STRANGERS 64
/* After running out of descriptors. */
#define ACCEPT_PAUSE_NS (100 * NS_PER_MS)
/* A queue pair that is stopped in the middle of a frame gives that receive back a moment later, and never if it has been
 * destroyed by then. Not every device has the event that says when. */
#define RETIREMENT_NS (200 * NS_PER_MS)

enum { FOR_REGIONS, FOR_MAILBOXES, NUM_STOCKS };

typedef struct {
    struct ibv_srq *srq;
    struct ibv_mr *mr;
    char *buffers;
    int count, buffer_bytes;
} stock;

typedef struct door {
    struct door *next, **previous;
    ws_inbox *inbox;
    struct ibv_mr *mr; /* if it is direct */
} door;

/* The far end of a link. It is a stranger, then admitted with a queue pair, and then retired without its socket. */
typedef struct caller {
    verbs_socket socket;
    struct caller *next, **previous, *next_in_bucket;
    struct ibv_qp *qp;
    door *door; /* NULL once that has closed */
    int epoch;
    int64_t destroy_at_ns;
} caller;

struct verbs_inboxes {
    verbs_socket listener;
    ws_address address;
    verbs_queue queue;
    stock stocks[NUM_STOCKS];
    door *doors;
    caller *strangers, *admitted, *retired; /* newest first */
    caller *by_qp_number[BUCKETS];
    int64_t accept_at_ns, destroy_at_ns;
};

/* ---- Stocks ---- */

/* A receive's id is its index times NUM_STOCKS, plus its stock. */
static char *buffer_of(const verbs_inboxes *in, uint64_t id) {
    const stock *s = &in->stocks[id % NUM_STOCKS];
    return s->buffers + id / NUM_STOCKS * s->buffer_bytes;
}

static int restock(verbs_inboxes *in, uint64_t id) {
    stock *s = &in->stocks[id % NUM_STOCKS];
    struct ibv_sge buffer = {(uintptr_t)buffer_of(in, id), s->buffer_bytes, s->mr->lkey};
    struct ibv_recv_wr request = {.wr_id = id, .sg_list = &buffer, .num_sge = 1}, *refused;
    return ibv_post_srq_recv(s->srq, &request, &refused);
}

static int open_stock(verbs_port *port, int kind, int count, int buffer_bytes) {
    verbs_nic *nic = &port->nic;
    stock *s = &port->inboxes->stocks[kind];
    *s = (stock){.count = smaller(count, smaller(nic->limits.max_srq_wr, nic->limits.max_cqe / NUM_STOCKS)),
                 .buffer_bytes = buffer_bytes};
    int64_t nbytes = (int64_t)s->count * buffer_bytes;
    char *buffers = mmap(NULL, nbytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (buffers == MAP_FAILED) return errno;
    s->buffers = buffers;
    madvise(buffers, nbytes, MADV_DONTFORK);
    madvise(buffers, nbytes, MADV_HUGEPAGE);
    int error = verbs_register(nic, &(ws_memory){(int64_t)buffers, nbytes, .dmabuf = -1}, IBV_ACCESS_LOCAL_WRITE, &s->mr);
    if (error) return error;
    if (!(s->srq = ibv.create_srq(nic->pd, &(struct ibv_srq_init_attr){.attr = {s->count, .max_sge = 1}})))
        return errno ?: EIO;
    for (int index = 0; index < s->count && !error; index++) error = restock(port->inboxes, index * NUM_STOCKS + kind);
    return error;
}

static void close_stock(stock *s) {
    if (s->srq) ibv.destroy_srq(s->srq);
    if (s->mr) ibv.dereg_mr(s->mr);
    if (s->buffers) munmap(s->buffers, (size_t)s->count * s->buffer_bytes);
}

/* ---- Letting callers go ---- */

static caller **place_of(verbs_inboxes *in, uint32_t qp_number) {
    caller **at = &in->by_qp_number[qp_number % BUCKETS];
    while (*at && (*at)->qp->qp_num != qp_number) at = &(*at)->next_in_bucket;
    return at;
}

/* Its queue pair takes nothing more. What it has taken still counts, since the link may have been told so. */
static void dismiss(verbs_port *port, caller *c) {
    verbs_inboxes *in = port->inboxes;
    if (c->destroy_at_ns) return;
    if (c->qp) ibv.modify_qp(c->qp, &(struct ibv_qp_attr){.qp_state = IBV_QPS_ERR}, IBV_QP_STATE);
    verbs_socket_close(&c->socket, port->epoll);
    LIST_DROP(c);
    if (!c->qp) return free(c);
    LIST_ADD(&in->retired, c);
    c->destroy_at_ns = ws_now_ns() + RETIREMENT_NS;
    in->destroy_at_ns = smaller(in->destroy_at_ns, c->destroy_at_ns);
}

static void on_qp_failure(verbs_port *port, verbs_socket *socket, int error) {
    if (socket->fd >= 0) verbs_socket_send(socket, &(char){VERBS_QP_FAILED}, 1);
    dismiss(port, (caller *)socket);
}

static void destroy(verbs_inboxes *in, caller *c) {
    *place_of(in, c->qp->qp_num) = c->next_in_bucket;
    ibv.destroy_qp(c->qp);
    LIST_DROP(c);
    free(c);
}

void verbs_inboxes_review(verbs_port *port) {
    for (caller *c = port->inboxes->admitted, *next; c; c = next) {
        next = c->next;
        if (c->epoch != port->nic.epoch) on_qp_failure(port, &c->socket, 0);
    }
}

/* ---- Completions ---- */

static void act_on(verbs_port *port, caller *c, const struct ibv_wc *done) {
    if (done->status != IBV_WC_SUCCESS) return on_qp_failure(port, &c->socket, 0);
    if (!c->door) return;
    ws_inbox *inbox = c->door->inbox;
    if (done->opcode == IBV_WC_RECV_RDMA_WITH_IMM) ws_inbox_arrive(port->hub, inbox, be32toh(done->imm_data));
    else if (done->byte_len) ws_frame_receive(port->hub, inbox, buffer_of(port->inboxes, done->wr_id), done->byte_len);
    /* An empty frame is a flush. */
    else if (ws_inbox_settle(inbox) || verbs_socket_send(&c->socket, &(char){VERBS_FLUSHED}, 1)) dismiss(port, c);
}

bool verbs_inboxes_reap(verbs_port *port, bool arm) {
    verbs_inboxes *in = port->inboxes;
    struct ibv_wc done[BATCH];
    if (arm) verbs_queue_arm(&in->queue);
    int count = ibv_poll_cq(in->queue.cq, BATCH, done);
    for (int i = 0; i < count; i++) {
        caller *c = *place_of(in, done[i].qp_num);
        if (c) act_on(port, c, &done[i]);
        restock(in, done[i].wr_id);
    }
    return count > 0;
}

/* Handles at least the completions that there are now. */
static void drain(verbs_port *port) {
    for (int left = REGION_RECEIVES + MAILBOX_RECEIVES; left > 0 && verbs_inboxes_reap(port, false);) left -= BATCH;
}

/* Completions name their queue pair by a number that will be reused, so none may outlive it. */
static void destroy_retired(verbs_port *port, int64_t now_ns) {
    verbs_inboxes *in = port->inboxes;
    drain(port);
    in->destroy_at_ns = WS_NEVER;
    for (caller *c = in->retired, *next; c; c = next) {
        next = c->next;
        if (c->destroy_at_ns <= now_ns) destroy(in, c);
        else in->destroy_at_ns = now_ns + RETIREMENT_NS;
    }
    drain(port);
}

/* ---- Letting callers in ---- */

static int admit(verbs_port *port, caller *c, door *d, verbs_card *ours) {
    verbs_inboxes *in = port->inboxes;
    struct ibv_qp_init_attr wanted = {.qp_context = &c->socket, .send_cq = in->queue.cq, .recv_cq = in->queue.cq,
                                      .srq = in->stocks[d->inbox->num_segments ? FOR_REGIONS : FOR_MAILBOXES].srq,
                                      .cap = {.max_send_wr = 1, .max_send_sge = 1}};
    int error = verbs_card_check(&port->nic, &c->socket.card)
                    ?: verbs_qp_open(&port->nic, &wanted, d->mr ? IBV_ACCESS_REMOTE_WRITE : 0, &c->qp, ours);
    if (c->qp) *place_of(in, c->qp->qp_num) = c;
    if (error) return error;
    c->door = d, c->epoch = port->nic.epoch;
    LIST_DROP(c);
    LIST_ADD(&in->admitted, c);
    if (d->mr) ours->base = d->inbox->memory.pointer, ours->rkey = d->mr->rkey;
    return verbs_qp_connect(&port->nic, c->qp, ours, &c->socket.card);
}

static void on_caller_ready(verbs_port *port, verbs_socket *socket) {
    caller *c = (caller *)socket;
    /* A link sends its card and nothing else. */
    int error = c->qp ? ECONNRESET : verbs_socket_read_card(socket);
    if (error == VERBS_LATER) return;
    door *d = error ? NULL : port->inboxes->doors;
    while (d && d->inbox->key != socket->card.key) d = d->next;
    if (!d) return dismiss(port, c);

    verbs_card ours = {VERBS_MAGIC};
    error = admit(port, c, d, &ours);
    ours.key = d->inbox->key, ours.error = error;
    if (verbs_socket_send(socket, &ours, sizeof ours) || error) dismiss(port, c);
}

static void accept_some(verbs_port *port, verbs_socket *listener) {
    verbs_inboxes *in = port->inboxes;
    in->accept_at_ns = 0;
    for (int i = 0; i < BATCH; i++) {
        caller *c = ws_new(sizeof *c);
        c->socket = (verbs_socket){.on_ready = on_caller_ready, .on_qp_failure = on_qp_failure};
        int error = verbs_socket_accept(&c->socket, port->epoll, listener);
        if (error) {
            in->accept_at_ns = error == EAGAIN ? WS_NEVER : ws_now_ns() + ACCEPT_PAUSE_NS;
            return free(c);
        }
        LIST_ADD(&in->strangers, c);
        on_caller_ready(port, &c->socket);
        caller *surplus = in->strangers;
        for (int kept = 0; surplus && kept < MAX_STRANGERS; kept++) surplus = surplus->next;
        if (surplus) dismiss(port, surplus);
    }
}

int64_t verbs_inboxes_tidy(verbs_port *port, int64_t now_ns) {
    verbs_inboxes *in = port->inboxes;
    if (in->destroy_at_ns <= now_ns) destroy_retired(port, now_ns);
    if (in->accept_at_ns <= now_ns) accept_some(port, &in->listener);
    return smaller(in->accept_at_ns, in->destroy_at_ns);
}

/* ---- Inboxes ---- */

int verbs_listen(void *state, ws_inbox *inbox) {
    verbs_port *port = state;
    struct ibv_mr *mr = NULL;
    int access = IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_WRITE;
    int error = inbox->direct ? verbs_register(&port->nic, &inbox->memory, access, &mr) : 0;
    if (error && !inbox->memory.on_device) return error;
    inbox->direct = mr != NULL;
    inbox->address = port->inboxes->address;
    door *d = inbox->state = ws_new(sizeof *d);
    d->inbox = inbox, d->mr = mr;
    LIST_ADD(&port->inboxes->doors, d);
    return 0;
}

void verbs_unlisten(void *state, ws_inbox *inbox) {
    verbs_port *port = state;
    door *d = inbox->state;
    for (caller *c = port->inboxes->admitted, *next; c; c = next) {
        next = c->next;
        if (c->door == d) dismiss(port, c);
    }
    for (caller *c = port->inboxes->retired; c; c = c->next)
        if (c->door == d) c->door = NULL;
    /* This returns only when the NIC has let go of the memory. */
    if (d->mr) ibv.dereg_mr(d->mr);
    LIST_DROP(d);
    free(d);
}

/* ---- Opening and closing ---- */

bool verbs_inboxes_open(verbs_port *port, const char *host, char *error) {
    verbs_inboxes *in = port->inboxes = ws_new(sizeof *in);
    in->listener = (verbs_socket){.fd = -1, .on_ready = accept_some};
    in->accept_at_ns = in->destroy_at_ns = WS_NEVER;
    if (!verbs_socket_listen(&in->listener, port->epoll, host, &in->address, error)) return false;
    int failure = open_stock(port, FOR_REGIONS, REGION_RECEIVES, WS_PIECE_BYTES)
                      ?: open_stock(port, FOR_MAILBOXES, MAILBOX_RECEIVES, MAILBOX_RECEIVE_BYTES)
                      ?: verbs_queue_open(&port->nic, &in->queue, in->stocks[0].count + in->stocks[1].count);
    if (failure)
        snprintf(error, WS_ERROR_BYTES, "cannot post receives on %s: %s; set `ulimit -l unlimited`, and see `dmesg`",
                 port->nic.context->device->name, strerror(failure));
    return !failure;
}

void verbs_inboxes_close(verbs_port *port) {
    verbs_inboxes *in = port->inboxes;
    if (!in) return;
    verbs_socket_close(&in->listener, port->epoll);
    while (in->strangers) dismiss(port, in->strangers);
    while (in->retired) destroy(in, in->retired);
    for (int kind = 0; kind < NUM_STOCKS; kind++) close_stock(&in->stocks[kind]);
    if (in->queue.cq) ibv.destroy_cq(in->queue.cq);
    free(in);
}

#endif

/* The `tcp` transport, on libfabric's native TCP provider, which delivers in order.
 *
 * Each inbox and each link has an endpoint of its own. Closing an endpoint is the only thing that stops a write in
 * progress, so this is what lets one region be revoked, or one stalled link be dropped, without touching the others. */
#include "fabric.h"

#ifndef WS_HAS_FABRIC

const ws_transport ws_tcp = {.open = ws_fabric_absent};

#else

#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/socket.h>
#include <unistd.h>

#include "engine/traffic.h"

/* An inbox's ring: the buffers that it keeps posted for frames. */
#define NUM_BUFFERS 16
#define MAX_RUNS 4
/* Not sooner, because callers connect again at once, and libfabric 1.17 leaks a little with every endpoint. */
#define KNOCK_AFTER_NS (INT64_C(3000) * NS_PER_MS)

/* A link asks with FLUSH, followed by its own address. The inbox's answer is a header alone. */
enum { FLUSH = WS_FRAME_OWN };

typedef struct endpoint endpoint;

typedef struct {
    struct fi_context2 context;
    endpoint *owner;
    char *bytes;
} buffer;

struct endpoint {
    ws_endpoint base;
    size_t buffer_bytes;
    buffer buffers[NUM_BUFFERS];

    ws_inbox *inbox; /* of a listening endpoint */
    struct fid_mr *mr;
    char *ring;

    ws_link *link; /* of the others */
    fi_addr_t peer;
    bool connected;
    int knocker; /* see `knock` */
    ws_piece *flush;
    int flush_awaits; /* the question's completion, and the answer */
    ws_frame_header answer;
    struct {
        ws_frame_header header;
        char address[WS_MAX_ADDRESS_BYTES];
    } question;
};

static int post_buffer(buffer *b) {
    endpoint *e = b->owner;
    return e->base.ep ? ws_fabric_errno(fi_recv(e->base.ep, b->bytes, e->buffer_bytes, NULL, FI_ADDR_UNSPEC, b)) : 0;
}

static void close_endpoint(ws_fabric *f, endpoint *e) {
    ws_endpoint_close(f, &e->base);
    if (e->mr) fi_close(&e->mr->fid);
    if (e->ring) munmap(e->ring, NUM_BUFFERS * e->buffer_bytes);
    free(e);
}

/* ---- The inbox's side ---- */

static int start_listening(ws_fabric *f, endpoint *e, ws_inbox *inbox) {
    e->inbox = inbox;
    e->buffer_bytes = inbox->num_segments ? WS_PIECE_BYTES : sizeof(ws_frame_header) + WS_MAX_MESSAGE_BYTES;
    char *ring = mmap(NULL, NUM_BUFFERS * e->buffer_bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (ring == MAP_FAILED) return errno;
    e->ring = ring;
    int error = ws_endpoint_open(f, &e->base);
    inbox->direct &= !inbox->device;
    if (!error && inbox->direct) error = ws_fabric_register(f, &inbox->memory, FI_REMOTE_WRITE, inbox->key, &e->mr);
    for (int i = 0; i < NUM_BUFFERS && !error; i++) {
        e->buffers[i] = (buffer){.owner = e, .bytes = e->ring + i * e->buffer_bytes};
        error = post_buffer(&e->buffers[i]);
    }
    inbox->address.nbytes = WS_MAX_ADDRESS_BYTES;
    return error ?: ws_fabric_errno(fi_getname(&e->base.ep->fid, inbox->address.bytes, &inbox->address.nbytes));
}

static int tcp_listen(void *state, ws_inbox *inbox) {
    int error = start_listening(state, inbox->state = ws_new(sizeof(endpoint)), inbox);
    if (error) close_endpoint(state, inbox->state);
    return error;
}

static void tcp_unlisten(void *state, ws_inbox *inbox) {
    ws_fabric_hang_up(state, &inbox->address);
    close_endpoint(state, inbox->state);
}

static void read_from_link(ws_fabric *f, endpoint *e, const char *frame, size_t nbytes) {
    ws_frame_header header = {0};
    if (nbytes >= sizeof header) memcpy(&header, frame, sizeof header);
    fi_addr_t asker;
    if (header.kind != FLUSH) ws_frame_receive(f->hub, e->inbox, frame, nbytes);
    else if (header.key == e->inbox->key && e->base.ep && !ws_inbox_settle(e->inbox) &&
             !ws_endpoint_add_peer(f, &e->base, frame + sizeof header, nbytes - sizeof header, &asker))
        fi_inject(e->base.ep, &header, sizeof header, asker);
}

/* ---- The link's side ---- */

static int tcp_connect(void *state, ws_link *link) {
    endpoint *e = link->state = ws_new(sizeof *e);
    e->link = link;
    e->knocker = -1;
    int error = ws_endpoint_open(state, &e->base)
                    ?: ws_endpoint_add_peer(state, &e->base, link->address.bytes, link->address.nbytes, &e->peer);
    link->ready = !error;
    return error;
}

static void stop_knocking(endpoint *e) {
    if (e->knocker >= 0) close(e->knocker);
    e->knocker = -1;
}

/* The provider tries to connect for ever, and never says why it failed. So a link that is slow to connect knocks with a
 * plain socket. Gives ECONNREFUSED if nobody listens there, and otherwise EAGAIN: a path that is down may be repaired. */
static int knock(endpoint *e) {
    struct sockaddr_storage peer = {0};
    memcpy(&peer, e->link->address.bytes, e->link->address.nbytes);
    int error = 0;
    if (e->knocker < 0) {
        e->knocker = socket(peer.ss_family, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0);
        if (connect(e->knocker, (struct sockaddr *)&peer, e->link->address.nbytes) && errno != EINPROGRESS) error = errno;
    } else {
        ssize_t nbytes = recv(e->knocker, &(char){0}, 1, 0);
        error = !nbytes ? ECONNRESET : nbytes < 0 && errno != EAGAIN ? errno : 0;
    }
    if (error) stop_knocking(e);
    return error == ECONNREFUSED ? error : EAGAIN;
}

static bool tcp_disconnect(void *state, ws_link *link) {
    endpoint *e = link->state;
    stop_knocking(e);
    /* A link's endpoint listens too, so a stranger may have connected to it. */
    ws_address own = {.nbytes = WS_MAX_ADDRESS_BYTES};
    if (e->base.ep && !fi_getname(&e->base.ep->fid, own.bytes, &own.nbytes)) ws_fabric_hang_up(state, &own);
    close_endpoint(state, e);
    link->state = NULL;
    return true;
}

static ssize_t post_flush(endpoint *e, ws_piece *piece) {
    size_t nbytes = sizeof e->question.address;
    ssize_t code = fi_getname(&e->base.ep->fid, e->question.address, &nbytes);
    if (!code && !e->buffer_bytes) {
        e->buffer_bytes = sizeof e->answer;
        e->buffers[0] = (buffer){.owner = e, .bytes = (char *)&e->answer};
        code = -post_buffer(&e->buffers[0]);
    }
    e->question.header = (ws_frame_header){e->link->key, FLUSH};
    struct iovec question = {&e->question, sizeof e->question.header + nbytes};
    struct fi_msg frame = {.msg_iov = &question, .iov_count = 1, .addr = e->peer, .context = piece};
    if (!code) code = fi_sendmsg(e->base.ep, &frame, FI_COMPLETION | FI_DELIVERY_COMPLETE);
    if (!code) e->flush = piece, e->flush_awaits = 2;
    return code;
}

static ssize_t post_runs(endpoint *e, ws_piece *piece) {
    struct iovec sources[MAX_RUNS];
    struct fi_rma_iov targets[MAX_RUNS];
    for (int i = 0; i < piece->num_runs; i++) {
        sources[i] = (struct iovec){(void *)piece->runs[i].source, piece->runs[i].nbytes};
        targets[i] = (struct fi_rma_iov){piece->runs[i].offset, piece->runs[i].nbytes, e->link->key};
    }
    /* Without delivery completion, a write that lands nowhere is reported as a success. The last piece's speaks for
     * all, since they arrive in order, and one that is refused ends the connection. */
    uint64_t flags = FI_COMPLETION | (piece->last ? FI_DELIVERY_COMPLETE : FI_INJECT_COMPLETE);
    if (piece->kind == WS_FRAME)
        return fi_sendmsg(e->base.ep, &(struct fi_msg){sources, .iov_count = 1, .addr = e->peer, .context = piece}, flags);
    struct fi_msg_rma write = {.msg_iov = sources, .iov_count = piece->num_runs, .addr = e->peer, .rma_iov = targets,
                               .rma_iov_count = piece->num_runs, .context = piece, .data = piece->imm};
    return fi_writemsg(e->base.ep, &write, flags | (piece->signals ? FI_REMOTE_CQ_DATA : 0));
}

static int tcp_post(void *state, ws_piece *piece) {
    endpoint *e = piece->link->state;
    if (piece->kind == WS_FLUSH && e->flush) return EAGAIN;
    ssize_t code = piece->kind == WS_FLUSH ? post_flush(e, piece) : post_runs(e, piece);
    /* The provider hides a lost connection behind endless EAGAIN. Our window is too small to cause one otherwise. */
    if (code == -FI_EAGAIN && e->connected) return ECONNRESET;
    int64_t since_ns = piece->link->blocked_since_ns;
    if (code == -FI_EAGAIN) return since_ns && ws_now_ns() - since_ns > KNOCK_AFTER_NS ? knock(e) : EAGAIN;
    stop_knocking(e);
    e->connected |= !code;
    return ws_fabric_errno(code);
}

static void advance_flush(endpoint *e) {
    if (!e->flush || --e->flush_awaits) return;
    ws_piece_done(e->flush, 0);
    e->flush = NULL;
}

/* ---- The port ---- */

static void complete(ws_fabric *f, const struct fi_cq_data_entry *entry) {
    if (entry->flags & FI_REMOTE_WRITE) {
        /* Only a host's memory is written directly, and that needs nothing of its inbox. */
        ws_signal signal = {.imm = entry->data, .share = WS_WHOLE};
        if (entry->flags & FI_REMOTE_CQ_DATA) ws_counter_arrive(f->hub, signal, 0);
    } else if (entry->flags & FI_RECV) {
        buffer *b = entry->op_context;
        endpoint *e = b->owner;
        if (e->inbox) read_from_link(f, e, b->bytes, entry->len);
        else if (entry->len == sizeof e->answer && e->answer.key == e->link->key) advance_flush(e);
        post_buffer(b);
    } else {
        ws_piece *piece = entry->op_context;
        if (piece->kind == WS_FLUSH) advance_flush(piece->link->state);
        else ws_piece_done(piece, 0);
    }
}

static void fail(ws_fabric *f, const struct fi_cq_err_entry *entry) {
    if (!entry->op_context || entry->flags & FI_REMOTE_WRITE) return;
    if (entry->flags & FI_RECV) {
        post_buffer(entry->op_context);
    } else {
        ws_link *link = ((ws_piece *)entry->op_context)->link;
        if (!link->error)
            link->error = entry->err == FI_ECANCELED || !entry->err ? ECONNRESET : ws_fabric_errno(-entry->err);
    }
}

static void tcp_close(void *state) {
    ws_fabric_close(state);
    free(state);
}

static void *tcp_open(const ws_site *site, ws_traits *traits, char *error) {
    ws_fabric *f = ws_new(sizeof *f);
    *f = (ws_fabric){.hub = site->hub, .complete = complete, .fail = fail};
    if (!ws_fabric_open_tcp(f, site->device, error)) {
        tcp_close(f);
        return NULL;
    }
    size_t sources = f->info->tx_attr->iov_limit, targets = f->info->tx_attr->rma_iov_limit;
    size_t max_runs = sources < targets ? sources : targets;
    /* With more bytes in the sockets they leave the cache: writes of 1 MiB lose 5% on loopback. */
    *traits = (ws_traits){.window = 16, .window_bytes = 2 << 20, .slots = 2,
                          .max_runs = max_runs < MAX_RUNS ? max_runs : MAX_RUNS,
                          .min_run_bytes = 64 << 10, .max_write_bytes = 1 << 20, .cpu_bound = true};
    return f;
}

const ws_transport ws_tcp = {
    .open = tcp_open,
    .close = tcp_close,
    .listen = tcp_listen,
    .unlisten = tcp_unlisten,
    .connect = tcp_connect,
    .disconnect = tcp_disconnect,
    .post = tcp_post,
    .poll = ws_fabric_poll,
    .wake = ws_fabric_wake,
};

#endif

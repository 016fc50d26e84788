#include "wire.h"

#include "transports/fabric.h"

#ifdef WS_HAS_FABRIC

#include <poll.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/eventfd.h>
#include <sys/mman.h>

#include "shuffle.h"
#include "table.h"
#include "engine/traffic.h"

#define MAX_PEERS (1 << 16)
/* For one peer, besides two for each of its links. So a frozen one costs a fixed amount. */
#define MAX_NOTES 1024
#define FRESH_BUFFERS 16
#define MAX_BUFFERS 256
#define POSTS_PER_BLOCK 256
#define LINGER_NS (50 * NS_PER_MS)
#define FRAME_GRACE_NS (500 * NS_PER_MS)
#define WRITE_GRACE_NS (INT64_C(60000) * NS_PER_MS)

/* Options that 1.17's headers lack, by their values in rdma/fi_endpoint.h and rdma/fi_ext.h. */
enum { CUDA_API_PERMITTED = 10, SHARED_MEMORY_PERMITTED = 11, EMULATED_WRITE = -(0xefa << 16) + 2 };

typedef struct post {
    struct fi_context2 context;
    struct post *next, **previous;
    ws_peer *peer; /* NULL once abandoned */
    ws_piece *piece;
    struct iovec source;
    void *descriptor, *own_descriptor;
    bool writes;
    uint32_t imm;
    ws_target target;
    char note[WS_MAX_NOTE_BYTES];
} post;

typedef struct {
    post *first, **end;
} post_list;

struct ws_peer {
    ws_entry entry;
    ws_address address;
    fi_addr_t handle;
    int users, most_users, notes, error;
    int64_t lost_ns;
    post_list waiting, posted;
    bool is_blocked;
    ws_peer *next_blocked;
};

/* Registered memory of the wire's own: a receive buffer, or posts. */
typedef struct block {
    struct fi_context2 context;
    struct block *next, *next_spare;
    char *bytes;
    size_t nbytes;
    struct fid_mr *mr;
    int64_t turn; /* how many receives were posted before it */
} block;

struct ws_wire {
    ws_fabric fabric;
    ws_endpoint endpoint;
    struct fid_eq *eq;
    ws_shuffler *shuffler;
    ws_wire_user *user;
    bool reaches_gpus, is_stopping;
    uint64_t keys;

    ws_table peers;
    ws_peer *blocked;
    post *spare_posts;
    int64_t num_posts; /* that have not ended */

    block *blocks, *spare_buffers;
    int num_buffers;
    int64_t turns, fresh_from;
};

/* ---- Memory ---- */

int ws_wire_register(ws_wire *wire, const ws_memory *memory, void **handle, ws_target *target) {
    if (memory->on_device && !wire->reaches_gpus) return ENOTSUP;
    struct fid_mr *mr;
    uint64_t access = target ? FI_REMOTE_WRITE : FI_SEND | FI_WRITE;
    int error = ws_fabric_register(&wire->fabric, memory, access, ++wire->keys, &mr);
    if (error) return error;
    /* Peers count from the stretch's own address with FI_MR_VIRT_ADDR, and otherwise from 0 (fi_mr(3)). */
    bool is_virtual = wire->fabric.info->domain_attr->mr_mode & FI_MR_VIRT_ADDR;
    if (target) *target = (ws_target){fi_mr_key(mr), is_virtual ? memory->pointer : 0};
    *handle = mr;
    return 0;
}

/* This is ibv_dereg_mr (efa_mr.c), after which the NIC refuses the key. */
void ws_wire_unregister(void *handle) { fi_close(&((struct fid_mr *)handle)->fid); }

static block *new_block(ws_wire *wire, size_t nbytes) {
    char *bytes = mmap(NULL, nbytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (bytes == MAP_FAILED) return NULL;
    madvise(bytes, nbytes, MADV_DONTFORK);
    struct fid_mr *mr;
    if (ws_fabric_register(&wire->fabric, &(ws_memory){(int64_t)bytes, nbytes}, FI_SEND | FI_RECV, ++wire->keys, &mr)) {
        munmap(bytes, nbytes);
        return NULL;
    }
    block *b = ws_new(sizeof *b);
    *b = (block){.next = wire->blocks, .bytes = bytes, .nbytes = nbytes, .mr = mr};
    return wire->blocks = b;
}

/* ---- Receiving ---- */

/* A long frame takes its buffer with its first packet, and keeps it while its sender is frozen, or for good if that
 * dies. Buffers are taken in the order of posting (fi_msg(3)), so only those after the last one to end count as fresh. */
static void stock(ws_wire *wire) {
    while (wire->turns - wire->fresh_from < FRESH_BUFFERS && !wire->is_stopping) {
        if (!wire->spare_buffers && wire->num_buffers < MAX_BUFFERS)
            wire->num_buffers += !!(wire->spare_buffers = new_block(wire, WS_PIECE_BYTES));
        block *b = wire->spare_buffers;
        if (!b || fi_recv(wire->endpoint.ep, b->bytes, b->nbytes, fi_mr_desc(b->mr), FI_ADDR_UNSPEC, b)) return;
        wire->spare_buffers = b->next_spare;
        b->turn = wire->turns++;
    }
}

static void take_back(ws_wire *wire, block *b) {
    if (b->turn >= wire->fresh_from) wire->fresh_from = b->turn + 1;
    b->next_spare = wire->spare_buffers;
    wire->spare_buffers = b;
}

/* ---- Peers ---- */

static bool is_same(const ws_address *a, const ws_address *b) {
    return a->nbytes == b->nbytes && !memcmp(a->bytes, b->bytes, a->nbytes);
}

int ws_wire_meet(ws_wire *wire, const ws_address *address, ws_peer **found) {
    uint64_t hash = 0xcbf29ce484222325; /* FNV-1a */
    for (size_t i = 0; i < address->nbytes; i++) hash = (hash ^ (uint8_t)address->bytes[i]) * 0x100000001b3;
    /* An address must not be inserted twice (fi_av(3)). */
    ws_peer *peer = ws_table_find(&wire->peers, hash);
    while (peer && !is_same(&peer->address, address)) peer = (ws_peer *)peer->entry.next;
    if (!peer) {
        fi_addr_t handle;
        if (wire->peers.size == MAX_PEERS) return EUSERS;
        int error = ws_endpoint_add_peer(&wire->fabric, &wire->endpoint, address->bytes, address->nbytes, &handle);
        if (error) return error;
        peer = ws_new(sizeof *peer);
        *peer = (ws_peer){.address = *address, .handle = handle};
        peer->waiting.end = &peer->waiting.first, peer->posted.end = &peer->posted.first;
        ws_table_add(&wire->peers, &peer->entry, hash);
    }
    if (peer->error) return peer->error;
    if (++peer->users > peer->most_users) peer->most_users = peer->users;
    *found = peer;
    return 0;
}

void ws_peer_release(ws_peer *peer) { peer->users--; }
int ws_peer_error(const ws_peer *peer) { return peer->error; }

/* ---- Posts ---- */

static void append(post_list *list, post *p) {
    p->next = NULL;
    *(p->previous = list->end) = p;
    list->end = &p->next;
}

static void take_out(post_list *list, post *p) {
    if ((*p->previous = p->next)) p->next->previous = p->previous;
    else list->end = p->previous;
}

static void report(ws_wire *wire, post_list *list, post *p, int error) {
    take_out(list, p);
    wire->num_posts--;
    if (!p->piece) p->peer->notes--;
    else if (!wire->is_stopping) wire->user->on_end(p->piece, error);
}

static void end(ws_wire *wire, post_list *list, post *p, int error) {
    report(wire, list, p, error);
    p->next = wire->spare_posts;
    wire->spare_posts = p;
}

/* A dead peer shows as FI_ECONNABORTED or FI_ENOTCONN, a closed key as FI_EINVAL, and much else as FI_EIO
 * (efa_errno.h). A write that fails says nothing of the peer's other regions. */
static void end_badly(ws_wire *wire, post_list *list, post *p, int cause) {
    int error = cause == FI_EHOSTUNREACH || cause == FI_ENOMEM ? cause : ECONNRESET;
    if (!p->writes && !p->peer->error) {
        p->peer->error = error;
        p->peer->lost_ns = ws_now_ns();
        wire->user->has_lost_peer = true;
    }
    end(wire, list, p, error);
}

/* With one iov on each side, a write and its immediate are one operation of the NIC (efa_rdm_rma.c). */
static ssize_t issue(ws_wire *wire, post *p) {
    struct fi_msg frame = {&p->source, &p->descriptor, 1, p->peer->handle, p};
    if (!p->writes) return fi_sendmsg(wire->endpoint.ep, &frame, FI_COMPLETION);
    struct fi_rma_iov target = {p->target.address, p->source.iov_len, p->target.key};
    struct fi_msg_rma write = {&p->source, &p->descriptor, 1, p->peer->handle, &target, 1, p, p->imm};
    return fi_writemsg(wire->endpoint.ep, &write, FI_COMPLETION | FI_REMOTE_CQ_DATA);
}

/* FI_EAGAIN may concern one peer alone, from which the provider is backing off (efa_rdm_rma.c): each has its own queue. */
static void push(ws_wire *wire, ws_peer *peer) {
    for (post *p; !peer->is_blocked && (p = peer->waiting.first);) {
        ssize_t code = peer->error ? -peer->error : issue(wire, p);
        if (code == -FI_EAGAIN) {
            peer->is_blocked = true;
            peer->next_blocked = wire->blocked;
            wire->blocked = peer;
        } else if (code) {
            end_badly(wire, &peer->waiting, p, -code);
        } else {
            take_out(&peer->waiting, p);
            append(&peer->posted, p);
        }
    }
}

static post *new_post(ws_wire *wire, ws_peer *peer, ws_piece *piece) {
    block *b = wire->spare_posts ? NULL : new_block(wire, POSTS_PER_BLOCK * sizeof(post));
    for (int i = 0; b && i < POSTS_PER_BLOCK; i++) {
        post *p = (post *)b->bytes + i;
        p->own_descriptor = fi_mr_desc(b->mr);
        p->next = wire->spare_posts;
        wire->spare_posts = p;
    }
    post *p = wire->spare_posts;
    if (!p) {
        if (piece) wire->user->on_end(piece, ENOMEM);
        return NULL;
    }
    wire->spare_posts = p->next;
    wire->num_posts++;
    peer->notes += !piece;
    p->peer = peer, p->piece = piece, p->writes = false;
    append(&peer->waiting, p);
    return p;
}

/* FI_MR_LOCAL wants a descriptor for every source, however short (fi_mr(3)). */
static void push_run(ws_wire *wire, post *p) {
    p->source = (struct iovec){(void *)p->piece->runs[0].source, p->piece->runs[0].nbytes};
    p->descriptor = fi_mr_desc(p->piece->handle);
    push(wire, p->peer);
}

void ws_wire_write(ws_wire *wire, ws_peer *peer, ws_piece *piece, ws_target target, uint32_t imm) {
    post *p = new_post(wire, peer, piece);
    if (!p) return;
    p->writes = true, p->target = target, p->imm = imm;
    push_run(wire, p);
}

void ws_wire_send(ws_wire *wire, ws_peer *peer, ws_piece *piece) {
    post *p = new_post(wire, peer, piece);
    if (p) push_run(wire, p);
}

void ws_wire_note(ws_wire *wire, ws_peer *peer, ws_piece *piece, const void *bytes, size_t nbytes) {
    post *p = piece || peer->notes < MAX_NOTES + 2 * peer->most_users ? new_post(wire, peer, piece) : NULL;
    if (!p) return;
    p->source = (struct iovec){memcpy(p->note, bytes, nbytes), nbytes};
    p->descriptor = p->own_descriptor;
    push(wire, peer);
}

void ws_wire_withdraw(ws_wire *wire, ws_peer *peer, const ws_link *link) {
    for (post *p = peer->waiting.first, *next; p; p = next) {
        next = p->next;
        if (p->piece && p->piece->link == link) end(wire, &peer->waiting, p, ECANCELED);
    }
}

/* ---- Progress ---- */

/* A write's entry comes when its bytes are in place, and has no context (fi_cq(3), efa_rdm_cq.c). */
static void complete(ws_fabric *f, const struct fi_cq_data_entry *entry) {
    ws_wire *wire = (ws_wire *)f;
    if (entry->flags & FI_REMOTE_CQ_DATA && !entry->op_context) {
        if (!wire->is_stopping) wire->user->on_write(wire->user, entry->data);
    } else if (entry->flags & FI_RECV) {
        block *b = entry->op_context;
        if (!wire->is_stopping) wire->user->on_frame(wire->user, b->bytes, entry->len);
        take_back(wire, b);
    } else {
        post *p = entry->op_context;
        if (p && p->peer) end(wire, &p->peer->posted, p, 0);
    }
}

static void fail(ws_fabric *f, const struct fi_cq_err_entry *entry) {
    ws_wire *wire = (ws_wire *)f;
    post *p = entry->op_context;
    if (!p || entry->flags & FI_REMOTE_WRITE) return;
    if (entry->flags & FI_RECV) take_back(wire, entry->op_context);
    else if (p->peer) end_badly(wire, &p->peer->posted, p, entry->err);
}

bool ws_wire_work(ws_wire *wire) {
    int64_t num_posts = wire->num_posts;
    bool worked = ws_fabric_drain(&wire->fabric, 0);
    stock(wire);
    ws_peer *blocked = wire->blocked;
    wire->blocked = NULL;
    for (ws_peer *peer = blocked, *next; peer; peer = next) {
        next = peer->next_blocked;
        peer->is_blocked = false;
        push(wire, peer);
    }
    return worked || wire->num_posts != num_posts;
}

/* A long frame that waits for a dead peer's go-ahead ends only with its address. The NIC ends writes by itself, and must
 * not read a source that has been reused; only one that waits for the provider's handshake stays (efa_rdm_rma.c). */
static bool can_forget(const ws_peer *peer) {
    if (!peer->error || peer->users || peer->is_blocked) return false;
    for (post *p = peer->posted.first; p; p = p->next)
        if (ws_now_ns() < peer->lost_ns + (p->writes ? WRITE_GRACE_NS : FRAME_GRACE_NS)) return false;
    return true;
}

/* The provider drops a removed peer's operations without a word (efa_av.c). Since fi_av(3) does not promise that, their
 * contexts are never used again. */
static void forget(ws_wire *wire, ws_peer *peer) {
    fi_av_remove(wire->endpoint.av, &peer->handle, 1, 0);
    for (post *p; (p = peer->posted.first); p->peer = NULL) report(wire, &peer->posted, p, peer->error);
    ws_table_remove(&wire->peers, &peer->entry);
    free(peer);
}

/* A peer that lives is never removed, even if nobody uses it. The provider numbers its messages to each peer, and would
 * start again from 0 on this side only (efa_av.c, efa_rdm_peer.c). */
void ws_wire_tidy(ws_wire *wire, bool roll_call) {
    WS_EACH(ws_peer, peer, &wire->peers) {
        if (can_forget(peer)) forget(wire, peer);
        else if ((roll_call || peer->posted.first) && !peer->error && !peer->notes) ws_wire_note(wire, peer, NULL, "", 1);
    }
    while (fi_eq_readerr(wire->eq, &(struct fi_eq_err_entry){0}, 0) > 0) {}
}

void ws_wire_distrust_buffers(ws_wire *wire) { wire->fresh_from = wire->turns; }

bool ws_wire_nap(ws_wire *wire, int64_t ns) {
    struct pollfd wakeup = {wire->fabric.wakeup, POLLIN};
    return ppoll(&wakeup, 1, &(struct timespec){0, ns}, NULL) > 0 && !eventfd_read(wakeup.fd, &(eventfd_t){0});
}

void ws_wire_wake(ws_wire *wire) { eventfd_write(wire->fabric.wakeup, 1); }

/* ---- Opening and closing ---- */

static int forbid(ws_wire *wire, int option) {
    return fi_setopt(&wire->endpoint.ep->fid, FI_OPT_ENDPOINT, option, &(bool){false}, sizeof(bool));
}

static int open_endpoint(ws_wire *wire) {
    ws_wire_user *user = wire->user;
    /* Without an event queue, the provider aborts the process on an error that belongs to no operation, such as a
     * handshake with a peer that has died (efa_base_ep.c). Our own posts tell us of those peers. */
    int error = ws_fabric_errno(fi_eq_open(wire->fabric.fabric, &(struct fi_eq_attr){.size = 64}, &wire->eq, NULL))
                    ?: ws_endpoint_create(&wire->fabric, &wire->endpoint)
                    ?: ws_fabric_errno(fi_ep_bind(wire->endpoint.ep, &wire->eq->fid, 0));
    if (error) return error;
    struct fid_ep *ep = wire->endpoint.ep;
    if (wire->shuffler) ws_shuffler_insert(wire->shuffler, &wire->fabric, &wire->endpoint);

    forbid(wire, SHARED_MEMORY_PERMITTED); /* Releases that do not know it go by the missing FI_LOCAL_COMM. */
    /* This fails if the provider could reach a GPU only by copying (fi_endpoint(3), efa_user_info.c). */
    wire->reaches_gpus = wire->fabric.info->caps & FI_HMEM && !forbid(wire, CUDA_API_PERMITTED);
    if ((error = ws_fabric_errno(fi_enable(ep)))) return error;
    /* Where the NIC cannot write, the provider's stand-in checks the key only at the start, so closing is no fence. */
    bool emulated = true;
    fi_getopt(&ep->fid, FI_OPT_ENDPOINT, EMULATED_WRITE, &emulated, &(size_t){sizeof emulated});
    user->can_write = !emulated;

    stock(wire);
    if (wire->turns < FRESH_BUFFERS) return ENOMEM;
    user->address.nbytes = WS_MAX_ADDRESS_BYTES;
    return ws_fabric_errno(fi_getname(&ep->fid, user->address.bytes, &user->address.nbytes));
}

ws_wire *ws_wire_open(ws_wire_user *user, const char *device, char *error) {
    ws_wire *wire = ws_new(sizeof *wire);
    wire->fabric = (ws_fabric){.complete = complete, .fail = fail};
    wire->user = user;
    const char *host;
    wire->shuffler = ws_shuffler_new(device, &host);
    ws_fabric *f = &wire->fabric;
    if (wire->shuffler ? ws_fabric_open_tcp(f, host, error) : ws_fabric_open_efa(f, device, error)) {
        int failure = open_endpoint(wire);
        if (!failure) return wire;
        snprintf(error, WS_ERROR_BYTES, "cannot open an endpoint on %.64s (%s); see that `ulimit -l` is unlimited, and run "
                 "with FI_LOG_LEVEL=warn for the cause", device, strerror(failure));
        ws_wire_stop(wire);
    }
    ws_wire_close(wire);
    return NULL;
}

void ws_wire_stop(ws_wire *wire) {
    wire->is_stopping = true;
    for (int64_t until_ns = ws_now_ns() + LINGER_NS; wire->num_posts && ws_now_ns() < until_ns;)
        if (!ws_wire_work(wire)) ws_wire_nap(wire, NS_PER_MS / 10);
    /* Closing waits for all that the provider has queued (efa_rdm_ep_fiops.c), which a frozen peer never takes. */
    WS_EACH(ws_peer, peer, &wire->peers) forget(wire, peer);
    if (wire->shuffler && wire->user->address.nbytes) ws_fabric_hang_up(&wire->fabric, &wire->user->address);
    ws_endpoint_close(&wire->fabric, &wire->endpoint);
}

void ws_wire_close(ws_wire *wire) {
    for (block *b; (b = wire->blocks); free(b)) {
        wire->blocks = b->next;
        fi_close(&b->mr->fid);
        munmap(b->bytes, b->nbytes);
    }
    if (wire->eq) fi_close(&wire->eq->fid);
    ws_fabric_close(&wire->fabric);
    ws_shuffler_free(wire->shuffler);
    free(wire);
}

#endif

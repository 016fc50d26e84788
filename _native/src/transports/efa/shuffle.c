/* The shuffler replaces entries of the provider's tables of functions, so its caller makes the same calls as on EFA.
 *
 * Each post is held back for a random time. Memory has the provider's keys, virtual addresses and needs descriptors. A
 * write travels as a send, and its key is checked when it has arrived: the TCP provider's own writes go on after their
 * key is closed, and a refused one takes all of the peer's links with it. A long send to a dead peer never ends. */
#include "shuffle.h"

#ifdef WS_HAS_FABRIC

#include <stdlib.h>
#include <string.h>

#include "table.h"
#include "engine/traffic.h"

#define USUAL_DELAY_NS 100000
#define LONG_DELAY_NS (2 * NS_PER_MS)
#define LONG_SEND_BYTES (64 << 10)
/* The provider says FI_EAGAIN both while it connects and when nobody listens. */
#define CONNECT_NS (INT64_C(5000) * NS_PER_MS)

/* A post or a receive. It lies in the caller's context, which is the provider's to use. */
typedef struct packet {
    struct {
        uint64_t key, address, imm; /* A send has no key. */
    } header;
    struct iovec bytes;
    fi_addr_t peer;
    int64_t due_ns;
    struct packet *next;
} packet;
_Static_assert(sizeof(packet) <= sizeof(struct fi_context2), "a packet must fit in a context");

typedef struct {
    ws_entry entry;
    bool has_answered;
    int64_t first_try_ns;
} peer;

typedef struct {
    ws_entry entry;
    struct fid_mr mr;
    ws_shuffler *shuffler;
    uint64_t start, nbytes, access;
} registration;

struct ws_shuffler {
    unsigned short random[3];
    ws_fabric *f, caller;
    struct fid_ep *ep;
    packet *held; /* by rising due_ns */
    ws_table peers, registrations;
    uint64_t keys;

    struct fi_ops_msg msg, *real_msg;
    struct fi_ops_rma rma;
    struct fi_ops_ep options;
    struct fi_ops_mr mr;
    struct fi_ops_cq cq, *real_cq;
    struct fi_ops_av av, *real_av;
};

/* ---- Memory ---- */

static int close_mr(struct fid *fid) {
    registration *r = fid->context;
    ws_table_remove(&r->shuffler->registrations, &r->entry);
    free(r);
    return 0;
}

static int open_mr(struct fid *domain, const struct fi_mr_attr *attr, uint64_t flags, struct fid_mr **mr) {
    static struct fi_ops ops = {sizeof ops, close_mr};
    ws_shuffler *s = domain->context;
    registration *r = ws_new(sizeof *r);
    *r = (registration){.mr = {{FI_CLASS_MR, r, &ops}, r, ++s->keys}, s, (uint64_t)attr->mr_iov->iov_base,
                        attr->mr_iov->iov_len, attr->access};
    ws_table_add(&s->registrations, &r->entry, r->mr.key);
    *mr = &r->mr;
    return 0;
}

static bool allows(const registration *r, uint64_t access, uint64_t start, uint64_t nbytes) {
    return r && r->access & access && start - r->start <= r->nbytes && nbytes <= r->nbytes - (start - r->start);
}

/* ---- Posts ---- */

static void delay(ws_shuffler *s, packet *p) {
    p->due_ns = ws_now_ns() + nrand48(s->random) % (nrand48(s->random) % 8 ? USUAL_DELAY_NS : LONG_DELAY_NS);
    packet **at = &s->held;
    while (*at && (*at)->due_ns < p->due_ns) at = &(*at)->next;
    p->next = *at;
    *at = p;
}

static ssize_t hold(ws_shuffler *s, packet *context, packet p, void *descriptor) {
    if (!allows(descriptor, p.header.key ? FI_WRITE : FI_SEND, (uint64_t)p.bytes.iov_base, p.bytes.iov_len)) abort();
    if (!(nrand48(s->random) % 32)) return -FI_EAGAIN;
    *context = p;
    delay(s, context);
    return 0;
}

static ssize_t hold_send(struct fid_ep *ep, const struct fi_msg *msg, uint64_t flags) {
    return hold(ep->fid.context, msg->context, (packet){{0}, *msg->msg_iov, msg->addr}, *msg->desc);
}

static ssize_t hold_write(struct fid_ep *ep, const struct fi_msg_rma *msg, uint64_t flags) {
    packet p = {{msg->rma_iov->key, msg->rma_iov->addr, (uint32_t)msg->data}, *msg->msg_iov, msg->addr};
    return hold(ep->fid.context, msg->context, p, *msg->desc);
}

static void fail(ws_fabric *f, const struct fi_cq_err_entry *entry) {
    const packet *p = entry->op_context;
    if (p && (entry->flags & FI_RECV || p->header.key || p->bytes.iov_len <= LONG_SEND_BYTES))
        ((ws_shuffler *)f->cq->fid.context)->caller.fail(f, entry);
}

static void release(ws_shuffler *s, packet *p) {
    peer *to = ws_table_find(&s->peers, p->peer);
    if (!to) {
        to = ws_new(sizeof *to);
        to->first_try_ns = ws_now_ns();
        ws_table_add(&s->peers, &to->entry, p->peer);
    }
    struct iovec parts[] = {{&p->header, sizeof p->header}, p->bytes};
    struct fi_msg msg = {parts, NULL, 2, p->peer, p};
    ssize_t code = s->real_msg->sendmsg(s->ep, &msg, FI_COMPLETION | FI_INJECT_COMPLETE);
    if (!code) to->has_answered = true;
    else if (code == -FI_EAGAIN && !to->has_answered && ws_now_ns() < to->first_try_ns + CONNECT_NS) delay(s, p);
    else fail(s->f, &(struct fi_cq_err_entry){.op_context = p, .flags = FI_SEND, .err = FI_ECONNABORTED});
}

static ssize_t release_and_read(struct fid_cq *cq, void *entries, size_t count) {
    ws_shuffler *s = cq->fid.context;
    int64_t now_ns = ws_now_ns();
    for (packet *p; (p = s->held) && p->due_ns < now_ns; release(s, p)) s->held = p->next;
    return s->real_cq->read(cq, entries, count);
}

static int remove_peer(struct fid_av *av, fi_addr_t *handle, size_t count, uint64_t flags) {
    ws_shuffler *s = av->fid.context;
    for (packet **at = &s->held; *at;) {
        if ((*at)->peer == *handle) *at = (*at)->next;
        else at = &(*at)->next;
    }
    peer *gone = ws_table_find(&s->peers, *handle);
    if (gone) ws_table_remove(&s->peers, &gone->entry);
    free(gone);
    return s->real_av->remove(av, handle, count, flags);
}

/* ---- Arrivals ---- */

static ssize_t receive(struct fid_ep *ep, void *bytes, size_t nbytes, void *descriptor, fi_addr_t from, void *context) {
    if (!allows(descriptor, FI_RECV, (uint64_t)bytes, nbytes)) abort();
    packet *p = context;
    *p = (packet){.bytes = {bytes, nbytes}};
    return fi_recvv(ep, (struct iovec[]){{&p->header, sizeof p->header}, p->bytes}, NULL, 2, from, p);
}

static void complete(ws_fabric *f, const struct fi_cq_data_entry *entry) {
    ws_shuffler *s = f->cq->fid.context;
    struct fi_cq_data_entry seen = *entry;
    packet *p = entry->op_context;
    if (entry->flags & FI_RECV) seen.len = entry->len < sizeof p->header ? 0 : entry->len - sizeof p->header;
    if (entry->flags & FI_RECV && seen.len && p->header.key) {
        if (allows(ws_table_find(&s->registrations, p->header.key), FI_REMOTE_WRITE, p->header.address, seen.len)) {
            memcpy((void *)p->header.address, p->bytes.iov_base, seen.len);
            uint64_t flags = FI_RMA | FI_REMOTE_WRITE | FI_REMOTE_CQ_DATA;
            s->caller.complete(f, &(struct fi_cq_data_entry){.flags = flags, .data = p->header.imm});
        }
        seen.len = 0; /* The caller gets its buffer back, with nothing in it. */
    }
    s->caller.complete(f, &seen);
}

/* ---- Stepping in ---- */

/* The one option that is asked for: whether the provider stands in for the NIC's writes. */
static int get_option(struct fid *ep, int level, int option, void *value, size_t *nbytes) { return *(bool *)value = false; }

ws_shuffler *ws_shuffler_new(const char *device, const char **host) {
    const char *seed = strncmp(device, "shuffled:", 9) ? NULL : device + 9, *end = seed ? strchr(seed, ':') : NULL;
    if (!end) return NULL;
    *host = end + 1;
    ws_shuffler *s = ws_new(sizeof *s);
    for (int i = 0; seed + i < end; i++) s->random[i % 3] = s->random[i % 3] * 31 + seed[i];
    return s;
}

void ws_shuffler_insert(ws_shuffler *s, ws_fabric *f, ws_endpoint *e) {
    s->f = f, s->caller = *f, s->ep = e->ep;
    f->complete = complete, f->fail = fail;
    f->info->domain_attr->mr_mode = FI_MR_LOCAL | FI_MR_VIRT_ADDR | FI_MR_ALLOCATED | FI_MR_PROV_KEY;
    f->domain->fid.context = f->cq->fid.context = e->ep->fid.context = e->av->fid.context = s;

    s->msg = *(s->real_msg = e->ep->msg), s->msg.sendmsg = hold_send, s->msg.recv = receive, e->ep->msg = &s->msg;
    s->rma = *e->ep->rma, s->rma.writemsg = hold_write, e->ep->rma = &s->rma;
    s->options = *e->ep->ops, s->options.getopt = get_option, e->ep->ops = &s->options;
    s->mr = *f->domain->mr, s->mr.regattr = open_mr, f->domain->mr = &s->mr;
    s->cq = *(s->real_cq = f->cq->ops), s->cq.read = release_and_read, f->cq->ops = &s->cq;
    s->av = *(s->real_av = e->av->ops), s->av.remove = remove_peer, e->av->ops = &s->av;
}

void ws_shuffler_free(ws_shuffler *s) { free(s); }

#endif

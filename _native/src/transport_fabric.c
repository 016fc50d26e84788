/* The `tcp` transport, on libfabric's native TCP provider.
 *
 * Each inbox and each link has an endpoint of its own. Closing an endpoint is the only thing that stops a write in
 * progress, so this is what lets one region be revoked, or one stalled link be dropped, without touching the others. */
#include <errno.h>
#include <stdio.h>

#include "frame.h"

#if !__has_include(<rdma/fabric.h>)

static void *absent(ws_hub *hub, const char *host, int64_t ring_bytes, char *error) {
    snprintf(error, WS_ERROR_BYTES,
             "weightsync was built without libfabric's headers; install them (libfabric-dev) and build it again");
    return NULL;
}

const ws_transport ws_tcp = {.open = absent};

#else

#include <dirent.h>
#include <dlfcn.h>
#include <poll.h>
#include <pthread.h>
#include <rdma/fabric.h>
#include <rdma/fi_cm.h>
#include <rdma/fi_domain.h>
#include <rdma/fi_endpoint.h>
#include <rdma/fi_errno.h>
#include <rdma/fi_rma.h>
#include <stdlib.h>
#include <string.h>
#include <sys/eventfd.h>
#include <sys/mman.h>
#include <sys/socket.h>
#include <unistd.h>

/* An inbox's ring: the buffers that it keeps posted for frames. */
#define NUM_BUFFERS 16

/* ---- The library ---- */

static struct {
    __typeof__(fi_version) *version;
    __typeof__(fi_getinfo) *getinfo;
    __typeof__(fi_dupinfo) *dupinfo;
    __typeof__(fi_freeinfo) *freeinfo;
    __typeof__(fi_fabric) *fabric;
    __typeof__(fi_strerror) *strerror;
    char failure[WS_ERROR_BYTES];
} library;

/* Structs grow between symbol versions. Every field used here is in FABRIC_1.3, which all later releases keep. */
static void load_library(void) {
    void *handle = dlopen("libfabric.so.1", RTLD_NOW | RTLD_LOCAL);
    if (handle && (library.version = dlvsym(handle, "fi_version", "FABRIC_1.0")) &&
        (library.getinfo = dlvsym(handle, "fi_getinfo", "FABRIC_1.3")) &&
        (library.dupinfo = dlvsym(handle, "fi_dupinfo", "FABRIC_1.3")) &&
        (library.freeinfo = dlvsym(handle, "fi_freeinfo", "FABRIC_1.3")) &&
        (library.fabric = dlvsym(handle, "fi_fabric", "FABRIC_1.1")) &&
        (library.strerror = dlvsym(handle, "fi_strerror", "FABRIC_1.0")))
        return;
    snprintf(library.failure, WS_ERROR_BYTES, "%s; install libfabric 1.17 or newer", dlerror());
}

static int to_errno(ssize_t code) { return code >= 0 ? 0 : -code < FI_ERRNO_OFFSET ? (int)-code : EIO; }

/* ---- Endpoints ---- */

typedef struct slot {
    struct slot *next;
} slot;

typedef struct {
    ws_hub *hub;
    struct fi_info *info;
    struct fid_fabric *fabric;
    struct fid_domain *domain;
    struct fid_cq *cq;
    int wakeup;

    /* The sender's ring. Slots are made on demand and reused last in, first out, so that they stay in the cache. */
    slot *free_slots;
    int64_t max_slots, slots_in_use, num_writers;
} fabric;

typedef struct endpoint endpoint;

typedef struct {
    struct fi_context2 context;
    endpoint *owner;
    char *bytes;
} buffer;

struct endpoint {
    struct fid_ep *ep;
    struct fid_av *av;

    ws_inbox *inbox; /* of a listening endpoint */
    struct fid_mr *mr;
    size_t buffer_bytes;
    char *ring;
    buffer buffers[NUM_BUFFERS];

    fi_addr_t peer; /* of a link's */
    bool connected;
};

static char *map_pages(size_t nbytes) {
    char *pages = mmap(NULL, nbytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    return pages == MAP_FAILED ? NULL : pages;
}

static int open_endpoint(fabric *f, endpoint *e) {
    int code = fi_av_open(f->domain, &(struct fi_av_attr){.type = FI_AV_TABLE, .count = 16}, &e->av, NULL);
    if (!code) code = fi_endpoint(f->domain, f->info, &e->ep, NULL);
    if (!code) code = fi_ep_bind(e->ep, &e->av->fid, 0);
    if (!code) code = fi_ep_bind(e->ep, &f->cq->fid, FI_TRANSMIT | FI_RECV);
    if (!code) code = fi_enable(e->ep);
    return to_errno(code);
}

static int drain(fabric *f, int timeout_ms);

static void close_endpoint(fabric *f, endpoint *e) {
    if (e->ep) fi_close(&e->ep->fid);
    e->ep = NULL;
    /* Entries that are already queued point at this endpoint's buffers and pieces. */
    while (drain(f, 0)) {}
    if (e->av) fi_close(&e->av->fid);
    if (e->mr) fi_close(&e->mr->fid);
    if (e->ring) munmap(e->ring, NUM_BUFFERS * e->buffer_bytes);
    free(e);
}

/* ---- The inbox's side ---- */

static int post_buffer(buffer *b) {
    endpoint *e = b->owner;
    return e->ep ? to_errno(fi_recv(e->ep, b->bytes, e->buffer_bytes, NULL, FI_ADDR_UNSPEC, b)) : 0;
}

static int start_listening(fabric *f, endpoint *e, ws_inbox *inbox) {
    e->inbox = inbox;
    e->buffer_bytes = inbox->num_segments ? WS_PIECE_BYTES : sizeof(ws_frame_header) + WS_MAX_MESSAGE_BYTES;
    if (!(e->ring = map_pages(NUM_BUFFERS * e->buffer_bytes))) return ENOMEM;
    int error = open_endpoint(f, e);
    if (!error && inbox->direct) {
        const ws_segment *all = inbox->segments;
        error = to_errno(
            fi_mr_reg(f->domain, (void *)all->pointer, all->nbytes, FI_REMOTE_WRITE, 0, inbox->key, 0, &e->mr, NULL));
    }
    for (int i = 0; i < NUM_BUFFERS && !error; i++) {
        e->buffers[i] = (buffer){.owner = e, .bytes = e->ring + i * e->buffer_bytes};
        error = post_buffer(&e->buffers[i]);
    }
    inbox->address.nbytes = WS_MAX_ADDRESS_BYTES;
    return error ? error : to_errno(fi_getname(&e->ep->fid, inbox->address.bytes, &inbox->address.nbytes));
}

static int fabric_listen(void *state, ws_inbox *inbox) {
    int error = start_listening(state, inbox->state = ws_new(sizeof(endpoint)), inbox);
    if (error) close_endpoint(state, inbox->state);
    return error;
}

static bool is_stream_at(int fd, const ws_address *address) {
    struct sockaddr_storage local;
    socklen_t length = sizeof local, type_length = sizeof(int);
    int type;
    return !getsockname(fd, (struct sockaddr *)&local, &length) && length == address->nbytes &&
           !memcmp(&local, address->bytes, length) && !getsockopt(fd, SOL_SOCKET, SO_TYPE, &type, &type_length) &&
           type == SOCK_STREAM;
}

/* Shuts down the provider's listener at `address` and all that it has accepted. Returns how many sockets those are. */
static int hang_up(const ws_address *address) {
    DIR *descriptors = opendir("/proc/self/fd");
    if (!descriptors) return 0;
    int count = 0;
    for (struct dirent *entry; (entry = readdir(descriptors));) {
        int fd = atoi(entry->d_name);
        if (entry->d_name[0] == '.' || !is_stream_at(fd, address)) continue;
        shutdown(fd, SHUT_RDWR);
        count++;
    }
    closedir(descriptors);
    return count;
}

/* A connection that was accepted, but whose peer has not spoken yet, outlives the endpoint and still points at it: the
 * provider crashes when that peer wakes or dies. So it must see those connections end while the endpoint is there. */
static void fabric_unlisten(void *state, ws_inbox *inbox) {
    for (int sockets = hang_up(&inbox->address); sockets > 1; sockets--) drain(state, 0);
    close_endpoint(state, inbox->state);
}

/* ---- The link's side ---- */

static int fabric_connect(void *state, ws_link *link) {
    fabric *f = state;
    /* The provider takes an address's length from its family, which its first two bytes give. */
    if (link->address.nbytes != f->info->src_addrlen || memcmp(link->address.bytes, f->info->src_addr, 2))
        return EAFNOSUPPORT;
    endpoint *e = link->state = ws_new(sizeof *e);
    f->num_writers += link->nbytes > 0;
    int error = open_endpoint(f, e);
    if (!error && fi_av_insert(e->av, link->address.bytes, 1, &e->peer, 0, NULL) != 1) error = EADDRNOTAVAIL;
    link->ready = !error;
    return error;
}

static void fabric_disconnect(void *state, ws_link *link) {
    fabric *f = state;
    f->num_writers -= link->nbytes > 0;
    close_endpoint(f, link->state);
    link->state = NULL;
}

/* A link always gets its first slot, so stalled links cannot starve the others. Up to half the ring is kept for that. */
static char *fabric_take_slot(void *state, ws_link *link) {
    fabric *f = state;
    int64_t kept = f->num_writers < f->max_slots / 2 ? f->num_writers : f->max_slots / 2;
    if (link->in_flight && f->slots_in_use + kept >= f->max_slots) return NULL;
    slot *taken = f->free_slots;
    if (taken) f->free_slots = taken->next;
    else if (!(taken = (slot *)map_pages(WS_PIECE_BYTES))) link->error = ENOMEM;
    f->slots_in_use += taken != NULL;
    return (char *)taken;
}

static void fabric_return_slot(void *state, ws_link *link, char *bytes) {
    fabric *f = state;
    slot *returned = (slot *)bytes;
    returned->next = f->free_slots;
    f->free_slots = returned;
    f->slots_in_use--;
}

static int fabric_post(void *state, ws_piece *piece) {
    ws_link *link = piece->link;
    endpoint *e = link->state;
    struct iovec source = {(void *)piece->bytes, piece->nbytes};
    /* Without delivery completion, a write that lands nowhere is reported as a success. The last piece's speaks for
     * all, since they arrive in order, and one that is refused ends the connection. */
    uint64_t flags = FI_COMPLETION | (piece->last ? FI_DELIVERY_COMPLETE : FI_INJECT_COMPLETE);
    ssize_t code;
    if (piece->offset < 0) {
        struct fi_msg frame = {.msg_iov = &source, .iov_count = 1, .addr = e->peer, .context = piece};
        code = fi_sendmsg(e->ep, &frame, flags);
    } else {
        struct fi_rma_iov target = {piece->offset, piece->nbytes, link->key};
        struct fi_msg_rma write = {.msg_iov = &source, .iov_count = 1, .addr = e->peer, .rma_iov = &target,
                                   .rma_iov_count = 1, .context = piece, .data = piece->imm};
        code = fi_writemsg(e->ep, &write, flags | (piece->signals ? FI_REMOTE_CQ_DATA : 0));
    }
    /* The provider hides a lost connection behind endless EAGAIN. Our window is too small to cause one otherwise. */
    if (code == -FI_EAGAIN && e->connected) return ECONNRESET;
    e->connected |= !code;
    return to_errno(code);
}

/* ---- The port ---- */

static void complete(fabric *f, const struct fi_cq_data_entry *entry) {
    if (entry->flags & FI_REMOTE_WRITE) {
        if (entry->flags & FI_REMOTE_CQ_DATA) ws_counter_arrive(f->hub, (uint32_t)entry->data);
    } else if (entry->flags & FI_RECV) {
        buffer *b = entry->op_context;
        ws_frame_receive(f->hub, b->owner->inbox, b->bytes, entry->len);
        post_buffer(b);
    } else {
        ws_piece_done(entry->op_context);
    }
}

static void fail(const struct fi_cq_err_entry *entry) {
    if (!entry->op_context || entry->flags & FI_REMOTE_WRITE) return;
    if (entry->flags & FI_RECV) {
        post_buffer(entry->op_context);
    } else {
        ws_link *link = ((ws_piece *)entry->op_context)->link;
        if (!link->error) link->error = entry->err == FI_ECANCELED || !entry->err ? ECONNRESET : to_errno(-entry->err);
    }
}

/* Handles one batch of completions, and returns how many. */
static int drain(fabric *f, int timeout_ms) {
    struct fi_cq_data_entry entries[32];
    ssize_t count = timeout_ms ? fi_cq_sread(f->cq, entries, 32, NULL, timeout_ms) : fi_cq_read(f->cq, entries, 32);
    if (count == -FI_EAVAIL) {
        struct fi_cq_err_entry entry = {0};
        if (fi_cq_readerr(f->cq, &entry, 0) == 1) fail(&entry);
        return 1;
    }
    for (ssize_t i = 0; i < count; i++) complete(f, &entries[i]);
    return count > 0 ? (int)count : 0;
}

/* Neither way to sleep is enough alone. fi_cq_sread can miss a fi_cq_signal that comes just as it falls asleep, so it
 * gets a millisecond. The queue's descriptors stay readable until fi_cq_sread has waited once, so they come second. */
static void fabric_poll(void *state, int timeout_ms) {
    fabric *f = state;
    if (!timeout_ms) {
        drain(f, 0);
        return;
    }
    if (!eventfd_read(f->wakeup, &(eventfd_t){0}) || drain(f, 1)) return;
    struct pollfd fds[8] = {{f->wakeup, POLLIN}};
    struct fi_wait_pollfd theirs = {.nfds = 7, .fd = fds + 1};
    if (!fi_control(&f->cq->fid, FI_GETWAIT, &theirs)) poll(fds, 1 + theirs.nfds, timeout_ms < 0 ? -1 : timeout_ms - 1);
}

static void fabric_wake(void *state) {
    fabric *f = state;
    eventfd_write(f->wakeup, 1);
    fi_cq_signal(f->cq);
}

static void fabric_close(void *state) {
    fabric *f = state;
    if (f->wakeup >= 0) close(f->wakeup);
    if (f->cq) fi_close(&f->cq->fid);
    if (f->domain) fi_close(&f->domain->fid);
    if (f->fabric) fi_close(&f->fabric->fid);
    if (f->info) library.freeinfo(f->info);
    for (slot *s = f->free_slots, *next; s; s = next) {
        next = s->next;
        munmap(s, WS_PIECE_BYTES);
    }
    free(f);
}

/* The native provider is `net` before 1.18. There, `tcp` means a layered one that crashes if closed mid-write. */
static int find_provider(const char *host, struct fi_info **info) {
    uint32_t version = library.version(), built = FI_VERSION(FI_MAJOR_VERSION, FI_MINOR_VERSION);
    const char *name = version < FI_VERSION(1, 18) ? "net" : "tcp";
    struct fi_info *hints = library.dupinfo(NULL), *found = NULL;
    if (!hints) return -FI_ENOMEM;
    hints->caps = FI_MSG | FI_RMA | FI_SEND | FI_RECV | FI_WRITE | FI_REMOTE_WRITE;
    hints->mode = FI_CONTEXT | FI_CONTEXT2;
    hints->ep_attr->type = FI_EP_RDM;
    hints->tx_attr->msg_order = hints->rx_attr->msg_order = FI_ORDER_WAW | FI_ORDER_WAS | FI_ORDER_SAW | FI_ORDER_SAS;
    hints->domain_attr->threading = FI_THREAD_SAFE;
    hints->domain_attr->data_progress = hints->domain_attr->control_progress = FI_PROGRESS_MANUAL;
    hints->domain_attr->cq_data_size = sizeof(uint32_t);
    hints->fabric_attr->prov_name = strdup(name);
    int code = library.getinfo(version < built ? version : built, host, NULL, FI_SOURCE, hints, &found);
    for (struct fi_info *each = found; each && !*info; each = each->next)
        if (!strcmp(each->fabric_attr->prov_name, name)) *info = library.dupinfo(each);
    if (found) library.freeinfo(found);
    library.freeinfo(hints);
    return *info ? 0 : code ? code : -FI_ENODATA;
}

static void *fabric_open(ws_hub *hub, const char *host, int64_t ring_bytes, char *error) {
    static pthread_once_t loaded = PTHREAD_ONCE_INIT;
    pthread_once(&loaded, load_library);
    if (library.failure[0]) {
        memcpy(error, library.failure, WS_ERROR_BYTES);
        return NULL;
    }
    fabric *f = ws_new(sizeof *f);
    *f = (fabric){.hub = hub, .max_slots = ring_bytes / WS_PIECE_BYTES, .wakeup = eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK)};
    struct fi_cq_attr queue = {.format = FI_CQ_FORMAT_DATA, .wait_obj = FI_WAIT_POLLFD};
    int code = f->wakeup < 0 ? -errno : find_provider(host, &f->info);
    if (!code) code = library.fabric(f->info->fabric_attr, &f->fabric, NULL);
    if (!code) code = fi_domain(f->fabric, f->info, &f->domain, NULL);
    if (!code) code = fi_cq_open(f->domain, &queue, &f->cq, NULL);
    if (!code) return f;
    snprintf(error, WS_ERROR_BYTES, "libfabric %u.%u has no TCP endpoint on %s (%s); it must be 1.17 or newer",
             FI_MAJOR(library.version()), FI_MINOR(library.version()), host, library.strerror(-code));
    fabric_close(f);
    return NULL;
}

const ws_transport ws_tcp = {
    .open = fabric_open,
    .close = fabric_close,
    .listen = fabric_listen,
    .unlisten = fabric_unlisten,
    .connect = fabric_connect,
    .disconnect = fabric_disconnect,
    .take_slot = fabric_take_slot,
    .return_slot = fabric_return_slot,
    .post = fabric_post,
    .poll = fabric_poll,
    .wake = fabric_wake,
};

#endif

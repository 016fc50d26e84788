#include "fabric.h"

#include <stdio.h>

void *ws_fabric_absent(const ws_site *site, ws_traits *traits, char *error) {
    snprintf(error, WS_ERROR_BYTES,
             "weightsync was built without libfabric's headers; install them (libfabric-dev) and build it again");
    return NULL;
}

#ifdef WS_HAS_FABRIC

#include <dirent.h>
#include <dlfcn.h>
#include <poll.h>
#include <pthread.h>
#include <stdlib.h>
#include <string.h>
#include <sys/eventfd.h>
#include <sys/socket.h>
#include <unistd.h>

/* The API that is asked for, if the library has it, even where the headers are older. Up to it, two structs that we
 * allocate have gained fields at their ends, fi_mr_attr and fi_cq_err_entry: they get zeroed room for those. */
#define NEWEST_API FI_VERSION(1, 20)
#define WITH_ROOM(type) struct { type known; uint64_t room[8]; }

#ifndef FI_MR_DMABUF /* As in rdma/fi_domain.h since 1.20. */
#define FI_MR_DMABUF (1ULL << 40)
struct fi_mr_dmabuf {
    int fd;
    uint64_t offset;
    size_t len;
    void *base_addr;
};
#endif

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

int ws_fabric_errno(ssize_t code) { return code >= 0 ? 0 : -code < FI_ERRNO_OFFSET ? (int)-code : EIO; }

/* ---- The domain ---- */

static bool begin(ws_fabric *f, char *error) {
    static pthread_once_t loaded = PTHREAD_ONCE_INIT;
    pthread_once(&loaded, load_library);
    f->wakeup = eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK);
    if (f->wakeup < 0 || library.failure[0]) {
        snprintf(error, WS_ERROR_BYTES, "%s", f->wakeup < 0 ? strerror(errno) : library.failure);
        return false;
    }
    f->version = library.version() < NEWEST_API ? library.version() : NEWEST_API;
    return true;
}

/* FI_RX_CQ_DATA is not among the modes, so an immediate uses up no receive (fi_getinfo(3)). */
static struct fi_info *new_hints(const char *provider) {
    struct fi_info *hints = library.dupinfo(NULL);
    if (!hints) return NULL;
    hints->caps = FI_MSG | FI_RMA | FI_SEND | FI_RECV | FI_WRITE | FI_REMOTE_WRITE;
    hints->mode = FI_CONTEXT | FI_CONTEXT2;
    hints->ep_attr->type = FI_EP_RDM;
    hints->domain_attr->threading = FI_THREAD_SAFE;
    hints->domain_attr->data_progress = hints->domain_attr->control_progress = FI_PROGRESS_MANUAL;
    hints->domain_attr->cq_data_size = sizeof(uint32_t);
    hints->fabric_attr->prov_name = strdup(provider);
    return hints;
}

/* Sets f->info, and frees the hints. Layered providers have longer names. The fabric `efa-direct`, which newer releases
 * may list first, sends no more than one packet at a time. */
static int choose(ws_fabric *f, struct fi_info *hints, const char *host) {
    struct fi_info *found = NULL;
    int code = library.getinfo(f->version, host, NULL, host ? FI_SOURCE : 0, hints, &found);
    for (struct fi_info *each = found; each && !f->info; each = each->next)
        if (!strcmp(each->fabric_attr->prov_name, hints->fabric_attr->prov_name) &&
            strcmp(each->fabric_attr->name ?: "", "efa-direct"))
            f->info = library.dupinfo(each);
    if (found) library.freeinfo(found);
    library.freeinfo(hints);
    return f->info ? 0 : code ?: -FI_ENODATA;
}

static int open_domain(ws_fabric *f, enum fi_wait_obj wait) {
    return library.fabric(f->info->fabric_attr, &f->fabric, NULL)
               ?: fi_domain(f->fabric, f->info, &f->domain, NULL)
               ?: fi_cq_open(f->domain, &(struct fi_cq_attr){.format = FI_CQ_FORMAT_DATA, .wait_obj = wait}, &f->cq, NULL);
}

/* The native provider is `net` before 1.18. There, `tcp` means a layered one that crashes if closed mid-write. */
static int find_tcp(ws_fabric *f, const char *host) {
    struct fi_info *hints = new_hints(f->version < FI_VERSION(1, 18) ? "net" : "tcp");
    if (!hints) return -FI_ENOMEM;
    hints->tx_attr->msg_order = hints->rx_attr->msg_order = FI_ORDER_WAW | FI_ORDER_WAS | FI_ORDER_SAW | FI_ORDER_SAS;
    return choose(f, hints, host);
}

bool ws_fabric_open_tcp(ws_fabric *f, const char *host, char *error) {
    if (!begin(f, error)) return false;
    int code = find_tcp(f, host) ?: open_domain(f, FI_WAIT_POLLFD);
    if (code)
        snprintf(error, WS_ERROR_BYTES, "libfabric %u.%u has no TCP endpoint on %s (%s); it must be 1.17 or newer",
                 FI_MAJOR(library.version()), FI_MINOR(library.version()), host, library.strerror(-code));
    return !code;
}

static int find_efa(ws_fabric *f, const char *device, uint64_t caps) {
    struct fi_info *hints = new_hints("efa");
    if (!hints) return -FI_ENOMEM;
    /* Without FI_LOCAL_COMM, peers on this host are reached through the NIC too, not through shm (efa_user_info.c). */
    hints->caps |= FI_REMOTE_COMM | caps;
    /* With FI_MR_LOCAL the provider keeps no cache of registrations, in which a closed key would live on (efa_domain.c). */
    hints->domain_attr->mr_mode = FI_MR_LOCAL | FI_MR_VIRT_ADDR | FI_MR_ALLOCATED | FI_MR_PROV_KEY | FI_MR_HMEM;
    /* A peer that has no receive posted is then tried again, instead of failing the send (fi_domain(3)). */
    hints->domain_attr->resource_mgmt = FI_RM_ENABLED;
    if (asprintf(&hints->domain_attr->name, "%s-rdm", device) < 0) hints->domain_attr->name = strdup(device);
    return choose(f, hints, NULL);
}

bool ws_fabric_open_efa(ws_fabric *f, const char *device, char *error) {
    /* Before Linux 5.13 the provider otherwise aborts at a fork. It also aborts if both of these are on (fi_efa(7)). */
    if (!getenv("FI_EFA_USE_HUGE_PAGE")) setenv("FI_EFA_FORK_SAFE", "1", 0);
    if (!begin(f, error)) return false;
    unsigned major = FI_MAJOR(library.version()), minor = FI_MINOR(library.version());
    if (f->version < FI_VERSION(1, 18)) {
        snprintf(error, WS_ERROR_BYTES,
                 "libfabric %u.%u cannot use EFA's RDMA, which needs 1.18 or newer; install AWS's EFA software, and put "
                 "/opt/amazon/efa/lib on LD_LIBRARY_PATH", major, minor);
        return false;
    }
    /* FI_HMEM is refused where libfabric has found no GPU (efa_user_info.c). fi_efa(7) promises no wait object. */
    int code = (find_efa(f, device, FI_HMEM) ? find_efa(f, device, 0) : 0) ?: open_domain(f, FI_WAIT_NONE);
    if (code)
        snprintf(error, WS_ERROR_BYTES, "libfabric %u.%u has no EFA endpoint on %.64s (%s); see whether `fi_info -p efa` "
                 "lists it, and run with FI_LOG_LEVEL=warn for the cause", major, minor, device, library.strerror(-code));
    return !code;
}

void ws_fabric_close(ws_fabric *f) {
    if (f->wakeup >= 0) close(f->wakeup);
    if (f->cq) fi_close(&f->cq->fid);
    if (f->domain) fi_close(&f->domain->fid);
    if (f->fabric) fi_close(&f->fabric->fid);
    if (f->info) library.freeinfo(f->info);
}

/* ---- Memory ---- */

int ws_fabric_register(ws_fabric *f, const ws_memory *memory, uint64_t access, uint64_t key, struct fid_mr **mr) {
    /* Without the capability, `iface` would be ignored (fi_mr(3)). */
    if (memory->on_device && !(f->info->caps & FI_HMEM)) return ENOTSUP;
    WITH_ROOM(struct fi_mr_attr) attr = {{.iov_count = 1, .access = access, .requested_key = key}};
    attr.known.iface = memory->on_device ? FI_HMEM_CUDA : FI_HMEM_SYSTEM;
    if (memory->on_device && memory->dmabuf >= 0 && f->version >= FI_VERSION(1, 20)) {
        /* It shares a union with mr_iov. The stretch begins at base_addr + offset (fi_mr(3), efa_mr.c). */
        struct fi_mr_dmabuf dmabuf = {memory->dmabuf, memory->dmabuf_offset, memory->nbytes,
                                      (void *)(memory->pointer - memory->dmabuf_offset)};
        attr.known.mr_iov = (const void *)&dmabuf;
        if (!fi_mr_regattr(f->domain, &attr.known, FI_MR_DMABUF, mr)) return 0;
    }
    attr.known.mr_iov = &(struct iovec){(void *)memory->pointer, memory->nbytes};
    int code = fi_mr_regattr(f->domain, &attr.known, 0, mr);
    if (code) *mr = NULL;
    return ws_fabric_errno(code);
}

/* ---- Endpoints ---- */

int ws_endpoint_create(ws_fabric *f, ws_endpoint *e) {
    int code = fi_av_open(f->domain, &(struct fi_av_attr){.type = FI_AV_TABLE, .count = 16}, &e->av, NULL);
    if (!code) code = fi_endpoint(f->domain, f->info, &e->ep, NULL);
    if (!code) code = fi_ep_bind(e->ep, &e->av->fid, 0);
    if (!code) code = fi_ep_bind(e->ep, &f->cq->fid, FI_TRANSMIT | FI_RECV);
    return ws_fabric_errno(code);
}

int ws_endpoint_open(ws_fabric *f, ws_endpoint *e) { return ws_endpoint_create(f, e) ?: ws_fabric_errno(fi_enable(e->ep)); }

/* fi_av_insert is not told the length. EFA's is fixed, and a socket's follows from the family in its first two bytes. */
int ws_endpoint_add_peer(ws_fabric *f, ws_endpoint *e, const char *address, size_t nbytes, fi_addr_t *peer) {
    if (nbytes != f->info->src_addrlen) return EAFNOSUPPORT;
    if (f->info->addr_format != FI_ADDR_EFA && memcmp(address, f->info->src_addr, 2)) return EAFNOSUPPORT;
    return fi_av_insert(e->av, address, 1, peer, 0, NULL) == 1 ? 0 : EADDRNOTAVAIL;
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
static int shut_down(const ws_address *address) {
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
void ws_fabric_hang_up(ws_fabric *f, const ws_address *address) {
    for (int sockets = shut_down(address); sockets > 1; sockets--) ws_fabric_drain(f, 0);
}

void ws_endpoint_close(ws_fabric *f, ws_endpoint *e) {
    if (e->ep) fi_close(&e->ep->fid);
    e->ep = NULL;
    while (ws_fabric_drain(f, 0)) {}
    if (e->av) fi_close(&e->av->fid);
    e->av = NULL;
}

/* ---- The completion queue ---- */

int ws_fabric_drain(ws_fabric *f, int timeout_ms) {
    struct fi_cq_data_entry entries[32];
    /* When a connection ends before its first byte, the provider reads errno, which nothing has set. If that is an old
     * EAGAIN, it stops watching the socket and never closes it (xnet_cm.c). */
    errno = 0;
    ssize_t count = timeout_ms ? fi_cq_sread(f->cq, entries, 32, NULL, timeout_ms) : fi_cq_read(f->cq, entries, 32);
    if (count == -FI_EAVAIL) {
        WITH_ROOM(struct fi_cq_err_entry) entry = {0};
        if (fi_cq_readerr(f->cq, &entry.known, 0) == 1) f->fail(f, &entry.known);
        return 1;
    }
    for (ssize_t i = 0; i < count; i++) f->complete(f, &entries[i]);
    return count > 0 ? (int)count : 0;
}

/* Neither way to sleep is enough alone. fi_cq_sread can miss a fi_cq_signal that comes just as it falls asleep, so it
 * gets a millisecond. The queue's descriptors stay readable until fi_cq_sread has waited once, so they come second. */
void ws_fabric_poll(void *state, int timeout_ms) {
    ws_fabric *f = state;
    if (!timeout_ms) {
        ws_fabric_drain(f, 0);
        return;
    }
    if (!eventfd_read(f->wakeup, &(eventfd_t){0}) || ws_fabric_drain(f, 1)) return;
    struct pollfd fds[8] = {{f->wakeup, POLLIN}};
    struct fi_wait_pollfd theirs = {.nfds = 7, .fd = fds + 1};
    if (!fi_control(&f->cq->fid, FI_GETWAIT, &theirs)) poll(fds, 1 + theirs.nfds, timeout_ms < 0 ? -1 : timeout_ms - 1);
}

void ws_fabric_wake(void *state) {
    ws_fabric *f = state;
    eventfd_write(f->wakeup, 1);
    fi_cq_signal(f->cq);
}

#endif

/* The library, one port of a device, and what is made on it. */
#include "verbs.h"

#ifdef WS_HAS_VERBS

#include <dlfcn.h>
#include <fcntl.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/random.h>
#include <unistd.h>

/* None of these has been tuned on hardware. A packet is sent again after 4.096 us << timeout, so that a silent path
 * breaks its link after about 8 s. A peer that only lacks receives, as a frozen one does, is asked for ever. */
#define DEFAULT_TIMEOUT 18
#define RETRIES 6 /* Soft-RoCE takes 7 to mean for ever. */
#define RECEIVER_RETRIES_FOR_EVER 7
#define RECEIVER_PAUSE_160_US 8
#define HOP_LIMIT 255

#define MAX_24_BITS 0xFFFFFF
#define FIRST_MULTICAST_LID 0xC000

/* ---- The library ---- */

struct verbs_library ibv;
static char library_failure[WS_ERROR_BYTES];

#define LOAD(name, version) (ibv.name = dlvsym(handle, "ibv_" #name, "IBVERBS_" version))

static void load_library(void) {
    void *handle = dlopen("libibverbs.so.1", RTLD_NOW | RTLD_LOCAL);
    if (!(handle && LOAD(get_device_list, "1.1") && LOAD(free_device_list, "1.1") && LOAD(open_device, "1.1") &&
          LOAD(close_device, "1.1") && LOAD(query_device, "1.1") && LOAD(query_port, "1.1") && LOAD(query_gid, "1.1") &&
          LOAD(get_async_event, "1.1") && LOAD(ack_async_event, "1.1") && LOAD(alloc_pd, "1.1") &&
          LOAD(dealloc_pd, "1.1") && LOAD(reg_mr_iova2, "1.8") && LOAD(dereg_mr, "1.1") &&
          LOAD(create_comp_channel, "1.0") && LOAD(destroy_comp_channel, "1.0") && LOAD(create_cq, "1.1") &&
          LOAD(destroy_cq, "1.1") && LOAD(get_cq_event, "1.1") && LOAD(ack_cq_events, "1.1") && LOAD(create_srq, "1.1") &&
          LOAD(destroy_srq, "1.1") && LOAD(create_qp, "1.1") && LOAD(modify_qp, "1.1") && LOAD(destroy_qp, "1.1") &&
          LOAD(fork_init, "1.1"))) {
        snprintf(library_failure, WS_ERROR_BYTES, "%s; install rdma-core 28 or newer (libibverbs1 and ibverbs-providers)",
                 dlerror());
        return;
    }
    LOAD(reg_dmabuf_mr, "1.12");
    /* Newer kernels give a forked child its own copy of registered pages. On the others, copy-on-write would part this
     * process from the pages that the NIC knows, so the library must keep them from the child. */
    if (!LOAD(is_fork_initialized, "1.13") || !ibv.is_fork_initialized()) ibv.fork_init();
}

/* ---- The address ---- */

static void read_gid_type(const verbs_nic *nic, int index, char *type) {
    char path[IBV_SYSFS_PATH_MAX + 64];
    snprintf(path, sizeof path, "%s/ports/%d/gid_attrs/types/%d", nic->context->device->ibdev_path, nic->number, index);
    memset(type, 0, sizeof nic->gid_type);
    int fd = open(path, O_RDONLY | O_CLOEXEC);
    if (fd < 0) return;
    if (read(fd, type, sizeof nic->gid_type - 1) < 0) type[0] = 0;
    close(fd);
}

static bool has_our_gid(const verbs_nic *nic, int index) {
    union ibv_gid gid;
    char type[sizeof nic->gid_type];
    if (index < 0 || ibv.query_gid(nic->context, nic->number, index, &gid) || memcmp(&gid, &nic->gid, sizeof gid))
        return false;
    read_gid_type(nic, index, type);
    return !strcmp(type, nic->gid_type);
}

/* An IP address that is taken away and given back may return at another index. */
static int find_gid(const verbs_nic *nic) {
    if (has_our_gid(nic, nic->gid_index)) return nic->gid_index;
    for (int index = 0; index < nic->port.gid_tbl_len; index++)
        if (has_our_gid(nic, index)) return index;
    return -1;
}

static bool is_roce(const verbs_nic *nic) { return nic->port.link_layer == IBV_LINK_LAYER_ETHERNET; }
static bool is_active(const struct ibv_port_attr *port) { return port->state >= IBV_PORT_ACTIVE; }

static int obstacle(const verbs_nic *nic) {
    return nic->dead ? ENODEV : !is_active(&nic->port) ? ENETDOWN : nic->gid_index < 0 ? EADDRNOTAVAIL : 0;
}

int verbs_nic_refresh(verbs_nic *nic) {
    struct ibv_port_attr port = {0};
    if (nic->dead || ibv.query_port(nic->context, nic->number, (void *)&port)) return ENODEV;
    /* Queue pairs outlast a short outage, if the port comes back with the same address. */
    if (!is_active(&port)) port.lid = nic->port.lid;
    bool moved = port.lid != nic->port.lid;
    nic->port = port;
    if (is_roce(nic)) {
        int index = find_gid(nic);
        moved |= index != nic->gid_index;
        nic->gid_index = index;
    } else if (is_active(&port)) {
        ibv.query_gid(nic->context, nic->number, nic->gid_index, &nic->gid);
    }
    nic->epoch += moved;
    return obstacle(nic);
}

/* ---- Opening and closing ---- */

#define FAIL(...) (snprintf(error, WS_ERROR_BYTES, __VA_ARGS__), false)

static bool read_setting(const char *name, int fallback, int low, int high, int *value, char *error) {
    const char *text = getenv(name);
    char *end;
    *value = fallback;
    if (!text || !*text) return true;
    long number = strtol(text, &end, 10);
    if (*end || number < low || number > high)
        return FAIL("%s must be a whole number from %d to %d, not '%.40s'", name, low, high, text);
    *value = number;
    return true;
}

static bool open_device(verbs_nic *nic, const char *name, char *error) {
    struct ibv_device **devices = ibv.get_device_list(NULL), **each = devices;
    while (each && *each && strcmp((*each)->name, name)) each++;
    bool found = each && *each;
    if (found) nic->context = ibv.open_device(*each);
    int failure = errno;
    if (devices) ibv.free_device_list(devices);
    if (!found) return FAIL("libibverbs has no driver for %s; install ibverbs-providers, or the vendor's own", name);
    return nic->context || FAIL("cannot open %s: %s; see whether `ibv_devinfo` can", name, strerror(failure));
}

bool verbs_nic_open(verbs_nic *nic, const char *device, char *error) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, load_library);
    if (*library_failure) return FAIL("%s", library_failure);

    char name[IBV_SYSFS_NAME_MAX];
    if (sscanf(device, "%63[^:]:%3d:%5d", name, &nic->number, &nic->gid_index) != 3)
        return FAIL("'%.80s' is not a device, a port and a GID index, such as mlx5_0:1:3", device);
    if (!read_setting("WEIGHTSYNC_VERBS_TRAFFIC_CLASS", 0, 0, 255, &nic->traffic_class, error) ||
        !read_setting("WEIGHTSYNC_VERBS_SERVICE_LEVEL", 0, 0, 15, &nic->service_level, error) ||
        !read_setting("WEIGHTSYNC_VERBS_TIMEOUT", DEFAULT_TIMEOUT, 1, 31, &nic->timeout, error) ||
        !open_device(nic, name, error))
        return false;

    if (ibv.query_device(nic->context, &nic->limits) || nic->number < 1 || nic->number > nic->limits.phys_port_cnt ||
        ibv.query_port(nic->context, nic->number, (void *)&nic->port))
        return FAIL("%s has no port %d; take one from `ibv_devinfo`", name, nic->number);
    if (nic->gid_index < 0 || nic->gid_index > UINT8_MAX ||
        ibv.query_gid(nic->context, nic->number, nic->gid_index, &nic->gid) ||
        !(nic->gid.global.interface_id | nic->gid.global.subnet_prefix))
        return FAIL("%s has no GID %d; take one from `ibv_devinfo -v`", name, nic->gid_index);
    read_gid_type(nic, nic->gid_index, nic->gid_type);

    if (!(nic->pd = ibv.alloc_pd(nic->context)) || !(nic->channel = ibv.create_comp_channel(nic->context)))
        return FAIL("cannot set %s up: %s; check `ulimit -n`, and `dmesg` for its driver", name, strerror(errno));
    fcntl(nic->channel->fd, F_SETFL, O_NONBLOCK);
    fcntl(nic->context->async_fd, F_SETFL, O_NONBLOCK);
    return true;
}

void verbs_nic_close(verbs_nic *nic) {
    if (nic->channel) ibv.destroy_comp_channel(nic->channel);
    if (nic->pd) ibv.dealloc_pd(nic->pd);
    if (nic->context) ibv.close_device(nic->context);
}

/* ---- Memory and completion queues ---- */

/* Not every provider sets errno. */
static int failure_unless(const void *made) { return made ? 0 : errno ?: EIO; }

int verbs_register(verbs_nic *nic, const ws_memory *memory, int access, struct ibv_mr **mr) {
    if ((uint64_t)memory->nbytes > nic->limits.max_mr_size) return EFBIG;
    /* A device or a kernel without it ignores this flag. A completion still follows all the stores before it. */
    access |= IBV_ACCESS_RELAXED_ORDERING;
    *mr = NULL;
    if (memory->dmabuf >= 0 && ibv.reg_dmabuf_mr)
        *mr = ibv.reg_dmabuf_mr(nic->pd, memory->dmabuf_offset, memory->nbytes, memory->pointer, memory->dmabuf, access);
    /* For a GPU's memory this works only where the kernel has the peermem module. */
    if (!*mr) *mr = ibv.reg_mr_iova2(nic->pd, (void *)memory->pointer, memory->nbytes, memory->pointer, access);
    int error = failure_unless(*mr);
    return error == EFAULT ? ENOTSUP : error; /* The engine keeps EFAULT for a write out of range. */
}

int verbs_queue_open(verbs_nic *nic, verbs_queue *queue, int depth) {
    /* So that the ranks of a host do not all share one interrupt. */
    int vectors = nic->context->num_comp_vectors, vector = vectors > 1 ? getpid() % vectors : 0;
    *queue = (verbs_queue){ibv.create_cq(nic->context, depth, queue, nic->channel, vector)};
    return failure_unless(queue->cq);
}

void verbs_queue_arm(verbs_queue *queue) {
    if (!queue->armed) queue->armed = !ibv_req_notify_cq(queue->cq, 0);
}

/* ---- Queue pairs ---- */

int verbs_qp_open(verbs_nic *nic, struct ibv_qp_init_attr *wanted, int access, struct ibv_qp **qp, verbs_card *ours) {
    int error = obstacle(nic) ? verbs_nic_refresh(nic) : 0;
    if (error) return error;
    wanted->qp_type = IBV_QPT_RC;
    /* A device does not say how much it takes inline. */
    if (!(*qp = ibv.create_qp(nic->pd, wanted)) && wanted->cap.max_inline_data) {
        wanted->cap.max_inline_data = 0;
        *qp = ibv.create_qp(nic->pd, wanted);
    }
    if (!*qp) return failure_unless(*qp);

    /* Numbers of queue pairs are reused. A random start keeps out the late packets of an earlier owner. */
    uint32_t random = 0;
    if (getrandom(&random, sizeof random, GRND_NONBLOCK) < 0) random = (uintptr_t)*qp;
    *ours = (verbs_card){VERBS_MAGIC, .qp_number = (*qp)->qp_num, .first_packet = random & MAX_24_BITS,
                         .lid = nic->port.lid, .mtu = nic->port.active_mtu, .link_layer = is_roce(nic)};
    memcpy(ours->gid, &nic->gid, sizeof ours->gid);
    struct ibv_qp_attr init = {.qp_state = IBV_QPS_INIT, .port_num = nic->number, .qp_access_flags = access};
    return ibv.modify_qp(*qp, &init, IBV_QP_STATE | IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_ACCESS_FLAGS);
}

static bool is_ipv4(const uint8_t *gid) { return !memcmp(gid, (uint8_t[12]){[10] = 0xFF, 0xFF}, 12); }

int verbs_card_check(const verbs_nic *nic, const verbs_card *theirs) {
    /* Queue pairs 0 and 1 manage the fabric, and the highest stands for a multicast group. */
    if (theirs->qp_number < 2 || theirs->qp_number >= MAX_24_BITS || theirs->first_packet > MAX_24_BITS ||
        theirs->mtu < IBV_MTU_256 || theirs->mtu > IBV_MTU_4096 || theirs->rkey > UINT32_MAX)
        return EPROTO;
    if (theirs->link_layer != is_roce(nic)) return EAFNOSUPPORT;
    if (!is_roce(nic)) return theirs->lid && theirs->lid < FIRST_MULTICAST_LID ? 0 : EPROTO;
    if (is_ipv4(theirs->gid) != is_ipv4(nic->gid.raw)) return EAFNOSUPPORT;
    int first_byte = theirs->gid[is_ipv4(theirs->gid) ? 12 : 0], first_multicast = is_ipv4(theirs->gid) ? 224 : 0xFF;
    return first_byte && first_byte < first_multicast ? 0 : EPROTO;
}

static struct ibv_ah_attr path_to(const verbs_nic *nic, const verbs_card *theirs) {
    struct ibv_ah_attr path = {.dlid = is_roce(nic) ? 0 : theirs->lid, .sl = nic->service_level, .port_num = nic->number};
    bool other_subnet = memcmp(theirs->gid, &nic->gid, sizeof nic->gid.global.subnet_prefix);
    if (is_roce(nic) || other_subnet || nic->port.flags & IBV_QPF_GRH_REQUIRED) {
        path.is_global = 1;
        path.grh = (struct ibv_global_route){.sgid_index = nic->gid_index, .hop_limit = HOP_LIMIT,
                                             .traffic_class = nic->traffic_class};
        memcpy(&path.grh.dgid, theirs->gid, sizeof theirs->gid);
    }
    return path;
}

int verbs_qp_connect(verbs_nic *nic, struct ibv_qp *qp, const verbs_card *ours, const verbs_card *theirs) {
    struct ibv_qp_attr receive = {.qp_state = IBV_QPS_RTR, .path_mtu = ours->mtu < theirs->mtu ? ours->mtu : theirs->mtu,
                                  .dest_qp_num = theirs->qp_number, .rq_psn = theirs->first_packet,
                                  .min_rnr_timer = RECEIVER_PAUSE_160_US, .ah_attr = path_to(nic, theirs)};
    struct ibv_qp_attr send = {.qp_state = IBV_QPS_RTS, .sq_psn = ours->first_packet, .timeout = nic->timeout,
                               .retry_cnt = RETRIES, .rnr_retry = RECEIVER_RETRIES_FOR_EVER};
    return ibv.modify_qp(qp, &receive, IBV_QP_STATE | IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN | IBV_QP_RQ_PSN |
                                           IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER)
               ?: ibv.modify_qp(qp, &send, IBV_QP_STATE | IBV_QP_SQ_PSN | IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT |
                                               IBV_QP_RNR_RETRY | IBV_QP_MAX_QP_RD_ATOMIC);
}

#endif

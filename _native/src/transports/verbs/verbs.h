/* What the parts of the `verbs` transport share.
 *
 * A link is one reliable connection, which delivers in order. Its two queue pairs are introduced over a TCP connection,
 * and live as long as that does. So the socket also tells each end that the other has gone. */
#pragma once

#include "engine/frame.h"

#if __has_include(<infiniband/verbs.h>)
#include <infiniband/verbs.h>
/* This macro came with relaxed ordering, in rdma-core 28. */
#ifdef ibv_reg_mr_iova
#define WS_HAS_VERBS 1
#endif
#endif

#ifdef WS_HAS_VERBS

typedef struct verbs_port verbs_port;

/* ---- The NIC: nic.c ---- */

/* The functions that are not inline. */
extern struct verbs_library {
    __typeof__(ibv_get_device_list) *get_device_list;
    __typeof__(ibv_free_device_list) *free_device_list;
    __typeof__(ibv_open_device) *open_device;
    __typeof__(ibv_close_device) *close_device;
    __typeof__(ibv_query_device) *query_device;
    __typeof__(ibv_query_port) *query_port;
    __typeof__(ibv_query_gid) *query_gid;
    __typeof__(ibv_get_async_event) *get_async_event;
    __typeof__(ibv_ack_async_event) *ack_async_event;
    __typeof__(ibv_alloc_pd) *alloc_pd;
    __typeof__(ibv_dealloc_pd) *dealloc_pd;
    __typeof__(ibv_reg_mr_iova2) *reg_mr_iova2;
    __typeof__(ibv_dereg_mr) *dereg_mr;
    __typeof__(ibv_create_comp_channel) *create_comp_channel;
    __typeof__(ibv_destroy_comp_channel) *destroy_comp_channel;
    __typeof__(ibv_create_cq) *create_cq;
    __typeof__(ibv_destroy_cq) *destroy_cq;
    __typeof__(ibv_get_cq_event) *get_cq_event;
    __typeof__(ibv_ack_cq_events) *ack_cq_events;
    __typeof__(ibv_create_srq) *create_srq;
    __typeof__(ibv_destroy_srq) *destroy_srq;
    __typeof__(ibv_create_qp) *create_qp;
    __typeof__(ibv_modify_qp) *modify_qp;
    __typeof__(ibv_destroy_qp) *destroy_qp;
    __typeof__(ibv_fork_init) *fork_init;
    /* NULL in older releases. */
    struct ibv_mr *(*reg_dmabuf_mr)(struct ibv_pd *pd, uint64_t offset, size_t length, uint64_t iova, int fd, int access);
    int (*is_fork_initialized)(void);
} ibv;

typedef struct {
    struct ibv_context *context;
    struct ibv_pd *pd;
    struct ibv_comp_channel *channel;
    struct ibv_device_attr limits;
    int number, traffic_class, service_level, timeout;

    struct ibv_port_attr port;
    union ibv_gid gid;
    char gid_type[16];
    int gid_index; /* -1 while the GID is not in the table */
    int epoch;     /* rises when the address changes, which ruins the queue pairs that exist */
    bool dead;
} verbs_nic;

/* What each end tells the other. Little-endian, like frames. */
typedef struct {
    uint64_t magic, key;
    uint8_t gid[16];
    uint32_t qp_number, first_packet;
    uint16_t lid;
    uint8_t mtu, link_layer;
    /* The inbox's answer only. */
    int32_t error;
    uint64_t base, rkey;
} verbs_card;

#define VERBS_MAGIC UINT64_C(0x3173627265767377) /* "wsverbs1" */

typedef struct {
    struct ibv_cq *cq;
    bool armed;
} verbs_queue;

/* False with the cause in `error`. Either way, verbs_nic_close must follow. */
bool verbs_nic_open(verbs_nic *nic, const char *device, char *error);
void verbs_nic_close(verbs_nic *nic);
/* Reads the port's state and address again. Returns 0, or why no queue pair can be made now. */
int verbs_nic_refresh(verbs_nic *nic);

int verbs_register(verbs_nic *nic, const ws_memory *memory, int access, struct ibv_mr **mr);

int verbs_queue_open(verbs_nic *nic, verbs_queue *queue, int depth);
/* The next completion will make the channel readable. */
void verbs_queue_arm(verbs_queue *queue);

/* Makes a queue pair, and the card that describes it. */
int verbs_qp_open(verbs_nic *nic, struct ibv_qp_init_attr *wanted, int access, struct ibv_qp **qp, verbs_card *ours);
/* Checks a peer's card. */
int verbs_card_check(const verbs_nic *nic, const verbs_card *theirs);
int verbs_qp_connect(verbs_nic *nic, struct ibv_qp *qp, const verbs_card *ours, const verbs_card *theirs);

/* ---- Sockets: socket.c ---- */

/* The first member of a listener and of both ends of a link. It is also their queue pair's context. */
typedef struct verbs_socket {
    int fd; /* -1 when closed */
    void (*on_ready)(verbs_port *port, struct verbs_socket *socket);
    void (*on_qp_failure)(verbs_port *port, struct verbs_socket *socket, int error);
    verbs_card card; /* the peer's */
    size_t card_bytes;
    struct verbs_socket *next, **previous;
} verbs_socket;

/* After its card, the inbox's end sends single bytes. */
enum { VERBS_FLUSHED = 'F', VERBS_QP_FAILED = 'Q' };

/* False with the cause in `error`. `on_ready` is called only when a new peer arrives. */
bool verbs_socket_listen(verbs_socket *socket, int epoll, const char *host, ws_address *address, char *error);
int verbs_socket_accept(verbs_socket *socket, int epoll, const verbs_socket *listener);
/* `on_ready` is called once the attempt has ended, and after verbs_socket_dialled whenever there is input. */
int verbs_socket_dial(verbs_socket *socket, int epoll, const ws_address *address);
int verbs_socket_dialled(verbs_socket *socket, int epoll);
void verbs_socket_close(verbs_socket *socket, int epoll);

/* All or nothing: so little is ever sent that it always fits. */
int verbs_socket_send(verbs_socket *socket, const void *bytes, size_t nbytes);
/* Both give VERBS_LATER until it has all come, and ECONNRESET at the end of the stream. */
#define VERBS_LATER (-1)
int verbs_socket_read_card(verbs_socket *socket);
int verbs_socket_read_byte(verbs_socket *socket, char *byte);

/* ---- The port ---- */

typedef struct verbs_inboxes verbs_inboxes;
typedef struct verbs_link verbs_link;

struct verbs_port {
    ws_hub *hub;
    ws_traits traits;
    verbs_nic nic;
    int epoll, wakeup;
    int64_t look_at_ns;
    verbs_inboxes *inboxes;
    verbs_link *links, *busy_links;
};

/* The `reap` functions handle a batch of completions, and return whether there were any. The `review` functions give up
 * the queue pairs that the NIC's state has ruined. */

/* ---- The inboxes' side: inbox.c ---- */

/* False with the cause in `error`. Either way, verbs_inboxes_close must follow. */
bool verbs_inboxes_open(verbs_port *port, const char *host, char *error);
void verbs_inboxes_close(verbs_port *port);
int verbs_listen(void *state, ws_inbox *inbox);
void verbs_unlisten(void *state, ws_inbox *inbox);
bool verbs_inboxes_reap(verbs_port *port, bool arm);
void verbs_inboxes_review(verbs_port *port);
/* Does what was put off until now, and returns when there is more. */
int64_t verbs_inboxes_tidy(verbs_port *port, int64_t now_ns);

/* ---- The links' side: link.c ---- */

#define VERBS_WINDOW 16

int verbs_connect(void *state, ws_link *link);
bool verbs_disconnect(void *state, ws_link *link);
int verbs_post(void *state, ws_piece *piece);
bool verbs_links_reap(verbs_port *port, bool arm);
void verbs_links_review(verbs_port *port);

/* Lists whose members have `next` and `previous`. */
#define LIST_ADD(head, item)                                                                                           \
    do {                                                                                                               \
        if (((item)->next = *(head))) (item)->next->previous = &(item)->next;                                          \
        *((item)->previous = (head)) = (item);                                                                         \
    } while (0)
#define LIST_DROP(item)                                                                                                \
    do {                                                                                                               \
        if ((*(item)->previous = (item)->next)) (item)->next->previous = (item)->previous;                             \
    } while (0)

#endif

/* What a transport is.
 *
 * A port is one open transport with its progress thread. An inbox listens on a port, for one region or for messages
 * alone. A link is a connection to one inbox, and carries operations in order. An operation travels as pieces: one-sided
 * writes, and frames (frame.h) that the inbox's progress thread acts on.
 *
 * Every function here runs on the port's progress thread, except `open`, `close` and `wake`. */
#pragma once

#include "hub.h"
#include "kernels.h"

/* The most bytes in one piece. A packed one is still in the L2 cache when it is read. */
#define WS_PIECE_BYTES (512 << 10)
/* The most pieces that one link has in flight. */
#define WS_WINDOW 2
#define WS_MAX_MESSAGE_BYTES (128 << 10)
#define WS_MAX_ADDRESS_BYTES 64
#define WS_ERROR_BYTES 256

typedef struct ws_port ws_port;
typedef struct ws_link ws_link;
typedef struct ws_op ws_op;

typedef struct {
    size_t nbytes;
    char bytes[WS_MAX_ADDRESS_BYTES];
} ws_address;

/* `nbytes` of memory at `pointer`, which writers know as `offset` of a region. */
typedef struct {
    int64_t offset, nbytes, pointer;
} ws_segment;

typedef struct {
    uint64_t key;
    const ws_segment *segments; /* by rising offset */
    int64_t num_segments;
    bool direct; /* one segment, from offset 0: it can take one-sided writes */
    int fd;      /* the memfd behind that segment, or -1 */
    ws_address address;
    void *state; /* the transport's */
} ws_inbox;

typedef struct {
    uint64_t context[8]; /* first, for providers that want an fi_context2 */
    ws_link *link;
    ws_op *op; /* NULL while the piece is unused */
    const char *bytes;
    int64_t nbytes;
    char *slot;     /* staging that the piece holds, or NULL */
    int64_t offset; /* where a write lands; -1 for a frame */
    bool last;      /* of its operation */
    bool signals;   /* a write that carries `imm` */
    uint32_t imm;
} ws_piece;

struct ws_link {
    ws_port *port;
    ws_address address;
    uint64_t key, ticket;
    int64_t nbytes; /* of the region */

    /* Set by the transport. */
    bool ready;  /* operations may start */
    bool direct; /* `write` works */
    char *mapped; /* the region, where stores reach it */
    int error;   /* nonzero breaks the link */
    void *state;
    int64_t steps; /* see ws_link_step */

    /* The port's own. */
    ws_link *next;
    ws_op *ops, *ops_tail;
    ws_piece pieces[WS_WINDOW], *unposted;
    int in_flight;
    int64_t blocked_since_ns, retry_at_ns;
};

/* Functions that return int give 0 or an errno. */
typedef struct {
    /* Returns the transport's state, or NULL with the cause in `error`. */
    void *(*open)(ws_hub *hub, const char *host, int64_t ring_bytes, char *error);
    void (*close)(void *state);

    int (*listen)(void *state, ws_inbox *inbox);
    /* Afterwards this process stores nothing more in the region, and counts nothing more for it. */
    void (*unlisten)(void *state, ws_inbox *inbox);

    int (*connect)(void *state, ws_link *link);
    /* Afterwards no piece of the link is read or reported. */
    void (*disconnect)(void *state, ws_link *link);

    /* Staging of WS_PIECE_BYTES, or NULL until one of the link's pieces is done. */
    char *(*take_slot)(void *state, ws_link *link);
    void (*return_slot)(void *state, ws_link *link, char *slot);

    /* Starts a write or a frame, to end in ws_piece_done. EAGAIN asks for a later try. */
    int (*post)(void *state, ws_piece *piece);

    /* Does pending work. If there is none, sleeps until there is, until `wake`, or for `timeout_ms` (-1: no limit). */
    void (*poll)(void *state, int timeout_ms);
    void (*wake)(void *state);
} ws_transport;

extern const ws_transport ws_shm, ws_tcp;

/* Notes that the link got somewhere. Other threads read this, to tell slow from stalled. */
static inline void ws_link_step(ws_link *link) { __atomic_store_n(&link->steps, link->steps + 1, __ATOMIC_RELAXED); }
static inline int64_t ws_link_steps(ws_link *link) { return __atomic_load_n(&link->steps, __ATOMIC_RELAXED); }

/* The piece's bytes are no longer needed, and no later piece of the link can land before it. If it is the last of its
 * operation, it has reached the peer. */
void ws_piece_done(ws_piece *piece);

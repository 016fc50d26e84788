/* What a transport is.
 *
 * A port is one transport on one NIC, with its progress thread. An inbox listens on a port, for one region or for
 * messages alone. A link is a connection to one inbox. It carries operations, which travel as pieces: one-sided writes,
 * and frames (frame.h) that the inbox's port acts on.
 *
 * A transport may deliver a link's pieces in any order, with two exceptions. Messages keep their order. And whatever
 * counts, which is a write that signals or a WS_FRAME_LAST, does so only when all earlier pieces have landed.
 *
 * Except for `wake`, no two functions of one port run at the same time, though not all on the same thread. None may wait
 * for a peer. */
#pragma once

#include "hub.h"
#include "kernels/kernels.h"

/* The most bytes in a frame, or in a packed write, which is then still in the L2 cache when it is read. */
#define WS_PIECE_BYTES (512 << 10)
#define WS_MAX_RUNS 32
#define WS_MAX_MESSAGE_BYTES (128 << 10)
#define WS_MAX_ADDRESS_BYTES 64
#define WS_ERROR_BYTES 256

typedef struct ws_link ws_link;
typedef struct ws_op ws_op;
typedef struct ws_pin ws_pin;
typedef struct ws_sources ws_sources;

/* How a transport wants operations cut. */
typedef struct {
    int window;              /* pieces that one link may have in flight */
    int64_t window_bytes;    /* if not 0, a link with this much in flight waits too */
    int slots;               /* how many of those may be packed */
    int max_runs;            /* in one write, up to WS_MAX_RUNS */
    int64_t min_run_bytes;   /* a shorter run is better off in a parcel */
    int64_t max_write_bytes; /* in one write that is not packed */
    bool cpu_bound;          /* the thread carries the bytes, so it is the limit before the wire is */
} ws_traits;

typedef struct {
    ws_hub *hub;
    const char *host;   /* the address at which peers reach this process */
    const char *device; /* the NIC, as `topology.Nic.device` names it */
} ws_site;

typedef struct {
    size_t nbytes;
    char bytes[WS_MAX_ADDRESS_BYTES];
} ws_address;

/* One stretch of memory for a NIC to reach. */
typedef struct {
    int64_t pointer, nbytes;
    bool on_device; /* a GPU's, which the CPU must not touch */
    int dmabuf;     /* if not -1, it holds the stretch from `dmabuf_offset` on; otherwise a GPU's takes peermem */
    int64_t dmabuf_offset;
} ws_memory;

/* `nbytes` of memory at `pointer`, which writers know as `offset` of a region. */
typedef struct {
    int64_t offset, nbytes, pointer;
} ws_segment;

/* Stands in for the CPU's stores, in a region on a GPU. Several ports may call it at once. Both give 0 or an errno. */
typedef struct ws_device {
    /* Like ws_copy_unpack. `packed` is not read afterwards, but the elements may still be on their way. */
    int (*unpack)(struct ws_device *device, const ws_copy *box, const char *packed, int64_t dst, int64_t first,
                  int64_t count);
    /* Makes all that was unpacked, or that a NIC has written, visible to any kernel that is launched later. */
    int (*settle)(struct ws_device *device);
} ws_device;

typedef struct {
    uint64_t key;
    const ws_segment *segments; /* by rising offset */
    int64_t num_segments;
    ws_device *device; /* or NULL */
    int fd;            /* with which a process on this host can map the whole region, or -1 */

    /* Whether the region is one stretch, `memory`, for one-sided writes. `listen` clears it if a GPU's is out of reach. */
    bool direct;
    ws_memory memory;

    /* Set by the transport. */
    ws_address address;
    void *state;
} ws_inbox;

/* `nbytes` from `source`, for `offset` of the region. */
typedef struct {
    const char *source;
    int64_t offset, nbytes;
} ws_run;

typedef struct ws_piece {
    uint64_t context[8]; /* the transport's; first, for providers that want an fi_context2 */
    ws_link *link;       /* NULL once that is gone: see `disconnect` */
    enum {
        WS_WRITE,
        WS_FRAME, /* one run, whose offset means nothing */
        WS_FLUSH, /* no run: done once the inbox's port has acted on all earlier pieces, and called ws_inbox_settle */
    } kind;
    bool last;    /* of its operation: not done before it, and so all earlier ones, have reached the peer */
    bool signals; /* a write whose `imm` counts, through ws_inbox_arrive */
    uint32_t imm;
    void *handle; /* what `pin` gave for the memory that holds all its sources */
    int num_runs;
    ws_run runs[WS_MAX_RUNS];

    /* The port's own. */
    struct ws_traffic *traffic;
    struct ws_piece *next, **previous;
    ws_op *op;
    ws_pin *pin;
    char *slot;
    int64_t slot_bytes, nbytes;
} ws_piece;

struct ws_link {
    ws_address address;
    uint64_t key, ticket;
    int64_t nbytes; /* of the region */
    bool direct;    /* as the inbox had it after `listen`; a transport without writes clears it */

    /* Set by the transport. */
    bool ready;    /* operations may start */
    char *mapped;  /* the region, where stores reach it */
    int device_fd; /* a GPU region's `fd`, or -1; the link's owner closes it */
    int error;     /* nonzero breaks the link */
    void *state;
    int64_t steps; /* see ws_link_step */

    /* The port's own. */
    const ws_traits *traits;
    ws_sources *sources;
    ws_link *next;
    ws_op *ops, *ops_tail;
    ws_piece *unposted;
    int in_flight, slots;
    int64_t in_flight_bytes, blocked_since_ns, retry_at_ns, pieces_done_then;
};

/* Functions that return int give 0 or an errno. */
typedef struct {
    /* Fills in `traits` and returns the transport's state, or NULL with the cause and the remedy in `error`. */
    void *(*open)(const ws_site *site, ws_traits *traits, char *error);
    /* Only if `disconnect` can return false. Afterwards no piece is read or reported; only `unpin` and `close` follow. */
    void (*stop)(void *state);
    void (*close)(void *state);

    int (*listen)(void *state, ws_inbox *inbox);
    /* Afterwards neither this process nor its NIC stores anything in the region, and nothing is counted for it. */
    void (*unlisten)(void *state, ws_inbox *inbox);

    int (*connect)(void *state, ws_link *link);
    /* Called if `connect` set link->state. Returns true if the link's pieces will be neither read nor reported any more.
     * A transport that cannot stop them returns false, and still ends each in ws_piece_done. */
    bool (*disconnect)(void *state, ws_link *link);

    /* Only for a NIC that must be told of the memory that it reads. Then every source of a piece has been pinned. */
    int (*pin)(void *state, const ws_memory *memory, void **handle);
    void (*unpin)(void *state, void *handle);

    /* Only for a transport with staging of its own: WS_PIECE_BYTES, of which a link holds at most traits.slots. */
    char *(*take_slot)(void *state, ws_link *link);
    void (*return_slot)(void *state, ws_link *link, char *slot);

    /* Starts a piece, to end in ws_piece_done, perhaps at once. EAGAIN asks for a later try. */
    int (*post)(void *state, ws_piece *piece);

    /* Does pending work. If there is none, sleeps until there is, until `wake`, or for `timeout_ms` (-1: no limit). */
    void (*poll)(void *state, int timeout_ms);
    void (*wake)(void *state);
} ws_transport;

extern const ws_transport ws_shm, ws_verbs, ws_efa, ws_tcp;

/* Notes that the link got somewhere. Other threads read this, to tell slow from stalled. */
static inline void ws_link_step(ws_link *link) { __atomic_store_n(&link->steps, link->steps + 1, __ATOMIC_RELAXED); }
static inline int64_t ws_link_steps(ws_link *link) { return __atomic_load_n(&link->steps, __ATOMIC_RELAXED); }

/* The NIC is finished with the piece and its sources. An error breaks its link. */
void ws_piece_done(ws_piece *piece, int error);

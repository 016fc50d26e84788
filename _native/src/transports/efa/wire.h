/* The wire: one EFA endpoint, which carries writes and frames to any peer, reliably and in no order. It knows nothing of
 * links. Functions that return int give 0 or an errno. */
#pragma once

#include "engine/transport.h"

#define WS_MAX_NOTE_BYTES 144

typedef struct ws_wire ws_wire;
typedef struct ws_peer ws_peer;

/* Whoever the wire works for. Only ws_wire_work calls the first two. */
typedef struct ws_wire_user {
    void (*on_frame)(struct ws_wire_user *user, char *frame, size_t nbytes);
    void (*on_write)(struct ws_wire_user *user, uint32_t imm);
    /* One post for this piece has ended, and its source is free. That does not say that the peer's port has seen it. */
    void (*on_end)(ws_piece *piece, int error);

    /* Set by the wire. */
    ws_address address;
    bool can_write;     /* otherwise there are only frames */
    bool has_lost_peer; /* the user clears it */
} ws_wire_user;

/* Where a write goes: the key of a peer's memory, and a place in it. */
typedef struct {
    uint64_t key, address;
} ws_target;

ws_wire *ws_wire_open(ws_wire_user *user, const char *device, char *error);
/* Gives the last posts a moment to leave, and closes the endpoint. Only ws_wire_unregister and ws_wire_close follow. */
void ws_wire_stop(ws_wire *wire);
void ws_wire_close(ws_wire *wire);

/* Memory for peers to write, at `*target`, or if that is NULL a source. Once unregistered, no byte lands in it. */
int ws_wire_register(ws_wire *wire, const ws_memory *memory, void **handle, ws_target *target);
void ws_wire_unregister(void *handle);

/* Peers are shared, and counted. */
int ws_wire_meet(ws_wire *wire, const ws_address *address, ws_peer **peer);
void ws_peer_release(ws_peer *peer);
/* Nonzero once a send to it has failed. All later posts then fail, until everyone has released it. */
int ws_peer_error(const ws_peer *peer);

/* Each ends in one `on_end`, perhaps at once. The first two carry the piece's run; the last copies `bytes`. */
void ws_wire_write(ws_wire *wire, ws_peer *peer, ws_piece *piece, ws_target target, uint32_t imm);
void ws_wire_send(ws_wire *wire, ws_peer *peer, ws_piece *piece);
/* With no piece, nothing is reported, and the note is dropped if the peer has too many waiting. */
void ws_wire_note(ws_wire *wire, ws_peer *peer, ws_piece *piece, const void *bytes, size_t nbytes);
/* Ends those posts for a link's pieces that the provider has not taken yet. */
void ws_wire_withdraw(ws_wire *wire, ws_peer *peer, const ws_link *link);

/* Handles a batch of completions, and returns whether there were any. */
bool ws_wire_work(ws_wire *wire);
/* To be called a few times a second. Forgets dead peers. A roll call also finds out which those are. */
void ws_wire_tidy(ws_wire *wire, bool roll_call);
/* A writer has died, perhaps in the middle of frames whose buffers will then never come back. Posts others. */
void ws_wire_distrust_buffers(ws_wire *wire);
/* Sleeps, whatever arrives meanwhile, and returns whether it was woken. */
bool ws_wire_nap(ws_wire *wire, int64_t ns);
void ws_wire_wake(ws_wire *wire);

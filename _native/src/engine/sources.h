/* The memory that a port sends from: what its user has pinned, and the sender's ring, whose slots stage all the rest. */
#pragma once

#include "transport.h"

/* Messages and short writes take a small slot, so that a thousand quiet links do not hold half a GiB. */
#define WS_SMALL_SLOT_BYTES 4096

struct ws_pin {
    ws_pin *next;
    ws_memory memory;
    void *handle;
    int64_t users; /* the pieces that read it, and its owner until ws_sources_unpin */
};

typedef struct ws_slot ws_slot;

struct ws_sources {
    const ws_transport *transport;
    void *state;
    ws_pin *pins, *ring;
    ws_slot *free_slots[2]; /* large and small */
    int64_t max_slots, slots_in_use, num_writers;
};

int ws_sources_pin(ws_sources *sources, const ws_memory *memory, ws_pin **pin);
/* No new piece reads the memory through this pin. The NIC forgets it when the last one is done. */
void ws_sources_unpin(ws_sources *sources, ws_pin *pin);
/* A pin that holds all of a range, or NULL. */
ws_pin *ws_sources_find(ws_sources *sources, const char *start, int64_t nbytes);

/* Gives the piece a slot of at least `nbytes`. False if it must wait for another piece, or if the link has broken. */
bool ws_sources_stage(ws_sources *sources, ws_piece *piece, int64_t nbytes);
/* Takes back a piece's slot or pin. */
void ws_sources_release(ws_sources *sources, ws_piece *piece);

/* After the last piece, and before the transport closes. */
void ws_sources_close(ws_sources *sources);

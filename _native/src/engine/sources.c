#include "sources.h"

#include <errno.h>
#include <stdlib.h>
#include <sys/mman.h>

/* Lies in a slot while that is free. Slots are reused last in, first out, so that they stay in the cache. */
struct ws_slot {
    ws_slot *next;
    void *handle;
};

/* ---- Pins ---- */

static int add_pin(ws_sources *sources, ws_pin **list, const ws_memory *memory) {
    void *handle = NULL;
    int error = sources->transport->pin ? sources->transport->pin(sources->state, memory, &handle) : 0;
    if (error) return error;
    ws_pin *pin = ws_new(sizeof *pin);
    *pin = (ws_pin){*list, *memory, handle, .users = 1};
    *list = pin;
    return 0;
}

static void let_go(ws_sources *sources, ws_pin *pin) {
    if (--pin->users) return;
    if (sources->transport->unpin) sources->transport->unpin(sources->state, pin->handle);
    free(pin);
}

int ws_sources_pin(ws_sources *sources, const ws_memory *memory, ws_pin **pin) {
    int error = add_pin(sources, &sources->pins, memory);
    *pin = error ? NULL : sources->pins;
    return error;
}

void ws_sources_unpin(ws_sources *sources, ws_pin *pin) {
    ws_pin **at = &sources->pins;
    while (*at != pin) at = &(*at)->next;
    *at = pin->next;
    let_go(sources, pin);
}

/* Moves it to the front, since the next run most likely lies in it too. */
ws_pin *ws_sources_find(ws_sources *sources, const char *start, int64_t nbytes) {
    for (ws_pin **at = &sources->pins, *pin; (pin = *at); at = &pin->next) {
        int64_t offset = (int64_t)start - pin->memory.pointer;
        if (offset < 0 || nbytes > pin->memory.nbytes - offset) continue;
        *at = pin->next;
        pin->next = sources->pins;
        return sources->pins = pin;
    }
    return NULL;
}

/* ---- The ring ---- */

static void free_slot(ws_sources *sources, char *bytes, int64_t nbytes, void *handle) {
    ws_slot **list = &sources->free_slots[nbytes < WS_PIECE_BYTES], *slot = (ws_slot *)bytes;
    *slot = (ws_slot){*list, handle};
    *list = slot;
}

static int grow(ws_sources *sources, int64_t slot_bytes) {
    char *pages = mmap(NULL, WS_PIECE_BYTES, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (pages == MAP_FAILED) return errno;
    /* After a fork, copy-on-write could part these pages from the ones that the NIC reads. */
    madvise(pages, WS_PIECE_BYTES, MADV_DONTFORK);
    int error = add_pin(sources, &sources->ring, &(ws_memory){(int64_t)pages, WS_PIECE_BYTES, .dmabuf = -1});
    if (error) munmap(pages, WS_PIECE_BYTES);
    for (int64_t at = 0; at < WS_PIECE_BYTES && !error; at += slot_bytes)
        free_slot(sources, pages + at, slot_bytes, sources->ring->handle);
    return error;
}

/* A link always gets its first slot, so stalled links cannot starve the others. Up to half the ring is kept for that. */
static bool has_room(const ws_sources *sources, const ws_link *link) {
    int64_t kept = sources->num_writers < sources->max_slots / 2 ? sources->num_writers : sources->max_slots / 2;
    return !link->slots || sources->slots_in_use + kept < sources->max_slots;
}

bool ws_sources_stage(ws_sources *sources, ws_piece *piece, int64_t nbytes) {
    ws_link *link = piece->link;
    bool small = nbytes <= WS_SMALL_SLOT_BYTES && !sources->transport->take_slot;
    if (!small && link->slots == link->traits->slots) return false;
    piece->slot_bytes = small ? WS_SMALL_SLOT_BYTES : WS_PIECE_BYTES;
    if (sources->transport->take_slot) {
        piece->slot = sources->transport->take_slot(sources->state, link);
    } else {
        if (!small && !has_room(sources, link)) return false;
        if (!sources->free_slots[small] && (link->error = grow(sources, piece->slot_bytes))) return false;
        ws_slot *slot = sources->free_slots[small];
        sources->free_slots[small] = slot->next;
        piece->slot = (char *)slot;
        piece->handle = slot->handle;
    }
    link->slots += !small;
    sources->slots_in_use += !small;
    return true;
}

void ws_sources_release(ws_sources *sources, ws_piece *piece) {
    if (piece->pin) let_go(sources, piece->pin);
    if (!piece->slot) return;
    bool large = piece->slot_bytes == WS_PIECE_BYTES;
    sources->slots_in_use -= large;
    if (piece->link) piece->link->slots -= large;
    if (sources->transport->return_slot) sources->transport->return_slot(sources->state, piece->link, piece->slot);
    else free_slot(sources, piece->slot, piece->slot_bytes, piece->handle);
}

void ws_sources_close(ws_sources *sources) {
    for (ws_pin *pin = sources->ring, *next; pin; pin = next) {
        void *pages = (void *)pin->memory.pointer;
        next = pin->next;
        let_go(sources, pin);
        munmap(pages, WS_PIECE_BYTES);
    }
}

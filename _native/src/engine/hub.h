/* The hub: where an engine's progress threads leave news for Python, and count immediates. Thread-safe. */
#pragma once

#include <errno.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

/* A ticket names something that Python waits for. Messages, which nobody waits for, have this one. */
#define WS_MESSAGE_TICKET 0

/* The error of an operation that was cancelled. ECANCELED is for those whose link was closed. */
#define WS_CANCELLED ERESTART

typedef struct ws_event {
    struct ws_event *next;
    uint64_t ticket;
    int error; /* 0 or an errno */
    size_t nbytes;
    char message[];
} ws_event;

typedef struct ws_hub ws_hub;

ws_hub *ws_hub_new(void);
void ws_hub_free(ws_hub *hub);

void ws_hub_finish(ws_hub *hub, uint64_t ticket, int error);
void ws_hub_message(ws_hub *hub, const char *message, size_t nbytes);

/* Sleeps until there are events, and hands them all over, oldest first. NULL once stopped and empty. */
ws_event *ws_hub_take(ws_hub *hub);
/* The ticket of the oldest event if that is a success, and otherwise WS_MESSAGE_TICKET. */
uint64_t ws_hub_peek(ws_hub *hub);
/* Removes that event, unless ws_hub_take has come between. */
bool ws_hub_pop(ws_hub *hub, uint64_t ticket);
void ws_hub_stop(ws_hub *hub);

/* While a thread is hushed, its events wake nobody. A later ws_hub_tell must then do that. */
void ws_hub_hush(bool hushed);
void ws_hub_tell(ws_hub *hub);

/* An operation that is split, over rails or in time, divides WS_WHOLE among its parts, and gives them a `group` that no
 * other operation has. It counts when the shares that have arrived add up again. */
#define WS_WHOLE (UINT64_C(1) << 62)

typedef struct {
    uint64_t group, share;
    uint32_t imm, reserved;
} ws_signal;

/* The ImmCounter. Arrivals are kept until an expectation consumes them, so they may come first. */
void ws_counter_arrive(ws_hub *hub, ws_signal signal, uint64_t region_key);
/* Drops the operations of which only some parts have reached a region. */
void ws_counter_abandon(ws_hub *hub, uint64_t region_key);
/* A write with this immediate did not land whole: the expectations that are met fail, until ws_counter_forget. */
void ws_counter_spoil(ws_hub *hub, uint32_t imm, int error);
void ws_counter_expect(ws_hub *hub, uint32_t imm, uint64_t count, uint64_t ticket);
/* Consumes the arrivals if they are there, and no expectation is ahead. Returns 0 or their errno, and otherwise -1. */
int ws_counter_take(ws_hub *hub, uint32_t imm, uint64_t count);
/* Drops an expectation and keeps the arrivals. False if it was already met. */
bool ws_counter_withdraw(ws_hub *hub, uint32_t imm, uint64_t ticket);
/* Drops the arrivals, and fails the expectations with ECANCELED. */
void ws_counter_forget(ws_hub *hub, uint32_t imm);
/* The same for every immediate. */
void ws_counter_clear(ws_hub *hub);
uint64_t ws_counter_read(ws_hub *hub, uint32_t imm);

/* calloc for small records. A progress thread has nobody to report a failure to, so this aborts instead. */
void *ws_new(size_t nbytes);

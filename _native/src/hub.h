/* The hub: where an engine's progress threads leave news for Python, and count immediates. Thread-safe. */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

/* A ticket names something that Python waits for. Messages, which nobody waits for, have this one. */
#define WS_MESSAGE_TICKET 0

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
void ws_hub_stop(ws_hub *hub);

/* The ImmCounter. Arrivals are kept until an expectation consumes them, so they may come first. */
void ws_counter_arrive(ws_hub *hub, uint32_t imm);
/* A write with this immediate did not land whole: the expectations that its arrivals meet will fail. */
void ws_counter_spoil(ws_hub *hub, uint32_t imm, int error);
void ws_counter_expect(ws_hub *hub, uint32_t imm, uint64_t count, uint64_t ticket);
/* Drops an expectation and keeps the arrivals. False if it was already met. */
bool ws_counter_withdraw(ws_hub *hub, uint32_t imm, uint64_t ticket);
/* Drops the arrivals, and fails the expectations with ECANCELED. */
void ws_counter_forget(ws_hub *hub, uint32_t imm);
uint64_t ws_counter_read(ws_hub *hub, uint32_t imm);

/* calloc for small records. A progress thread has nobody to report a failure to, so this aborts instead. */
void *ws_new(size_t nbytes);

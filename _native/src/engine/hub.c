#include "hub.h"

#include <errno.h>
#include <pthread.h>
#include <stdlib.h>
#include <string.h>

#define BUCKETS 1024
/* Messages are dropped beyond this backlog, which only a callback that never returns can build up. */
#define MAX_BACKLOG_BYTES (256 << 20)
/* Split operations that were cancelled or broke off never add up. Beyond this many, the older half is dropped. */
#define MAX_SPLITS (1 << 17)

typedef struct split {
    struct split *next;
    uint64_t group, region_key, shares, number;
} split;

typedef struct expectation {
    struct expectation *next;
    uint64_t count, ticket;
} expectation;

/* Exists only while it has arrivals, expectations or an error. */
typedef struct tally {
    struct tally *next;
    uint32_t imm;
    int error;
    uint64_t arrived;
    expectation *expected;
} tally;

struct ws_hub {
    pthread_mutex_t lock;
    pthread_cond_t news;
    bool stopped;
    ws_event *events, **events_end;
    size_t backlog_bytes;
    tally *tallies[BUCKETS];
    split *splits[BUCKETS];
    uint64_t num_splits, splits_ever;
};

static _Thread_local bool is_hushed;

void *ws_new(size_t nbytes) {
    void *memory = calloc(1, nbytes);
    if (!memory) abort();
    return memory;
}

ws_hub *ws_hub_new(void) {
    ws_hub *hub = ws_new(sizeof *hub);
    pthread_mutex_init(&hub->lock, NULL);
    pthread_cond_init(&hub->news, NULL);
    hub->events_end = &hub->events;
    return hub;
}

/* Those that were begun before the `number`-th, or in that region. */
static void drop_splits(ws_hub *hub, uint64_t number, const uint64_t *region_key) {
    for (int i = 0; i < BUCKETS && hub->num_splits; i++) {
        for (split **at = &hub->splits[i], *s; (s = *at);) {
            if (s->number < number || (region_key && s->region_key == *region_key)) {
                *at = s->next;
                hub->num_splits--;
                free(s);
            } else {
                at = &s->next;
            }
        }
    }
}

void ws_hub_free(ws_hub *hub) {
    drop_splits(hub, UINT64_MAX, NULL);
    ws_counter_clear(hub);
    for (ws_event *event = hub->events, *next; event; event = next) {
        next = event->next;
        free(event);
    }
    free(hub);
}

static void push(ws_hub *hub, uint64_t ticket, int error, const char *message, size_t nbytes) {
    ws_event *event = ws_new(sizeof *event + nbytes);
    *event = (ws_event){.ticket = ticket, .error = error, .nbytes = nbytes};
    if (nbytes) memcpy(event->message, message, nbytes);
    *hub->events_end = event;
    hub->events_end = &event->next;
    hub->backlog_bytes += sizeof *event + nbytes;
}

/* Signalling after the unlock spares the woken thread a second sleep on the mutex. */
static void unlock_and_tell(ws_hub *hub) {
    bool news = hub->events || hub->stopped;
    pthread_mutex_unlock(&hub->lock);
    if (news && !is_hushed) pthread_cond_signal(&hub->news);
}

void ws_hub_hush(bool hushed) { is_hushed = hushed; }

void ws_hub_tell(ws_hub *hub) {
    pthread_mutex_lock(&hub->lock);
    unlock_and_tell(hub);
}

void ws_hub_finish(ws_hub *hub, uint64_t ticket, int error) {
    pthread_mutex_lock(&hub->lock);
    push(hub, ticket, error, NULL, 0);
    unlock_and_tell(hub);
}

void ws_hub_message(ws_hub *hub, const char *message, size_t nbytes) {
    pthread_mutex_lock(&hub->lock);
    if (hub->backlog_bytes < MAX_BACKLOG_BYTES) push(hub, WS_MESSAGE_TICKET, 0, message, nbytes);
    unlock_and_tell(hub);
}

ws_event *ws_hub_take(ws_hub *hub) {
    pthread_mutex_lock(&hub->lock);
    while (!hub->events && !hub->stopped) pthread_cond_wait(&hub->news, &hub->lock);
    ws_event *events = hub->events;
    hub->events = NULL;
    hub->events_end = &hub->events;
    hub->backlog_bytes = 0;
    pthread_mutex_unlock(&hub->lock);
    return events;
}

uint64_t ws_hub_peek(ws_hub *hub) {
    pthread_mutex_lock(&hub->lock);
    uint64_t ticket = hub->events && !hub->events->error ? hub->events->ticket : WS_MESSAGE_TICKET;
    pthread_mutex_unlock(&hub->lock);
    return ticket;
}

bool ws_hub_pop(ws_hub *hub, uint64_t ticket) {
    pthread_mutex_lock(&hub->lock);
    ws_event *event = hub->events;
    bool is_there = event && event->ticket == ticket && !event->error;
    if (is_there) {
        if (!(hub->events = event->next)) hub->events_end = &hub->events;
        hub->backlog_bytes -= sizeof *event;
        free(event);
    }
    pthread_mutex_unlock(&hub->lock);
    return is_there;
}

void ws_hub_stop(ws_hub *hub) {
    pthread_mutex_lock(&hub->lock);
    hub->stopped = true;
    unlock_and_tell(hub);
}

/* Locks the hub, and finds or makes the tally of `imm`. */
static tally **open_tally(ws_hub *hub, uint32_t imm) {
    pthread_mutex_lock(&hub->lock);
    tally **at = &hub->tallies[(imm * 2654435761u) >> 22];
    while (*at && (*at)->imm != imm) at = &(*at)->next;
    if (!*at) {
        *at = ws_new(sizeof **at);
        (*at)->imm = imm;
    }
    return at;
}

static void finish_oldest(ws_hub *hub, tally *t, int error) {
    expectation *oldest = t->expected;
    t->expected = oldest->next;
    push(hub, oldest->ticket, error, NULL, 0);
    free(oldest);
}

/* Returns the tally's error. That stays, since the write that caused it may be among the arrivals still to come. */
static int consume(tally *t, uint64_t count) {
    t->arrived -= count;
    return t->error;
}

/* Meets the expectations that can be met, and unlocks the hub. */
static void close_tally(ws_hub *hub, tally **at) {
    tally *t = *at;
    while (t->expected && t->arrived >= t->expected->count) finish_oldest(hub, t, consume(t, t->expected->count));
    if (!t->arrived && !t->expected && !t->error) {
        *at = t->next;
        free(t);
    }
    unlock_and_tell(hub);
}

/* Whether this share completes its operation. */
static bool adds_up(ws_hub *hub, ws_signal signal, uint64_t region_key) {
    if (signal.share >= WS_WHOLE) return signal.share == WS_WHOLE;
    if (hub->num_splits >= MAX_SPLITS) drop_splits(hub, hub->splits_ever - MAX_SPLITS / 2, NULL);
    split **at = &hub->splits[signal.group % BUCKETS];
    while (*at && (*at)->group != signal.group) at = &(*at)->next;
    if (!*at) {
        *at = ws_new(sizeof **at);
        **at = (split){.group = signal.group, .region_key = region_key, .number = hub->splits_ever++};
        hub->num_splits++;
    }
    split *s = *at;
    uint64_t shares = s->shares += signal.share;
    if (shares >= WS_WHOLE) {
        *at = s->next;
        hub->num_splits--;
        free(s);
    }
    return shares == WS_WHOLE;
}

void ws_counter_arrive(ws_hub *hub, ws_signal signal, uint64_t region_key) {
    tally **at = open_tally(hub, signal.imm);
    (*at)->arrived += adds_up(hub, signal, region_key);
    close_tally(hub, at);
}

void ws_counter_abandon(ws_hub *hub, uint64_t region_key) {
    pthread_mutex_lock(&hub->lock);
    drop_splits(hub, 0, &region_key);
    pthread_mutex_unlock(&hub->lock);
}

int ws_counter_take(ws_hub *hub, uint32_t imm, uint64_t count) {
    tally **at = open_tally(hub, imm);
    int result = !(*at)->expected && (*at)->arrived >= count ? consume(*at, count) : -1;
    is_hushed = true; /* It has made no event, and those of a hushed thread can wait. */
    close_tally(hub, at);
    is_hushed = false;
    return result;
}

void ws_counter_spoil(ws_hub *hub, uint32_t imm, int error) {
    tally **at = open_tally(hub, imm);
    (*at)->error = error;
    close_tally(hub, at);
}

void ws_counter_expect(ws_hub *hub, uint32_t imm, uint64_t count, uint64_t ticket) {
    tally **at = open_tally(hub, imm);
    expectation **end = &(*at)->expected;
    while (*end) end = &(*end)->next;
    *end = ws_new(sizeof **end);
    **end = (expectation){.count = count, .ticket = ticket};
    close_tally(hub, at);
}

bool ws_counter_withdraw(ws_hub *hub, uint32_t imm, uint64_t ticket) {
    tally **at = open_tally(hub, imm);
    expectation **place = &(*at)->expected;
    while (*place && (*place)->ticket != ticket) place = &(*place)->next;
    expectation *found = *place;
    if (found) *place = found->next;
    close_tally(hub, at);
    bool withdrawn = found != NULL;
    free(found);
    return withdrawn;
}

void ws_counter_forget(ws_hub *hub, uint32_t imm) {
    tally **at = open_tally(hub, imm);
    while ((*at)->expected) finish_oldest(hub, *at, ECANCELED);
    (*at)->arrived = 0;
    (*at)->error = 0;
    close_tally(hub, at);
}

void ws_counter_clear(ws_hub *hub) {
    pthread_mutex_lock(&hub->lock);
    for (int i = 0; i < BUCKETS; i++) {
        for (tally *t; (t = hub->tallies[i]); free(t)) {
            while (t->expected) finish_oldest(hub, t, ECANCELED);
            hub->tallies[i] = t->next;
        }
    }
    unlock_and_tell(hub);
}

uint64_t ws_counter_read(ws_hub *hub, uint32_t imm) {
    tally **at = open_tally(hub, imm);
    uint64_t arrived = (*at)->arrived;
    close_tally(hub, at);
    return arrived;
}

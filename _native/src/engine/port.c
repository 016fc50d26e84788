#include "port.h"

#include <errno.h>
#include <pthread.h>
#include <sched.h>
#include <semaphore.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

#include "traffic.h"

/* How long the thread stays away after a borrower's last call. It bounds how late work and callbacks can then be. */
#define LOAN_NS 1000000
/* How long a borrower spins with nothing to do, and how long it works before Python may look for Ctrl-C. */
#define SPIN_NS 1000000
#define SHIFT_NS (10 * NS_PER_MS)
/* Only its duration tells that a poll has moved part of a long write. */
#define EMPTY_POLL_NS 10000

typedef struct command {
    struct command *next;
    enum { LISTEN, UNLISTEN, PIN, UNPIN, CONNECT, DISCONNECT, SUBMIT, CANCEL, STOP } kind;
    ws_inbox *inbox;
    const ws_memory *memory;
    ws_pin *pin;
    ws_link *link;
    ws_op *op;
    int64_t imm; /* to cancel, or -1 for all */
    sem_t *done; /* if set, the caller waits and owns the command */
    int error;
} command;

struct ws_port {
    pthread_t thread;

    pthread_mutex_t working; /* guards these two; the thread holds it, even asleep, unless the port is lent */
    ws_traffic traffic;
    _Atomic bool stopping;

    pthread_mutex_t lock; /* guards the rest */
    command *commands, **commands_end;
    bool closed;
    _Atomic bool lent;
    _Atomic int64_t lent_until_ns;
    pthread_cond_t recalled;
};

/* ---- Working the port ---- */

static void obey(ws_port *port, command *c) {
    ws_traffic *traffic = &port->traffic;
    switch (c->kind) {
    case LISTEN:
        c->error = traffic->transport->listen(traffic->state, c->inbox);
        break;
    case UNLISTEN:
        traffic->transport->unlisten(traffic->state, c->inbox);
        ws_inbox_settle(c->inbox);
        ws_counter_abandon(traffic->hub, c->inbox->key);
        break;
    case PIN:
        c->error = ws_sources_pin(&traffic->sources, c->memory, &c->pin);
        break;
    case UNPIN:
        ws_sources_unpin(&traffic->sources, c->pin);
        break;
    case CONNECT:
        ws_traffic_connect(traffic, c->link);
        break;
    case DISCONNECT:
        ws_traffic_disconnect(traffic, c->link);
        break;
    case CANCEL:
        ws_traffic_cancel(c->link, c->imm < 0 ? NULL : &(uint32_t){c->imm});
        /* fall through */
    case SUBMIT:
        ws_traffic_submit(traffic, c->link, c->op);
        break;
    case STOP:
        port->stopping = true;
        break;
    }
}

static void obey_all(ws_port *port) {
    pthread_mutex_lock(&port->lock);
    command *commands = port->commands;
    port->commands = NULL;
    port->commands_end = &port->commands;
    pthread_mutex_unlock(&port->lock);

    for (command *c = commands, *next; c; c = next) {
        next = c->next;
        obey(port, c);
        if (c->done) sem_post(c->done);
        else free(c);
    }
}

/* ---- The progress thread ---- */

static bool is_wanted(ws_port *port) { return port->lent_until_ns && ws_now_ns() < port->lent_until_ns; }

/* Stays away while borrowers keep coming. It passes their events on, in batches. */
static void lend(ws_port *port) {
    pthread_mutex_unlock(&port->working);
    pthread_mutex_lock(&port->lock);
    port->lent = true;
    for (int64_t until_ns; !port->commands && !port->stopping && ws_now_ns() < (until_ns = port->lent_until_ns);) {
        struct timespec until = {until_ns / 1000000000, until_ns % 1000000000};
        pthread_cond_clockwait(&port->recalled, &port->lock, CLOCK_MONOTONIC, &until);
        ws_hub_tell(port->traffic.hub);
    }
    port->lent = false;
    pthread_mutex_unlock(&port->lock);
    pthread_mutex_lock(&port->working);
    ws_hub_tell(port->traffic.hub);
}

static int timeout_ms(int64_t due_ns) {
    if (!due_ns || due_ns == WS_NEVER) return due_ns ? -1 : 0;
    int64_t left_ns = due_ns - ws_now_ns();
    return left_ns < 0 ? 0 : (left_ns + NS_PER_MS - 1) / NS_PER_MS;
}

static void *progress(void *argument) {
    ws_port *port = argument;
    ws_traffic *traffic = &port->traffic;
    pthread_mutex_lock(&port->working);
    for (obey_all(port); !port->stopping; obey_all(port)) {
        int64_t due_ns = ws_traffic_round(traffic);
        bool lends = is_wanted(port);
        traffic->transport->poll(traffic->state, lends ? 0 : timeout_ms(due_ns));
        if (lends) lend(port);
    }
    pthread_mutex_unlock(&port->working);
    return NULL;
}

/* ---- Commands ---- */

static void leave(ws_port *port, command *c) {
    pthread_mutex_lock(&port->lock);
    bool first = !port->commands;
    *port->commands_end = c;
    port->commands_end = &c->next;
    pthread_mutex_unlock(&port->lock);
    if (!first) return;
    pthread_cond_signal(&port->recalled);
    port->traffic.transport->wake(port->traffic.state);
}

static void tell(ws_port *port, command c) { leave(port, memcpy(ws_new(sizeof c), &c, sizeof c)); }

static command ask(ws_port *port, command c) {
    sem_t done;
    sem_init(&done, 0, 0);
    c.done = &done;
    leave(port, &c);
    while (sem_wait(&done)) {}
    sem_destroy(&done);
    return c;
}

int ws_port_listen(ws_port *port, ws_inbox *inbox) { return ask(port, (command){.kind = LISTEN, .inbox = inbox}).error; }
void ws_port_unlisten(ws_port *port, ws_inbox *inbox) { ask(port, (command){.kind = UNLISTEN, .inbox = inbox}); }
void ws_port_unpin(ws_port *port, ws_pin *pin) { ask(port, (command){.kind = UNPIN, .pin = pin}); }
void ws_port_disconnect(ws_port *port, ws_link *link) { ask(port, (command){.kind = DISCONNECT, .link = link}); }
void ws_port_connect(ws_port *port, ws_link *link) { tell(port, (command){.kind = CONNECT, .link = link}); }

int ws_port_pin(ws_port *port, const ws_memory *memory, ws_pin **pin) {
    command answer = ask(port, (command){.kind = PIN, .memory = memory});
    *pin = answer.pin;
    return answer.error;
}

void ws_port_cancel(ws_port *port, ws_link *link, const uint32_t *imm, uint64_t ticket) {
    tell(port, (command){.kind = CANCEL, .link = link, .op = ws_op_flush(ticket), .imm = imm ? (int64_t)*imm : -1});
}

/* ---- Borrowing ---- */

static void put_down(ws_port *port) {
    ws_hub_hush(false);
    pthread_mutex_unlock(&port->working);
}

static bool borrow(ws_port *port) {
    if (!port->lent || pthread_mutex_trylock(&port->working)) return false;
    ws_hub_hush(true);
    if (!port->stopping) obey_all(port);
    if (!port->stopping) return true;
    put_down(port);
    return false;
}

bool ws_port_submit(ws_port *port, ws_link *link, ws_op *op) {
    if (!borrow(port)) {
        tell(port, (command){.kind = SUBMIT, .link = link, .op = op});
        return false;
    }
    ws_traffic_submit(&port->traffic, link, op);
    ws_traffic_turn(&port->traffic, link);
    put_down(port);
    return true;
}

static void ask_for(ws_port *port, int64_t now_ns) {
    if (atomic_exchange(&port->lent_until_ns, now_ns + LOAN_NS) > now_ns || port->lent) return;
    pthread_mutex_lock(&port->lock);
    if (!port->closed) port->traffic.transport->wake(port->traffic.state);
    pthread_mutex_unlock(&port->lock);
}

/* Returns whether the port has more to do at once. */
static bool work(ws_port *port) {
    if (!borrow(port)) return false;
    ws_traffic *traffic = &port->traffic;
    int64_t pieces_done = traffic->pieces_done, began_ns = ws_now_ns();
    traffic->transport->poll(traffic->state, 0);
    bool has_moved_bytes = ws_now_ns() - began_ns > EMPTY_POLL_NS;
    bool busy = !ws_traffic_round(traffic) || traffic->pieces_done != pieces_done || has_moved_bytes;
    put_down(port);
    return busy;
}

int ws_port_await(ws_port *const *ports, int num_ports, ws_hub *hub, uint32_t imm, uint64_t count) {
    int result = ws_counter_take(hub, imm, count);
    if (result >= 0 || !num_ports) return result;
    for (int64_t began_ns = ws_now_ns(), busy_ns = began_ns, now_ns = began_ns; now_ns < busy_ns + SPIN_NS;) {
        if (now_ns > began_ns + SHIFT_NS) return WS_BUSY;
        bool busy = false;
        for (int i = 0; i < num_ports; i++) {
            ask_for(ports[i], now_ns);
            busy |= work(ports[i]);
        }
        if ((result = ws_counter_take(hub, imm, count)) >= 0) return result;
        if (!busy) sched_yield();
        now_ns = ws_now_ns();
        if (busy) busy_ns = now_ns;
    }
    for (int i = 0; i < num_ports; i++) ws_port_recall(ports[i]);
    return WS_IDLE;
}

void ws_port_recall(ws_port *port) {
    if (!atomic_exchange(&port->lent_until_ns, 0)) return;
    pthread_mutex_lock(&port->lock);
    pthread_mutex_unlock(&port->lock);
    pthread_cond_signal(&port->recalled);
}

/* ---- Opening and closing ---- */

ws_port *ws_port_open(const ws_transport *transport, const ws_site *site, int64_t ring_bytes, char *error) {
    ws_traits traits = {0};
    void *state = transport->open(site, &traits, error);
    if (!state) return NULL;
    ws_port *port = ws_new(sizeof *port);
    ws_sources sources = {transport, state, .max_slots = ring_bytes / WS_PIECE_BYTES};
    port->traffic = (ws_traffic){transport, state, site->hub, traits, sources};
    port->commands_end = &port->commands;
    pthread_mutex_init(&port->working, NULL);
    pthread_mutex_init(&port->lock, NULL);
    pthread_cond_init(&port->recalled, NULL);

    /* The thread inherits a full mask, so that Ctrl-C reaches a thread that Python knows. */
    sigset_t all, before;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &before);
    int failure = pthread_create(&port->thread, NULL, progress, port);
    pthread_sigmask(SIG_SETMASK, &before, NULL);
    if (failure) {
        snprintf(error, WS_ERROR_BYTES, "cannot start a thread: %s", strerror(failure));
        ws_traffic_close(&port->traffic);
        free(port);
        return NULL;
    }
    pthread_setname_np(port->thread, "ws-progress");
    return port;
}

void ws_port_close(ws_port *port) {
    tell(port, (command){.kind = STOP});
    pthread_join(port->thread, NULL);
    pthread_mutex_lock(&port->lock);
    port->closed = true;
    pthread_mutex_unlock(&port->lock);
    ws_traffic_close(&port->traffic);
}

void ws_port_free(ws_port *port) { free(port); }

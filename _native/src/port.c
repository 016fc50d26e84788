#include "port.h"

#include <errno.h>
#include <pthread.h>
#include <semaphore.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

#define NS_PER_MS 1000000
/* A refused post is retried after a quarter of the time that the link has been blocked, within these bounds. */
#define MIN_RETRY_NS (1 * NS_PER_MS)
#define MAX_RETRY_NS (100 * NS_PER_MS)
#define NEVER INT64_MAX
/* One link at a time is the favourite, and has the thread to itself for as long as it keeps up this rate. Then the
 * thread is the limit, not the wire, and one stream suits the caches better: over tcp on loopback, by about 7%. A link
 * that is slower or stalls holds the others up by no more than the credit. */
#define FAVOURITE_BYTES_PER_NS 1.25
#define FAVOURITE_CREDIT_NS (5 * NS_PER_MS)

typedef struct command {
    struct command *next;
    enum { LISTEN, UNLISTEN, CONNECT, DISCONNECT, SUBMIT, STOP } kind;
    ws_inbox *inbox;
    ws_link *link;
    ws_op *op;
    sem_t *done; /* if set, the caller waits and owns the command */
    int error;
} command;

struct ws_port {
    const ws_transport *transport;
    void *state;
    ws_hub *hub;
    pthread_t thread;

    pthread_mutex_t lock; /* guards the commands */
    command *commands, **commands_end;

    ws_link *links; /* those that have not broken */
    ws_link *favourite;
    int64_t favoured_until_ns;
    bool stopping;
};

static int64_t now_ns(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec * INT64_C(1000000000) + now.tv_nsec;
}

static int64_t clamp(int64_t value, int64_t low, int64_t high) { return value < low ? low : value > high ? high : value; }

/* ---- Links ---- */

static void finish_oldest(ws_link *link, int error) {
    ws_op *op = link->ops;
    link->ops = op->next;
    ws_hub_finish(link->port->hub, op->ticket, error);
    free(op);
}

static void release(ws_piece *piece) {
    ws_port *port = piece->link->port;
    if (piece->slot) port->transport->return_slot(port->state, piece->link, piece->slot);
    piece->op = NULL;
}

void ws_piece_done(ws_piece *piece) {
    piece->op->in_flight--;
    piece->link->in_flight--;
    ws_link_step(piece->link);
    release(piece);
}

static void tear_down(ws_port *port, ws_link *link) {
    ws_link **at = &port->links;
    while (*at && *at != link) at = &(*at)->next;
    if (!*at) return;
    *at = link->next;
    if (port->favourite == link) port->favourite = NULL;

    if (link->state) port->transport->disconnect(port->state, link);
    for (ws_piece *piece = link->pieces; piece < link->pieces + WS_WINDOW; piece++)
        if (piece->op) release(piece);
    while (link->ops) finish_oldest(link, link->error);
    ws_hub_finish(port->hub, link->ticket, link->error);
}

/* Makes the link's next piece, unless it has no work or no room. */
static ws_piece *next_piece(ws_port *port, ws_link *link, ws_op *op) {
    if (link->in_flight == WS_WINDOW) return NULL;
    char *slot = NULL;
    if (ws_op_needs_slot(op, link) && !(slot = port->transport->take_slot(port->state, link))) return NULL;
    ws_piece *piece = link->pieces;
    while (piece->op) piece++;
    *piece = (ws_piece){.link = link, .op = op, .slot = slot};
    ws_op_cut(op, link, piece);
    op->begun = true;
    piece->last = op->cut;
    return piece;
}

static void credit(ws_port *port, ws_link *link, const ws_piece *piece) {
    if (piece->last) {
        if (port->favourite == link) port->favourite = NULL;
    } else if (!port->favourite) {
        port->favourite = link;
        port->favoured_until_ns = now_ns() + FAVOURITE_CREDIT_NS;
    } else if (port->favourite == link) {
        int64_t now = now_ns(), left = port->favoured_until_ns - now;
        left = clamp(left, -FAVOURITE_CREDIT_NS, FAVOURITE_CREDIT_NS) + piece->nbytes / FAVOURITE_BYTES_PER_NS;
        port->favoured_until_ns = now + clamp(left, -FAVOURITE_CREDIT_NS, FAVOURITE_CREDIT_NS);
    }
}

/* Posts the piece that is ready. Returns when the link next has work. */
static int64_t post(ws_port *port, ws_link *link) {
    ws_piece *piece = link->unposted;
    ws_op *op = piece->op;
    /* The immediate rides on the last piece, which waits until it cannot overtake the others. */
    if (op->cut && op->signals && op->in_flight) return NEVER;
    if (link->retry_at_ns && now_ns() < link->retry_at_ns) return link->retry_at_ns;

    op->in_flight++, link->in_flight++;
    int error = port->transport->post(port->state, piece);
    if (!error) {
        credit(port, link, piece);
        link->unposted = NULL;
        link->blocked_since_ns = link->retry_at_ns = 0;
        return 0;
    }
    op->in_flight--, link->in_flight--;
    if (error != EAGAIN) {
        link->error = error;
        return 0;
    }
    int64_t now = now_ns();
    if (!link->blocked_since_ns) link->blocked_since_ns = now;
    return link->retry_at_ns = now + clamp((now - link->blocked_since_ns) / 4, MIN_RETRY_NS, MAX_RETRY_NS);
}

static bool is_delivered(const ws_link *link, const ws_op *op) {
    return op->cut && !op->in_flight && !(link->unposted && link->unposted->op == op);
}

/* Gives a link one piece's worth of work. Returns when it next has work. */
static int64_t take_turn(ws_port *port, ws_link *link) {
    while (link->ops && is_delivered(link, link->ops)) finish_oldest(link, 0);
    if (link->error) {
        tear_down(port, link);
        return 0; /* Disconnecting may have finished pieces of other links. */
    }
    if (!link->unposted) {
        ws_op *op = link->ops;
        while (op && op->cut) op = op->next;
        if (!op || !link->ready) return NEVER;
        if (link->mapped && op->copy != op->end) {
            ws_op_store(op, link->mapped);
            ws_link_step(link);
            return 0;
        }
        /* A first piece never waits, so neither do messages and small writes. */
        if (op->begun && port->favourite && port->favourite != link && now_ns() < port->favoured_until_ns)
            return port->favoured_until_ns;
        if (!(link->unposted = next_piece(port, link, op))) return link->error ? 0 : NEVER;
    }
    return post(port, link);
}

/* ---- The progress thread ---- */

static void obey(ws_port *port, command *c) {
    ws_link *link = c->link;
    switch (c->kind) {
    case LISTEN:
        c->error = port->transport->listen(port->state, c->inbox);
        break;
    case UNLISTEN:
        port->transport->unlisten(port->state, c->inbox);
        break;
    case CONNECT:
        link->port = port;
        link->next = port->links;
        port->links = link;
        link->error = port->transport->connect(port->state, link);
        break;
    case DISCONNECT:
        if (!link->error) link->error = ECANCELED;
        tear_down(port, link);
        break;
    case SUBMIT:
        *(link->ops ? &link->ops_tail->next : &link->ops) = c->op;
        link->ops_tail = c->op;
        if (link->error) tear_down(port, link);
        while (link->error && link->ops) finish_oldest(link, link->error);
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

static void *progress(void *argument) {
    ws_port *port = argument;
    for (obey_all(port); !port->stopping; obey_all(port)) {
        int64_t due_ns = NEVER;
        for (ws_link *link = port->links, *next; link; link = next) {
            next = link->next;
            int64_t link_due_ns = take_turn(port, link);
            if (link_due_ns < due_ns) due_ns = link_due_ns;
        }
        int64_t timeout_ms = due_ns == NEVER ? -1 : 0;
        if (due_ns && due_ns != NEVER && (timeout_ms = (due_ns - now_ns() + NS_PER_MS - 1) / NS_PER_MS) < 0)
            timeout_ms = 0;
        port->transport->poll(port->state, (int)timeout_ms);
    }
    return NULL;
}

/* ---- Other threads ---- */

static void leave(ws_port *port, command *c) {
    pthread_mutex_lock(&port->lock);
    bool first = !port->commands;
    *port->commands_end = c;
    port->commands_end = &c->next;
    pthread_mutex_unlock(&port->lock);
    if (first) port->transport->wake(port->state);
}

static void tell(ws_port *port, command c) { leave(port, memcpy(ws_new(sizeof c), &c, sizeof c)); }

static int ask(ws_port *port, command c) {
    sem_t done;
    sem_init(&done, 0, 0);
    c.done = &done;
    leave(port, &c);
    while (sem_wait(&done)) {}
    sem_destroy(&done);
    return c.error;
}

ws_port *ws_port_open(const ws_transport *transport, ws_hub *hub, const char *host, int64_t ring_bytes, char *error) {
    void *state = transport->open(hub, host, ring_bytes, error);
    if (!state) return NULL;
    ws_port *port = ws_new(sizeof *port);
    *port = (ws_port){.transport = transport, .state = state, .hub = hub, .commands_end = &port->commands};
    pthread_mutex_init(&port->lock, NULL);

    /* The thread inherits a full mask, so that Ctrl-C reaches a thread that Python knows. */
    sigset_t all, before;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &before);
    int failure = pthread_create(&port->thread, NULL, progress, port);
    pthread_sigmask(SIG_SETMASK, &before, NULL);
    if (failure) {
        snprintf(error, WS_ERROR_BYTES, "cannot start a thread: %s", strerror(failure));
        transport->close(state);
        free(port);
        return NULL;
    }
    pthread_setname_np(port->thread, "ws-progress");
    return port;
}

void ws_port_close(ws_port *port) {
    tell(port, (command){.kind = STOP});
    pthread_join(port->thread, NULL);
    port->transport->close(port->state);
    free(port);
}

int ws_port_listen(ws_port *port, ws_inbox *inbox) { return ask(port, (command){.kind = LISTEN, .inbox = inbox}); }
void ws_port_unlisten(ws_port *port, ws_inbox *inbox) { ask(port, (command){.kind = UNLISTEN, .inbox = inbox}); }
void ws_port_disconnect(ws_port *port, ws_link *link) { ask(port, (command){.kind = DISCONNECT, .link = link}); }
void ws_port_connect(ws_port *port, ws_link *link) { tell(port, (command){.kind = CONNECT, .link = link}); }

void ws_port_submit(ws_port *port, ws_link *link, ws_op *op) {
    tell(port, (command){.kind = SUBMIT, .link = link, .op = op});
}

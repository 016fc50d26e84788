/* The `efa` transport: links and inboxes over a port's one endpoint, since a NIC has few queue pairs.
 *
 * wire.h carries bytes in no order, order.h decides when they take effect, and note.h opens and ends links.
 * A link is a `writer` at one end and a `session` at the other. A piece is done when the session has counted it. */
#include "transports/fabric.h"

#ifndef WS_HAS_FABRIC

const ws_transport ws_efa = {.open = ws_fabric_absent};

#else

#include <sched.h>
#include <stdlib.h>
#include <string.h>
#include <sys/random.h>

#include "note.h"
#include "table.h"
#include "engine/traffic.h"

#define MAX_SESSIONS (1 << 16)
#define MAX_HELD_BYTES (256 << 20)
/* How often unanswered links ask again, and how often the others are asked whether they are alive. */
#define TICK_NS (200 * NS_PER_MS)
#define TICKS_PER_ROLL_CALL 50
/* Nothing wakes the thread when a packet comes. After some spinning it naps, for an eighth of the time since the last. */
#define SPIN_NS 200000
#define MAX_NAP_NS (8 * NS_PER_MS)

typedef struct {
    ws_entry entry; /* by the region's key */
    const ws_inbox *inbox;
    void *handle;
    ws_target target;
} door;

typedef struct session {
    ws_entry entry; /* by the writer's name for the link */
    ws_entry by_number;
    ws_peer *peer;
    const door *door;
    uint64_t token;
    struct session *next_owing;
    bool owes; /* a STATUS */
    ws_order order;
} session;

/* Lies in a piece's context. */
typedef struct {
    ws_piece *next;
    uint32_t count; /* that the session has once this piece has taken effect */
    int awaits;     /* the end of each post, and that count */
    int error;
} __attribute__((may_alias)) flight;

typedef struct {
    ws_entry entry; /* by its name */
    ws_link *link;
    ws_peer *peer;
    uint64_t token, nbytes;
    ws_target target;
    uint32_t posted, counted;
    ws_piece *uncounted, **uncounted_end;
    bool is_recent; /* it has begun to wait, or had an answer, since the last tick */
} writer;

typedef struct {
    ws_wire_user user;
    ws_wire *wire;
    ws_hub *hub;
    ws_table doors, sessions, numbers, writers;
    session *owing;
    uint32_t numbers_given;
    int64_t room_bytes, ticks, tick_ns, busy_ns;
} port;

static uint64_t random_word(void) {
    uint64_t word;
    while (getrandom(&word, sizeof word, 0) != sizeof word) {}
    return word;
}

static void say(port *p, ws_peer *peer, ws_note note) {
    note.from = p->user.address;
    ws_wire_note(p->wire, peer, NULL, &note, sizeof note);
}

/* Answers a note about a link that is not known here. */
static void turn_away(port *p, const ws_note *note, uint64_t kind, int error) {
    ws_peer *peer;
    if (ws_wire_meet(p->wire, &note->from, &peer)) return;
    say(p, peer, (ws_note){.kind = kind, .link = note->link, .error = error});
    ws_peer_release(peer);
}

/* ---- The inbox's side ---- */

static bool takes_writes(const session *s) { return s->by_number.key < WS_ORDER_LINKS; }

static void tell_status(port *p, const session *s, int error) {
    say(p, s->peer, (ws_note){.kind = WS_NOTE_STATUS, .link = s->entry.key, .token = s->token, .count = s->order.count,
                              .error = error, .target = s->door->target,
                              .nbytes = takes_writes(s) ? s->door->inbox->memory.nbytes : 0});
}

/* One STATUS answers a whole batch of arrivals. */
static void owe(port *p, session *s) {
    if (s->owes) return;
    s->owes = true;
    s->next_owing = p->owing;
    p->owing = s;
}

static void pay(port *p) {
    for (session *s; (s = p->owing); s->owes = false) {
        p->owing = s->next_owing;
        tell_status(p, s, 0);
    }
}

/* Tells the writer why, if there is an error. */
static void end_session(port *p, session *s, int error) {
    if (s->owes) pay(p);
    if (error) tell_status(p, s, error);
    ws_order_clear(&s->order);
    ws_table_remove(&p->sessions, &s->entry);
    ws_table_remove(&p->numbers, &s->by_number);
    ws_peer_release(s->peer);
    free(s);
}

/* A number that fits in an immediate is given out once, so no late write can count for another link. Links that take no
 * writes get other numbers, and so do all links once those have run out: they then send parcels. */
static uint32_t new_number(port *p, const door *d) {
    if (d->handle && p->numbers_given + 1 < WS_ORDER_LINKS) return ++p->numbers_given;
    uint32_t number;
    do number = random_word();
    while (number < WS_ORDER_LINKS || ws_table_find(&p->numbers, number));
    return number;
}

static void on_hello(port *p, const ws_note *note) {
    const door *d = ws_table_find(&p->doors, note->key);
    session *s = ws_table_find(&p->sessions, note->link);
    if (!d || (s ? s->door != d : p->sessions.size == MAX_SESSIONS)) {
        turn_away(p, note, WS_NOTE_STATUS, d && !s ? EUSERS : ECONNREFUSED);
        return;
    }
    if (!s) {
        ws_peer *peer;
        if (ws_wire_meet(p->wire, &note->from, &peer)) return;
        uint32_t number = new_number(p, d);
        s = ws_new(sizeof *s);
        *s = (session){.peer = peer, .door = d, .token = random_word() << 32 | number};
        s->order = (ws_order){p->hub, d->inbox, &p->room_bytes};
        ws_table_add(&p->sessions, &s->entry, note->link);
        ws_table_add(&p->numbers, &s->by_number, number);
        p->busy_ns = ws_now_ns();
    }
    owe(p, s);
}

static session *numbered(port *p, uint32_t number) {
    char *entry = ws_table_find(&p->numbers, number);
    return entry ? (session *)(entry - offsetof(session, by_number)) : NULL;
}

static void after_arrival(port *p, session *s, uint32_t count_before, int error) {
    p->busy_ns = ws_now_ns();
    if (error) end_session(p, s, error);
    else if (s->order.count != count_before) owe(p, s);
}

/* Neither a write nor a frame says who sent it. If its link is unknown, the writer learns so from its next HELLO. */
static void on_write(ws_wire_user *user, uint32_t imm) {
    session *s = numbered((port *)user, ws_order_link(imm));
    if (!s) return;
    uint32_t count = s->order.count;
    after_arrival((port *)user, s, count, ws_order_write(&s->order, imm));
}

static void on_link_frame(port *p, uint64_t token, char *frame, size_t nbytes) {
    session *s = numbered(p, token);
    if (!s || s->token != token) return;
    uint32_t count = s->order.count;
    after_arrival(p, s, count, ws_order_frame(&s->order, frame, nbytes));
}

static int efa_listen(void *state, ws_inbox *inbox) {
    port *p = state;
    door d = {.inbox = inbox};
    inbox->direct &= p->user.can_write;
    int error = inbox->direct ? ws_wire_register(p->wire, &inbox->memory, &d.handle, &d.target) : 0;
    if (error && !inbox->memory.on_device) return error;
    inbox->direct &= !error;
    inbox->address = p->user.address;
    inbox->state = memcpy(ws_new(sizeof d), &d, sizeof d);
    ws_table_add(&p->doors, inbox->state, inbox->key);
    return 0;
}

static void efa_unlisten(void *state, ws_inbox *inbox) {
    port *p = state;
    door *d = inbox->state;
    if (d->handle) ws_wire_unregister(d->handle);
    WS_EACH(session, s, &p->sessions) if (s->door == d) end_session(p, s, ECONNRESET);
    ws_table_remove(&p->doors, &d->entry);
    free(d);
    p->busy_ns = ws_now_ns();
}

/* ---- The link's side ---- */

static flight *flight_of(ws_piece *piece) { return (flight *)piece->context; }

static void break_link(ws_link *link, int error) { link->error = link->error ?: error; }

static void on_end(ws_piece *piece, int error) {
    flight *f = flight_of(piece);
    f->error = f->error ?: error;
    if (piece->link) break_link(piece->link, error);
    if (!--f->awaits) ws_piece_done(piece, f->error);
}

static void stop_awaiting_count(writer *w, int error) {
    ws_piece *piece = w->uncounted;
    if (!(w->uncounted = flight_of(piece)->next)) w->uncounted_end = &w->uncounted;
    on_end(piece, error);
}

static void say_hello(port *p, const writer *w) { say(p, w->peer, (ws_note){w->link->key, WS_NOTE_HELLO, w->entry.key}); }

static void on_status(port *p, writer *w, const ws_note *note) {
    ws_link *link = w->link;
    if (!link->ready && !note->error) {
        w->token = note->token, w->target = note->target, w->nbytes = note->nbytes;
        link->direct &= p->user.can_write && note->nbytes && (uint32_t)note->token < WS_ORDER_LINKS;
        link->ready = true;
    }
    /* An older count, which was overtaken, looks like one far ahead. */
    if (note->token == w->token && note->count - w->counted <= w->posted - w->counted) {
        while (w->uncounted && flight_of(w->uncounted)->count - w->counted <= note->count - w->counted)
            stop_awaiting_count(w, 0);
        w->counted = note->count;
    }
    w->is_recent = true;
    if (note->error) break_link(link, note->error <= EHWPOISON && note->error != WS_CANCELLED ? note->error : EPROTO);
    else if (note->token != w->token) break_link(link, ECONNRESET); /* The peer had forgotten the link. */
}

static int efa_connect(void *state, ws_link *link) {
    port *p = state;
    ws_peer *peer;
    int error = ws_wire_meet(p->wire, &link->address, &peer);
    if (error) return error;
    writer *w = link->state = ws_new(sizeof *w);
    *w = (writer){.link = link, .peer = peer, .uncounted_end = &w->uncounted, .is_recent = true};
    ws_table_add(&p->writers, &w->entry, random_word());
    say_hello(p, w);
    p->busy_ns = ws_now_ns();
    return 0;
}

/* What the provider has taken cannot be called back: fi_cancel is for receives only (efa_rdm_ep_fiops.c). */
static bool efa_disconnect(void *state, ws_link *link) {
    port *p = state;
    writer *w = link->state;
    ws_wire_withdraw(p->wire, w->peer, link);
    while (w->uncounted) stop_awaiting_count(w, link->error);
    if (link->ready) say(p, w->peer, (ws_note){.kind = WS_NOTE_BYE, .link = w->entry.key});
    ws_peer_release(w->peer);
    ws_table_remove(&p->writers, &w->entry);
    free(w);
    link->state = NULL;
    return false;
}

static int efa_post(void *state, ws_piece *piece) {
    port *p = state;
    writer *w = piece->link->state;
    const ws_run *run = piece->runs;
    if (piece->kind == WS_WRITE && (uint64_t)run->offset + run->nbytes > w->nbytes) return EFAULT;
    int posts = 1 + (piece->kind == WS_WRITE && piece->signals);
    uint32_t number = w->posted;
    *flight_of(piece) = (flight){.count = w->posted += posts, .awaits = posts + 1};
    w->is_recent |= !w->uncounted;
    *w->uncounted_end = piece;
    w->uncounted_end = &flight_of(piece)->next;
    p->busy_ns = ws_now_ns();

    ws_frame_header header = {w->token, WS_FRAME_FLUSH, {.reserved = number}};
    if (piece->kind == WS_FLUSH) {
        ws_wire_note(p->wire, w->peer, piece, &header, sizeof header);
    } else if (piece->kind == WS_FRAME) {
        /* With `pin`, every frame lies in a slot of its own. */
        memcpy(&header, piece->slot, sizeof header);
        header.key = w->token, header.signal.reserved = number;
        memcpy(piece->slot, &header, sizeof header);
        ws_wire_send(p->wire, w->peer, piece);
    } else {
        ws_target target = {w->target.key, w->target.address + run->offset};
        ws_wire_write(p->wire, w->peer, piece, target, ws_order_imm(w->token, number));
        header = (ws_frame_header){w->token, WS_FRAME_LAST, {.share = WS_WHOLE, .imm = piece->imm, .reserved = number + 1}};
        if (piece->signals) ws_wire_note(p->wire, w->peer, piece, &header, sizeof header);
    }
    return 0;
}

static int efa_pin(void *state, const ws_memory *memory, void **handle) {
    port *p = state;
    return memory->on_device && !p->user.can_write ? ENOTSUP : ws_wire_register(p->wire, memory, handle, NULL);
}

static void efa_unpin(void *state, void *handle) { ws_wire_unregister(handle); }

/* ---- The port ---- */

static void on_frame(ws_wire_user *user, char *frame, size_t nbytes) {
    port *p = (port *)user;
    ws_note note;
    if (nbytes < sizeof(ws_frame_header)) return;
    memcpy(&note, frame, nbytes < sizeof note ? nbytes : sizeof note);
    if (note.kind <= WS_FRAME_FLUSH) on_link_frame(p, note.key, frame, nbytes);
    if (nbytes != sizeof note || note.from.nbytes > WS_MAX_ADDRESS_BYTES) return;

    if (note.kind == WS_NOTE_HELLO) {
        on_hello(p, &note);
    } else if (note.kind == WS_NOTE_STATUS) {
        writer *w = ws_table_find(&p->writers, note.link);
        if (w) on_status(p, w, &note);
        else if (!note.error) turn_away(p, &note, WS_NOTE_BYE, 0);
    } else if (note.kind == WS_NOTE_BYE) {
        session *s = ws_table_find(&p->sessions, note.link);
        if (s) end_session(p, s, 0);
    }
}

static void drop_the_lost(port *p) {
    p->user.has_lost_peer = false;
    WS_EACH(writer, w, &p->writers) break_link(w->link, ws_peer_error(w->peer));
    WS_EACH(session, s, &p->sessions) {
        if (!ws_peer_error(s->peer)) continue;
        if (s->door->inbox->num_segments) ws_wire_distrust_buffers(p->wire);
        end_session(p, s, 0);
    }
}

/* Only a send that fails tells of a peer's death. */
static void tick(port *p, int64_t now_ns) {
    p->tick_ns = now_ns + TICK_NS;
    WS_EACH(writer, w, &p->writers) {
        if (!w->is_recent && (w->uncounted || !w->link->ready)) say_hello(p, w);
        w->is_recent = false;
    }
    bool roll_call = !(++p->ticks % TICKS_PER_ROLL_CALL);
    if (roll_call) WS_EACH(session, s, &p->sessions) tell_status(p, s, 0);
    ws_wire_tidy(p->wire, roll_call);
}

static void efa_poll(void *state, int timeout_ms) {
    port *p = state;
    for (int64_t now_ns = ws_now_ns(), until_ns = timeout_ms < 0 ? WS_NEVER : now_ns + (int64_t)timeout_ms * NS_PER_MS;;
         now_ns = ws_now_ns()) {
        bool ticks = now_ns >= p->tick_ns, worked = ws_wire_work(p->wire);
        pay(p);
        if (ticks) tick(p, now_ns);
        worked |= p->user.has_lost_peer;
        if (p->user.has_lost_peer) drop_the_lost(p);
        if (worked || ticks || now_ns >= until_ns) return;
        int64_t idle_ns = now_ns - p->busy_ns, nap_ns = idle_ns / 8 < MAX_NAP_NS ? idle_ns / 8 : MAX_NAP_NS;
        if (idle_ns < SPIN_NS) sched_yield();
        if (ws_wire_nap(p->wire, idle_ns < SPIN_NS ? 0 : nap_ns)) return;
    }
}

static void efa_wake(void *state) { ws_wire_wake(((port *)state)->wire); }
static void efa_stop(void *state) { ws_wire_stop(((port *)state)->wire); }

static void efa_close(void *state) {
    ws_wire_close(((port *)state)->wire);
    free(state);
}

static void *efa_open(const ws_site *site, ws_traits *traits, char *error) {
    port *p = ws_new(sizeof *p);
    p->user = (ws_wire_user){on_frame, on_write, on_end};
    p->hub = site->hub;
    p->room_bytes = MAX_HELD_BYTES;
    if (!(p->wire = ws_wire_open(&p->user, site->device, error))) {
        free(p);
        return NULL;
    }
    /* A piece takes up to two numbers, so this window keeps to that of order.h. None was tuned on hardware. */
    *traits = (ws_traits){.window = WS_ORDER_WINDOW / 2, .slots = 8, .max_runs = 1, .min_run_bytes = 16 << 10,
                          .max_write_bytes = WS_PIECE_BYTES};
    return p;
}

const ws_transport ws_efa = {
    .open = efa_open,
    .stop = efa_stop,
    .close = efa_close,
    .listen = efa_listen,
    .unlisten = efa_unlisten,
    .connect = efa_connect,
    .disconnect = efa_disconnect,
    .pin = efa_pin,
    .unpin = efa_unpin,
    .post = efa_post,
    .poll = efa_poll,
    .wake = efa_wake,
};

#endif

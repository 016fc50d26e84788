/* Runs two ports of the efa transport over a wire that delivers in any order, and drops and repeats notes, while links
 * and regions come and go. Checks that nothing takes effect early, twice or never, and that nothing is left behind.
 *
 *   fuzz_efa SEED ROUNDS DAMAGE
 *
 * If DAMAGE is 1, damaged copies of packets arrive as well. Then the ports must only survive, and clean up.
 * Prints how many pieces took effect, how many overtook another, and how many links the ports broke. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "transports/efa/note.h"
#include "seeded.h"

#define NUM_LINKS 4
#define MAX_PIECES 256 /* in one life of a link */
#define MAX_PACKETS 4096
#define CHECK(condition) ((condition) ? (void)0 : (fprintf(stderr, "line %d: %s\n", __LINE__, #condition), exit(1)))

static int64_t clock_ns;
static bool damages, is_calm;
static long effects, overtakes, breaks;

int64_t ws_now_ns(void) { return clock_ns; }

ssize_t getrandom(void *word, size_t nbytes, unsigned flags) {
    *(uint64_t *)word = next();
    return nbytes;
}

/* ---- The wire ---- */

struct ws_peer {
    ws_wire *wire;
    int users;
};

static struct ws_wire {
    ws_wire_user *user;
    ws_peer peer; /* as both ports know it */
} wires[2];

typedef struct {
    ws_wire *to;
    ws_piece *piece;
    ws_target target; /* of a write */
    uint32_t imm;
    size_t nbytes;
    char bytes[WS_MAX_NOTE_BYTES];
} packet;

static packet packets[MAX_PACKETS];
static int num_packets;
static uint64_t open_key;

ws_wire *ws_wire_open(ws_wire_user *user, const char *device, char *error) {
    ws_wire *wire = &wires[*device - '0'];
    *wire = (ws_wire){user, {wire}};
    user->address = (ws_address){1, {*device}};
    user->can_write = true;
    return wire;
}

int ws_wire_register(ws_wire *wire, const ws_memory *memory, void **handle, ws_target *target) {
    *target = (ws_target){open_key = next(), memory->pointer};
    *handle = wire;
    return 0;
}

void ws_wire_unregister(void *handle) { open_key = 0; }

int ws_wire_meet(ws_wire *wire, const ws_address *address, ws_peer **peer) {
    CHECK(address->nbytes <= WS_MAX_ADDRESS_BYTES);
    if (address->nbytes != 1 || (address->bytes[0] & ~1) != '0') return EAFNOSUPPORT;
    (*peer = &wires[address->bytes[0] - '0'].peer)->users++;
    return 0;
}

void ws_peer_release(ws_peer *peer) { CHECK(peer->users--); }

static packet *launch(ws_peer *peer, ws_piece *piece, const void *bytes, size_t nbytes) {
    CHECK(num_packets < MAX_PACKETS);
    packet *p = &packets[num_packets++];
    *p = (packet){peer->wire, piece, .nbytes = nbytes};
    memcpy(p->bytes, bytes, nbytes);
    return p;
}

void ws_wire_write(ws_wire *wire, ws_peer *peer, ws_piece *piece, ws_target target, uint32_t imm) {
    packet *p = launch(peer, piece, piece->runs[0].source, piece->runs[0].nbytes);
    p->target = target, p->imm = imm;
}

void ws_wire_send(ws_wire *wire, ws_peer *peer, ws_piece *piece) {
    launch(peer, piece, piece->runs[0].source, piece->runs[0].nbytes);
}

void ws_wire_note(ws_wire *wire, ws_peer *peer, ws_piece *piece, const void *bytes, size_t nbytes) {
    int copies = piece || is_calm || below(8) ? 1 : 2 * below(2);
    while (copies-- && (piece || num_packets < MAX_PACKETS / 4)) launch(peer, piece, bytes, nbytes);
}

int ws_peer_error(const ws_peer *peer) { return 0; }
void ws_wire_withdraw(ws_wire *wire, ws_peer *peer, const ws_link *link) {}
bool ws_wire_work(ws_wire *wire) { return false; }
void ws_wire_tidy(ws_wire *wire, bool roll_call) {}
void ws_wire_distrust_buffers(ws_wire *wire) {}
bool ws_wire_nap(ws_wire *wire, int64_t ns) { return true; }
void ws_wire_wake(ws_wire *wire) {}
void ws_wire_stop(ws_wire *wire) {}
void ws_wire_close(ws_wire *wire) {}

/* ---- The two ends ---- */

/* A piece, which stores one byte of its own or none. */
typedef struct job {
    ws_piece piece;
    struct life *life;
    bool stores, counts, is_done, has_landed, has_counted;
    char slot[sizeof(ws_frame_header) + sizeof(ws_record) + 1];
} job;

/* One life of a link. It stays until its last piece is done, and has its own bytes of the region until then. */
typedef struct life {
    ws_link link;
    int num_jobs, in_flight;
    bool is_open;
    job jobs[MAX_PIECES];
} life;

static life lives[4 * NUM_LINKS];
static char region[sizeof lives / sizeof *lives][MAX_PIECES];
static ws_segment segment = {0, sizeof region, 0};
static ws_inbox inbox;
static ws_hub *hub;
static void *ports[2];

static uint32_t id_of(const job *j) { return (j->life - lives) * MAX_PIECES + (j - j->life->jobs); }
static job *job_of(uint32_t id) { return &lives[id / MAX_PIECES].jobs[id % MAX_PIECES]; }

static void check_all_before(const job *last) {
    for (const job *j = last->life->jobs; j <= last && !damages; j++) {
        CHECK(!j->stores || region[j->life - lives][j - j->life->jobs]);
        CHECK(!j->counts || j->has_counted);
    }
}

void ws_piece_done(ws_piece *piece, int error) {
    job *j = (job *)piece;
    CHECK(!j->is_done);
    j->is_done = true;
    j->life->in_flight--;
    if (!error) check_all_before(j);
}

static void take_events(void) {
    for (ws_event *event = ws_hub_take(hub), *following; event; free(event), event = following) {
        following = event->next;
        if (damages || event->error == ECANCELED) continue;
        uint32_t id = event->ticket - 1;
        if (event->ticket == WS_MESSAGE_TICKET) memcpy(&id, event->message, sizeof id);
        job *j = job_of(id);
        CHECK(!event->error && j->counts && !j->has_counted && !ws_counter_read(hub, id));
        j->has_counted = true;
        check_all_before(j);
        effects++;
    }
}

static void post(life *l) {
    if (!l->link.ready || l->in_flight == WS_ORDER_WINDOW / 2 || l->num_jobs == MAX_PIECES) return;
    job *j = &l->jobs[l->num_jobs++];
    *j = (job){{.link = &l->link, .kind = WS_FRAME, .slot = j->slot, .num_runs = 1}, l};
    uint32_t id = id_of(j);
    ws_frame_header header = {l->link.key, WS_FRAME_MESSAGE + below(4), {.share = WS_WHOLE, .imm = id}};
    bool is_message = header.kind == WS_FRAME_MESSAGE;
    memcpy(j->slot, &header, sizeof header);
    memcpy(j->slot + sizeof header, &(ws_record){id, 1}, sizeof(ws_record));
    j->slot[sizeof j->slot - 1] = 1;
    j->piece.runs[0] = (ws_run){j->slot, 0, sizeof j->slot};
    j->stores = !is_message, j->counts = is_message || header.kind == WS_FRAME_LAST;
    if (!below(16)) {
        j->piece.kind = WS_FLUSH;
        j->stores = j->counts = is_message = false;
    } else if (below(2) && l->link.direct) {
        j->piece.kind = WS_WRITE, j->piece.imm = id;
        j->piece.runs[0] = (ws_run){"\1", id, 1};
        j->stores = true, j->counts = j->piece.signals = below(2), is_message = false;
    }
    if (j->counts && !is_message) ws_counter_expect(hub, id, 1, id + 1);
    l->in_flight++;
    int error = ws_efa.post(ports[0], &j->piece);
    CHECK(!error || damages);
    if (error) ws_piece_done(&j->piece, l->link.error = error);
}

static void open_link(life *l) {
    for (int i = 0; i < l->num_jobs; i++) ws_counter_forget(hub, id_of(&l->jobs[i]));
    memset(region[l - lives], 0, MAX_PIECES);
    l->link = (ws_link){inbox.address, inbox.key, .nbytes = sizeof region, .direct = inbox.direct};
    l->num_jobs = 0, l->is_open = true;
    CHECK(!ws_efa.connect(ports[0], &l->link));
}

static void close_link(life *l) {
    CHECK(damages || !l->link.error || l->link.key != inbox.key);
    breaks += !!l->link.error;
    l->link.error = l->link.error ?: ECANCELED;
    ws_efa.disconnect(ports[0], &l->link);
    for (int i = 0; i < l->num_jobs; i++) l->jobs[i].piece.link = NULL;
    l->is_open = false;
}

static void open_region(void) {
    segment.pointer = (int64_t)region;
    inbox = (ws_inbox){next(), &segment, 1, .fd = -1, .direct = below(4), .memory = {segment.pointer, sizeof region}};
    CHECK(!ws_efa.listen(ports[1], &inbox));
}

/* ---- Rounds ---- */

/* In memory of its exact size, so that a sanitizer sees any read past its end. */
static void hand_over(const packet *p) {
    char *exact = memcpy(malloc(p->nbytes), p->bytes, p->nbytes);
    p->to->user->on_frame(p->to->user, exact, p->nbytes);
    free(exact);
}

static void deliver_damaged(packet p) {
    if (p.target.key) return p.to->user->on_write(p.to->user, p.imm ^ 1u << below(below(2) ? 8 : 32));
    uint32_t *word = (uint32_t *)p.bytes + below(p.nbytes / 4);
    *word = below(2) ? *word + below(140) - 70 : below(2) ? below(10) : next();
    if (!below(8)) p.nbytes = below(sizeof p.bytes + 1);
    if (!below(8)) p.to = &wires[below(2)];
    hand_over(&p);
}

static void deliver(void) {
    int index = below(num_packets);
    packet p = packets[index];
    packets[index] = packets[--num_packets];
    if (damages && !is_calm && !below(100)) deliver_damaged(p);
    if (!p.target.key) {
        hand_over(&p);
    } else if (p.target.key == open_key && p.target.address - (uint64_t)region < sizeof region) {
        *(char *)p.target.address = p.bytes[0];
        p.to->user->on_write(p.to->user, p.imm);
    }
    take_events();
    job *j = (job *)p.piece;
    if (!j) return;
    overtakes += !j->has_landed && j > j->life->jobs && !j[-1].has_landed;
    j->has_landed = true;
    wires[0].user->on_end(p.piece, 0);
}

static void poll_both(int64_t ns) {
    clock_ns += ns;
    for (int i = 0; i < 2; i++) ws_efa.poll(ports[i], 0);
    for (life *l = lives; l < lives + 4 * NUM_LINKS; l++)
        if (l->is_open && l->link.error) close_link(l);
}

static void play(void) {
    life *l = &lives[below(4 * NUM_LINKS)];
    int open = 0;
    for (int i = 0; i < 4 * NUM_LINKS; i++) open += lives[i].is_open;
    if (!l->is_open && !l->in_flight && open < NUM_LINKS) open_link(l);
    else if (l->is_open && (!below(100) || l->num_jobs == MAX_PIECES)) close_link(l);
    else for (int burst = below(12); l->is_open && !l->link.error && burst--;) post(l);

    for (int burst = below(4 + num_packets / 100); num_packets && burst--;) deliver();
    if (!below(4)) poll_both(below(20) ? 1000 : 100000000);
    if (!below(3000)) ws_efa.unlisten(ports[1], &inbox), open_region();
}

/* Long enough for a roll call. */
static void calm_down(void) {
    is_calm = true;
    for (int ticks = 0; ticks < 60; ticks++)
        for (poll_both(1000000000); num_packets; poll_both(0)) deliver();
}

int main(int argc, char **argv) {
    if (argc != 4) return 2;
    state = strtoull(argv[1], NULL, 10), damages = atoi(argv[3]);
    hub = ws_hub_new();
    ws_hub_stop(hub); /* So that taking its events never sleeps. */
    for (int i = 0; i < 2; i++) ports[i] = ws_efa.open(&(ws_site){hub, "", i ? "1" : "0"}, &(ws_traits){0}, NULL);
    open_region();
    for (long rounds = atol(argv[2]); rounds--;) play();

    calm_down();
    for (life *l = lives; l < lives + 4 * NUM_LINKS; l++) {
        CHECK(damages || (!l->in_flight && (!l->is_open || l->link.ready)));
        if (l->is_open) close_link(l);
        CHECK(!l->in_flight);
    }
    calm_down();
    CHECK(!wires[0].peer.users && !wires[1].peer.users);
    ws_efa.unlisten(ports[1], &inbox);
    for (int i = 0; i < 2; i++) ws_efa.close(ports[i]);
    ws_hub_free(hub);
    printf("%ld %ld %ld\n", effects, overtakes, breaks);
    return 0;
}

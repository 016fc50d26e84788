/* The `shm` transport: a Unix socket for each link, over which the inbox hands out a memfd.
 *
 * If the region is shared memory, that memfd is the region, and the writer's kernels store straight into it. If not,
 * it is a ring of slots for parcels. A GPU's region may hand out its own descriptor as well, for the writer's GPU to map.
 * The sockets are abstract, so a killed process leaves no file behind. */
#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/epoll.h>
#include <sys/eventfd.h>
#include <sys/mman.h>
#include <sys/random.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/un.h>
#include <unistd.h>

#include "engine/frame.h"

#ifndef MADV_POPULATE_READ
#define MADV_POPULATE_READ 22
#endif

#define HUGE_PAGE_BYTES (2 << 20)
#define NUM_SLOTS 2
/* Frames outside the ring are done at once, so only a flush needs more. */
#define WINDOW (NUM_SLOTS + 1)
#define RING_BYTES ((int64_t)NUM_SLOTS * WS_PIECE_BYTES)
/* A new mapping's page tables are filled this much at a time, so that messages keep flowing meanwhile. */
#define WARM_BYTES (64 << 20)

/* Begins every datagram. */
typedef struct {
    enum {
        HELLO = 1, /* writer: `value` is the key */
        NO_MEMORY, /* the three answers to it; the last two come with a memfd */
        REGION,
        RING,
        DEVICE,    /* inbox, before RING: comes with the descriptor of a GPU's region */
        INLINE,    /* writer: a frame follows */
        IN_SLOT,   /* writer: `slot` holds a frame of `value` bytes */
        SLOT_DONE, /* inbox: `slot` is unpacked */
        FLUSH,     /* writer: asks for FLUSHED */
        FLUSHED,
    } kind;
    uint32_t slot;
    uint64_t value;
} note;

typedef struct end {
    struct end *next;
    enum { LISTENER, READER, WRITER } role;
    int fd;
    ws_inbox *inbox; /* of a listener or a reader */
    bool greeted;
    char *room, *memory;
    int64_t memory_bytes, warm_bytes;
    ws_link *link; /* of a writer */
    bool slot_taken[NUM_SLOTS];
    ws_piece *posted[NUM_SLOTS], *flush;
} end;

typedef struct {
    ws_hub *hub;
    int epoll, wakeup;
    end *ends;
    int num_warming;
    char frame[sizeof(ws_frame_header) + WS_MAX_MESSAGE_BYTES];
} shm;

/* ---- Sockets ---- */

static socklen_t socket_name(const ws_address *address, struct sockaddr_un *name) {
    uint64_t id;
    memcpy(&id, address->bytes, sizeof id);
    *name = (struct sockaddr_un){.sun_family = AF_UNIX};
    int length = snprintf(name->sun_path + 1, sizeof name->sun_path - 1, "weightsync-%016llx", (unsigned long long)id);
    return offsetof(struct sockaddr_un, sun_path) + 1 + length;
}

static int new_socket(void) { return socket(AF_UNIX, SOCK_SEQPACKET | SOCK_NONBLOCK | SOCK_CLOEXEC, 0); }

static bool is_same_user(int fd) {
    struct ucred peer;
    socklen_t length = sizeof peer;
    return !getsockopt(fd, SOL_SOCKET, SO_PEERCRED, &peer, &length) && peer.uid == geteuid();
}

static int close_failed(int fd) {
    int error = errno;
    if (fd >= 0) close(fd);
    return error;
}

typedef union {
    struct cmsghdr align;
    char bytes[CMSG_SPACE(sizeof(int))];
} fd_space;

static int send_note(int fd, note n, const char *frame, size_t nbytes, int memfd) {
    struct iovec parts[] = {{&n, sizeof n}, {(void *)frame, nbytes}};
    struct msghdr message = {.msg_iov = parts, .msg_iovlen = 2};
    fd_space space = {0};
    if (memfd >= 0) {
        message.msg_control = &space;
        message.msg_controllen = sizeof space;
        space.align = (struct cmsghdr){.cmsg_len = CMSG_LEN(sizeof memfd), .cmsg_level = SOL_SOCKET, .cmsg_type = SCM_RIGHTS};
        memcpy(CMSG_DATA(&space.align), &memfd, sizeof memfd);
    }
    return sendmsg(fd, &message, MSG_NOSIGNAL) < 0 ? errno : 0;
}

/* Returns the bytes of the frame behind the note, or a negative errno. Takes a memfd only if there is a place for it. */
static ssize_t receive_note(shm *s, int fd, note *n, int *memfd) {
    struct iovec parts[] = {{n, sizeof *n}, {s->frame, sizeof s->frame}};
    fd_space space = {0};
    struct msghdr message = {.msg_iov = parts, .msg_iovlen = 2};
    if (memfd) {
        message.msg_control = &space;
        message.msg_controllen = CMSG_LEN(sizeof *memfd);
    }
    ssize_t nbytes = recvmsg(fd, &message, MSG_CMSG_CLOEXEC);
    /* A reset is reported ahead of what the peer sent before it left. */
    if (nbytes < 0 && errno == ECONNRESET) nbytes = recvmsg(fd, &message, MSG_CMSG_CLOEXEC);
    if (nbytes <= 0) return nbytes ? -errno : -ECONNRESET;
    if (memfd && space.align.cmsg_type == SCM_RIGHTS) memcpy(memfd, CMSG_DATA(&space.align), sizeof *memfd);
    if (memfd && message.msg_flags & MSG_CTRUNC) return -EMFILE;
    return (size_t)nbytes < sizeof *n || message.msg_flags & MSG_TRUNC ? -EPROTO : nbytes - (ssize_t)sizeof *n;
}

static end *add_end(shm *s, end fields) {
    end *e = ws_new(sizeof *e);
    *e = fields;
    e->next = s->ends;
    s->ends = e;
    /* Edge-triggered for a listener, which would otherwise spin while the process is out of descriptors. */
    struct epoll_event event = {EPOLLIN | (e->role == LISTENER ? EPOLLET : 0), {.ptr = e}};
    epoll_ctl(s->epoll, EPOLL_CTL_ADD, e->fd, &event);
    return e;
}

static bool is_warming(const end *e) { return e->link && e->memory && e->warm_bytes < e->memory_bytes; }

static void drop_end(shm *s, end *e) {
    end **at = &s->ends;
    while (*at != e) at = &(*at)->next;
    *at = e->next;
    s->num_warming -= is_warming(e);
    /* Closing alone would do neither of these while a forked child holds the descriptor. */
    epoll_ctl(s->epoll, EPOLL_CTL_DEL, e->fd, NULL);
    shutdown(e->fd, SHUT_RDWR);
    close(e->fd);
    if (e->room) munmap(e->room, e->memory_bytes + HUGE_PAGE_BYTES);
    free(e);
}

static int map(end *e, int memfd, int64_t nbytes) {
    /* A file that is short, or could shrink, would turn a store into SIGBUS. */
    struct stat file;
    int seals = fcntl(memfd, F_GET_SEALS);
    if (seals < 0 || !(seals & F_SEAL_SHRINK) || fstat(memfd, &file) || file.st_size < nbytes) return EPROTO;
    /* Aligned, since the file may be in huge pages. */
    char *room = mmap(NULL, nbytes + HUGE_PAGE_BYTES, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    if (room == MAP_FAILED) return errno;
    e->room = room;
    e->memory_bytes = nbytes;
    char *memory = room + -(uintptr_t)room % HUGE_PAGE_BYTES;
    if (mmap(memory, nbytes, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_FIXED, memfd, 0) == MAP_FAILED) return errno;
    madvise(memory, nbytes, MADV_DONTFORK);
    e->memory = memory;
    return 0;
}

/* ---- The inbox's side ---- */

static int shm_listen(void *state, ws_inbox *inbox) {
    inbox->address.nbytes = sizeof(uint64_t);
    if (getrandom(inbox->address.bytes, inbox->address.nbytes, 0) < 0) return errno;
    struct sockaddr_un name;
    socklen_t length = socket_name(&inbox->address, &name);
    int fd = new_socket();
    if (fd < 0 || bind(fd, (struct sockaddr *)&name, length) || listen(fd, SOMAXCONN)) return close_failed(fd);
    add_end(state, (end){.role = LISTENER, .fd = fd, .inbox = inbox});
    return 0;
}

static void shm_unlisten(void *state, ws_inbox *inbox) {
    shm *s = state;
    for (end *e = s->ends, *next; e; e = next) {
        next = e->next;
        if (e->inbox == inbox) drop_end(s, e);
    }
}

static void accept_all(shm *s, end *listener) {
    for (int fd; (fd = accept4(listener->fd, NULL, NULL, SOCK_NONBLOCK | SOCK_CLOEXEC)) >= 0;) {
        if (is_same_user(fd)) add_end(s, (end){.role = READER, .fd = fd, .inbox = listener->inbox});
        else close(fd);
    }
}

static int answer_hello(end *e) {
    e->greeted = true;
    if (!e->inbox->num_segments) return send_note(e->fd, (note){NO_MEMORY}, NULL, 0, -1);
    if (e->inbox->fd >= 0) {
        int error = send_note(e->fd, (note){e->inbox->device ? DEVICE : REGION}, NULL, 0, e->inbox->fd);
        if (error || !e->inbox->device) return error;
    }

    int ring = memfd_create("weightsync-ring", MFD_CLOEXEC | MFD_ALLOW_SEALING);
    if (ring < 0 || fallocate(ring, 0, 0, RING_BYTES) || fcntl(ring, F_ADD_SEALS, F_SEAL_SHRINK))
        return close_failed(ring);
    int error = map(e, ring, RING_BYTES);
    if (!error) error = send_note(e->fd, (note){RING}, NULL, 0, ring);
    close(ring);
    return error;
}

static int read_from_writer(shm *s, end *e) {
    note n;
    ssize_t nbytes = receive_note(s, e->fd, &n, NULL);
    if (nbytes < 0) return -nbytes;
    if (!e->greeted) return n.kind == HELLO && n.value == e->inbox->key ? answer_hello(e) : EACCES;
    if (n.kind == INLINE) {
        ws_frame_receive(s->hub, e->inbox, s->frame, nbytes);
        return 0;
    }
    if (n.kind == FLUSH) return ws_inbox_settle(e->inbox) ?: send_note(e->fd, (note){FLUSHED}, NULL, 0, -1);
    if (n.kind != IN_SLOT || !e->memory || n.slot >= NUM_SLOTS || n.value > WS_PIECE_BYTES) return EPROTO;
    ws_frame_receive(s->hub, e->inbox, e->memory + n.slot * WS_PIECE_BYTES, n.value);
    return send_note(e->fd, (note){SLOT_DONE, n.slot}, NULL, 0, -1);
}

/* ---- The link's side ---- */

static int shm_connect(void *state, ws_link *link) {
    if (link->address.nbytes != sizeof(uint64_t)) return EINVAL;
    struct sockaddr_un name;
    socklen_t length = socket_name(&link->address, &name);
    int fd = new_socket();
    if (fd < 0 || connect(fd, (struct sockaddr *)&name, length)) return close_failed(fd);
    link->direct = false;
    link->state = add_end(state, (end){.role = WRITER, .fd = fd, .link = link});
    return is_same_user(fd) ? send_note(fd, (note){HELLO, 0, link->key}, NULL, 0, -1) : EACCES;
}

static bool shm_disconnect(void *state, ws_link *link) {
    drop_end(state, link->state);
    link->state = NULL;
    return true;
}

static int take_answer(shm *s, end *e, note n, int memfd) {
    ws_link *link = e->link;
    e->greeted = true;
    if (n.kind == NO_MEMORY) {
        link->ready = true;
        return link->nbytes ? EPROTO : 0;
    }
    if (n.kind != REGION && n.kind != RING) return EPROTO;
    int error = map(e, memfd, n.kind == REGION ? link->nbytes : RING_BYTES);
    if (error) return error;
    if (n.kind == REGION) link->mapped = e->memory;
    s->num_warming++;
    return 0;
}

static int read_from_inbox(shm *s, end *e) {
    note n;
    int memfd = -1;
    ssize_t nbytes = receive_note(s, e->fd, &n, &memfd);
    int error = 0;
    if (nbytes < 0) {
        error = -nbytes;
    } else if (!e->greeted && n.kind == DEVICE && e->link->device_fd < 0) {
        e->link->device_fd = memfd;
        return 0;
    } else if (!e->greeted) {
        error = take_answer(s, e, n, memfd);
    } else if (n.kind == SLOT_DONE && n.slot < NUM_SLOTS && e->posted[n.slot]) {
        ws_piece_done(e->posted[n.slot], 0);
    } else if (n.kind == FLUSHED && e->flush) {
        ws_piece_done(e->flush, 0);
        e->flush = NULL;
    } else {
        error = EPROTO;
    }
    if (memfd >= 0) close(memfd);
    return error;
}

/* A store that has to fault its page in runs at a seventh of the speed. */
static void warm(shm *s, end *e) {
    int64_t left = e->memory_bytes - e->warm_bytes, nbytes = left < WARM_BYTES ? left : WARM_BYTES;
    madvise(e->memory + e->warm_bytes, nbytes, MADV_POPULATE_READ);
    e->warm_bytes += nbytes;
    ws_link_step(e->link);
    e->link->ready = !is_warming(e);
    s->num_warming -= e->link->ready;
}

static char *shm_take_slot(void *state, ws_link *link) {
    end *e = link->state;
    for (int i = 0; i < NUM_SLOTS; i++) {
        if (e->slot_taken[i]) continue;
        e->slot_taken[i] = true;
        return e->memory + i * WS_PIECE_BYTES;
    }
    return NULL;
}

static void shm_return_slot(void *state, ws_link *link, char *slot) {
    end *e = link->state;
    if (!e) return;
    int i = (slot - e->memory) / WS_PIECE_BYTES;
    e->slot_taken[i] = false;
    e->posted[i] = NULL;
}

static int shm_post(void *state, ws_piece *piece) {
    end *e = piece->link->state;
    if (piece->kind == WS_FLUSH) {
        int error = e->flush ? EAGAIN : send_note(e->fd, (note){FLUSH}, NULL, 0, -1);
        if (!error) e->flush = piece;
        return error;
    }
    if (!piece->slot) {
        int error = send_note(e->fd, (note){INLINE}, piece->runs->source, piece->runs->nbytes, -1);
        if (!error) ws_piece_done(piece, 0);
        return error;
    }
    uint32_t slot = (piece->slot - e->memory) / WS_PIECE_BYTES;
    int error = send_note(e->fd, (note){IN_SLOT, slot, piece->runs->nbytes}, NULL, 0, -1);
    if (!error) e->posted[slot] = piece;
    return error;
}

/* ---- The port ---- */

static void shm_poll(void *state, int timeout_ms) {
    shm *s = state;
    struct epoll_event events[64];
    int count = epoll_wait(s->epoll, events, 64, s->num_warming ? 0 : timeout_ms);
    for (int i = 0; i < count; i++) {
        end *e = events[i].data.ptr;
        if (!e) {
            eventfd_read(s->wakeup, &(eventfd_t){0});
        } else if (e->role == LISTENER) {
            accept_all(s, e);
        } else {
            int error = e->role == READER ? read_from_writer(s, e) : read_from_inbox(s, e);
            if (!error || error == EAGAIN) continue;
            if (e->role == READER) drop_end(s, e);
            else e->link->error = error;
        }
    }
    for (end *e = s->ends; e && s->num_warming; e = e->next)
        if (is_warming(e)) warm(s, e);
}

static void shm_wake(void *state) { eventfd_write(((shm *)state)->wakeup, 1); }

static void shm_close(void *state) {
    shm *s = state;
    if (s->epoll >= 0) close(s->epoll);
    if (s->wakeup >= 0) close(s->wakeup);
    free(s);
}

static void *shm_open_port(const ws_site *site, ws_traits *traits, char *error) {
    *traits = (ws_traits){.window = WINDOW, .slots = NUM_SLOTS, .cpu_bound = true};
    shm *s = ws_new(sizeof *s);
    s->hub = site->hub;
    s->epoll = epoll_create1(EPOLL_CLOEXEC);
    s->wakeup = eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK);
    if (s->epoll >= 0 && s->wakeup >= 0 &&
        !epoll_ctl(s->epoll, EPOLL_CTL_ADD, s->wakeup, &(struct epoll_event){EPOLLIN}))
        return s;
    snprintf(error, WS_ERROR_BYTES, "%s", strerror(errno));
    shm_close(s);
    return NULL;
}

const ws_transport ws_shm = {
    .open = shm_open_port,
    .close = shm_close,
    .listen = shm_listen,
    .unlisten = shm_unlisten,
    .connect = shm_connect,
    .disconnect = shm_disconnect,
    .take_slot = shm_take_slot,
    .return_slot = shm_return_slot,
    .post = shm_post,
    .poll = shm_poll,
    .wake = shm_wake,
};

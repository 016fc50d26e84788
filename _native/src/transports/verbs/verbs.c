/* The `verbs` transport, on libibverbs itself, for InfiniBand and RoCE v2. This part is the port's loop. */
#include "verbs.h"

#include <stdio.h>

#ifndef WS_HAS_VERBS

static void *absent(const ws_site *site, ws_traits *traits, char *error) {
    snprintf(error, WS_ERROR_BYTES,
             "weightsync was built without the headers of libibverbs 28 or newer; install them (libibverbs-dev) and "
             "build it again");
    return NULL;
}

const ws_transport ws_verbs = {.open = absent};

#else

#include <stdlib.h>
#include <string.h>
#include <sys/epoll.h>
#include <sys/eventfd.h>
#include <unistd.h>

#include "engine/traffic.h"

/* None of these has been tuned on hardware. */
#define SLOTS 4
#define MIN_RUN_BYTES 512
#define MAX_WRITE_BYTES (1 << 20)
/* Completions are read without a system call. Sockets and events take one, so a busy port looks only this often. */
#define LOOK_EVERY_NS 100000
#define MAX_EVENTS 32

/* In place of a socket's address, in epoll's events. */
enum { WAKEUP, COMPLETIONS, NIC_EVENTS };

/* ---- Events ---- */

static void read_completion_events(verbs_port *port) {
    struct ibv_cq *cq;
    for (void *queue; !ibv.get_cq_event(port->nic.channel, &cq, &queue); ibv.ack_cq_events(cq, 1))
        ((verbs_queue *)queue)->armed = false;
}

static void review(verbs_port *port) {
    verbs_links_review(port);
    verbs_inboxes_review(port);
}

/* Its descriptors would be readable for ever. */
static void give_up_nic(verbs_port *port) {
    epoll_ctl(port->epoll, EPOLL_CTL_DEL, port->nic.context->async_fd, NULL);
    epoll_ctl(port->epoll, EPOLL_CTL_DEL, port->nic.channel->fd, NULL);
    port->nic.dead = true;
    port->nic.epoch++;
    review(port);
}

static void read_nic_event(verbs_port *port) {
    struct ibv_async_event event;
    if (ibv.get_async_event(port->nic.context, &event)) {
        if (errno != EAGAIN) give_up_nic(port);
        return;
    }
    /* First, because destroying a queue pair waits for this. */
    ibv.ack_async_event(&event);
    switch (event.event_type) {
    case IBV_EVENT_QP_FATAL:
    case IBV_EVENT_QP_REQ_ERR:
    case IBV_EVENT_QP_ACCESS_ERR: {
        verbs_socket *owner = event.element.qp->qp_context;
        return owner->on_qp_failure(port, owner, ECOMM);
    }
    case IBV_EVENT_PORT_ERR:
    case IBV_EVENT_PORT_ACTIVE:
    case IBV_EVENT_LID_CHANGE:
    case IBV_EVENT_GID_CHANGE:
    case IBV_EVENT_CLIENT_REREGISTER:
        verbs_nic_refresh(&port->nic);
        return review(port);
    case IBV_EVENT_CQ_ERR:
    case IBV_EVENT_SRQ_ERR:
    case IBV_EVENT_DEVICE_FATAL:
        return give_up_nic(port);
    default:
        return;
    }
}

/* Takes events one by one, since handling one can free the owner of the next. */
static void look(verbs_port *port, int timeout_ms) {
    struct epoll_event event;
    for (int i = 0; i < MAX_EVENTS && epoll_wait(port->epoll, &event, 1, i ? 0 : timeout_ms) == 1; i++) {
        verbs_socket *socket = event.data.ptr;
        if (event.data.u64 == WAKEUP) eventfd_read(port->wakeup, &(eventfd_t){0});
        else if (event.data.u64 == COMPLETIONS) read_completion_events(port);
        else if (event.data.u64 == NIC_EVENTS) read_nic_event(port);
        else socket->on_ready(port, socket);
        /* Somebody is waiting for these two. */
        if (timeout_ms && event.data.u64 <= COMPLETIONS) return;
    }
}

static bool reap(verbs_port *port, bool arm) { return verbs_inboxes_reap(port, arm) | verbs_links_reap(port, arm); }

static void verbs_poll(void *state, int timeout_ms) {
    verbs_port *port = state;
    /* A completion that comes before its queue is armed wakes nobody, hence the second try. */
    bool sleeps = !reap(port, false) && timeout_ms && !reap(port, true);
    int64_t now_ns = ws_now_ns();
    if (!sleeps && now_ns < port->look_at_ns) return;

    int64_t due_ns = verbs_inboxes_tidy(port, now_ns);
    if (due_ns != WS_NEVER) {
        int left_ms = due_ns <= now_ns ? 0 : (due_ns - now_ns) / NS_PER_MS + 1;
        if (timeout_ms < 0 || left_ms < timeout_ms) timeout_ms = left_ms;
    }
    look(port, sleeps ? timeout_ms : 0);
    if (sleeps) reap(port, false);
    port->look_at_ns = ws_now_ns() + LOOK_EVERY_NS;
}

static void verbs_wake(void *state) { eventfd_write(((verbs_port *)state)->wakeup, 1); }

/* ---- Pins ---- */

static int verbs_pin(void *state, const ws_memory *memory, void **handle) {
    struct ibv_mr *mr = NULL;
    int error = verbs_register(&((verbs_port *)state)->nic, memory, 0, &mr);
    *handle = mr;
    return error;
}

static void verbs_unpin(void *state, void *handle) { ibv.dereg_mr(handle); }

/* ---- Opening and closing ---- */

static bool choose_traits(verbs_port *port, char *error) {
    const verbs_nic *nic = &port->nic;
    int depth = smaller(nic->limits.max_qp_wr, nic->limits.max_cqe), window = smaller(VERBS_WINDOW, depth);
    if (!window || nic->limits.max_srq < 2 || nic->port.max_msg_sz < WS_PIECE_BYTES) {
        snprintf(error, WS_ERROR_BYTES, "%s lacks shared receive queues or messages of %d KiB; use another NIC, or tcp",
                 nic->context->device->name, WS_PIECE_BYTES >> 10);
        return false;
    }
    port->traits = (ws_traits){.window = window, .slots = SLOTS, .max_runs = smaller(WS_MAX_RUNS, depth / window),
                               .min_run_bytes = MIN_RUN_BYTES,
                               .max_write_bytes = smaller(MAX_WRITE_BYTES, nic->port.max_msg_sz)};
    return true;
}

static bool watch(verbs_port *port, int fd, uint64_t tag) {
    return !epoll_ctl(port->epoll, EPOLL_CTL_ADD, fd, &(struct epoll_event){EPOLLIN, {.u64 = tag}});
}

static bool open_loop(verbs_port *port, char *error) {
    if ((port->epoll = epoll_create1(EPOLL_CLOEXEC)) >= 0 && (port->wakeup = eventfd(0, EFD_NONBLOCK | EFD_CLOEXEC)) >= 0 &&
        watch(port, port->wakeup, WAKEUP) && watch(port, port->nic.channel->fd, COMPLETIONS) &&
        watch(port, port->nic.context->async_fd, NIC_EVENTS))
        return true;
    snprintf(error, WS_ERROR_BYTES, "cannot wait for the NIC: %s; raise `ulimit -n`", strerror(errno));
    return false;
}

static void verbs_close(void *state) {
    verbs_port *port = state;
    verbs_inboxes_close(port);
    verbs_nic_close(&port->nic);
    if (port->epoll >= 0) close(port->epoll);
    if (port->wakeup >= 0) close(port->wakeup);
    free(port);
}

static void *verbs_open(const ws_site *site, ws_traits *traits, char *error) {
    verbs_port *port = ws_new(sizeof *port);
    port->hub = site->hub, port->epoll = port->wakeup = -1;
    if (verbs_nic_open(&port->nic, site->device, error) && choose_traits(port, error) && open_loop(port, error) &&
        verbs_inboxes_open(port, site->host, error)) {
        *traits = port->traits;
        return port;
    }
    verbs_close(port);
    return NULL;
}

const ws_transport ws_verbs = {
    .open = verbs_open,
    .close = verbs_close,
    .listen = verbs_listen,
    .unlisten = verbs_unlisten,
    .connect = verbs_connect,
    .disconnect = verbs_disconnect,
    .pin = verbs_pin,
    .unpin = verbs_unpin,
    .post = verbs_post,
    .poll = verbs_poll,
    .wake = verbs_wake,
};

#endif

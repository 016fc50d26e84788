/* The TCP connections over which queue pairs are introduced. None of them blocks. */
#include "verbs.h"

#ifdef WS_HAS_VERBS

#include <netdb.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <pthread.h>
#include <stdio.h>
#include <string.h>
#include <sys/epoll.h>
#include <unistd.h>

/* A host that vanishes is noticed after 90 s. A frozen process is not, since its kernel answers for it. */
#define KEEPALIVE_AFTER_S 30
#define KEEPALIVE_EVERY_S 10
#define KEEPALIVE_PROBES 6
/* How long the kernel keeps a connection to itself while that has sent nothing. */
#define SILENCE_S 30

typedef union {
    struct sockaddr any;
    struct sockaddr_in v4;
    struct sockaddr_in6 v6;
} ip_address;

/* ---- Forks ---- */

/* A forked child closes its copies of all these. Otherwise they would hide this process's death from its peers. */
static verbs_socket *all_sockets;
static pthread_mutex_t all_sockets_lock = PTHREAD_MUTEX_INITIALIZER;

static void lock(void) { pthread_mutex_lock(&all_sockets_lock); }
static void unlock(void) { pthread_mutex_unlock(&all_sockets_lock); }

static void close_in_child(void) {
    for (; all_sockets; all_sockets = all_sockets->next) close(all_sockets->fd);
    unlock();
}

static void watch_forks(void) { pthread_atfork(lock, unlock, close_in_child); }

/* Accepts from `listener`, or else makes a socket of `family`. */
static int create(verbs_socket *s, const verbs_socket *listener, int family) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, watch_forks);
    int flags = SOCK_NONBLOCK | SOCK_CLOEXEC;
    lock();
    s->fd = listener ? accept4(listener->fd, NULL, NULL, flags) : socket(family, SOCK_STREAM | flags, 0);
    int error = s->fd < 0 ? errno : 0;
    if (!error) LIST_ADD(&all_sockets, s);
    unlock();
    s->card_bytes = 0;
    return error;
}

void verbs_socket_close(verbs_socket *s, int epoll) {
    if (s->fd < 0) return;
    /* A child that was made without fork's handlers may still have a copy. */
    epoll_ctl(epoll, EPOLL_CTL_DEL, s->fd, NULL);
    shutdown(s->fd, SHUT_RDWR);
    lock();
    LIST_DROP(s);
    close(s->fd);
    unlock();
    s->fd = -1;
}

/* ---- Connecting ---- */

static void set(verbs_socket *s, int level, int option, int value) {
    setsockopt(s->fd, level, option, &value, sizeof value);
}

static int watch(verbs_socket *s, int epoll, int change, uint32_t events) {
    return epoll_ctl(epoll, change, s->fd, &(struct epoll_event){events, {.ptr = s}}) ? errno : 0;
}

static int start(verbs_socket *s, int epoll, uint32_t events) {
    set(s, IPPROTO_TCP, TCP_NODELAY, 1);
    set(s, SOL_SOCKET, SO_KEEPALIVE, 1);
    set(s, IPPROTO_TCP, TCP_KEEPIDLE, KEEPALIVE_AFTER_S);
    set(s, IPPROTO_TCP, TCP_KEEPINTVL, KEEPALIVE_EVERY_S);
    set(s, IPPROTO_TCP, TCP_KEEPCNT, KEEPALIVE_PROBES);
    return watch(s, epoll, EPOLL_CTL_ADD, events);
}

/* Its size, if it is the address of one host, and otherwise 0. */
static socklen_t size_of(const ip_address *ip) {
    if (ip->any.sa_family == AF_INET) return ip->v4.sin_addr.s_addr ? sizeof ip->v4 : 0;
    return ip->any.sa_family == AF_INET6 && !IN6_IS_ADDR_UNSPECIFIED(&ip->v6.sin6_addr) ? sizeof ip->v6 : 0;
}

static const char *resolve(const char *host, ip_address *ip) {
    struct addrinfo *found, *best;
    int code = getaddrinfo(host, NULL, &(struct addrinfo){.ai_socktype = SOCK_STREAM}, &found);
    if (code) return gai_strerror(code);
    for (best = found; best && best->ai_family != AF_INET;) best = best->ai_next;
    best = best ?: found;
    if (best->ai_addrlen <= sizeof *ip) memcpy(ip, best->ai_addr, best->ai_addrlen);
    freeaddrinfo(found);
    return size_of(ip) ? NULL : "it names no single host";
}

static int start_listening(verbs_socket *s, int epoll, ip_address *ip) {
    socklen_t size = size_of(ip);
    int error = create(s, NULL, ip->any.sa_family);
    if (error) return error;
    set(s, IPPROTO_TCP, TCP_DEFER_ACCEPT, SILENCE_S);
    if (bind(s->fd, &ip->any, size) || listen(s->fd, INT16_MAX) || getsockname(s->fd, &ip->any, &size)) return errno;
    return watch(s, epoll, EPOLL_CTL_ADD, EPOLLIN | EPOLLET);
}

bool verbs_socket_listen(verbs_socket *s, int epoll, const char *host, ws_address *address, char *error) {
    ip_address ip = {0};
    const char *cause = resolve(host, &ip);
    int failure = cause ? 0 : start_listening(s, epoll, &ip);
    if (cause || failure) {
        snprintf(error, WS_ERROR_BYTES, "cannot listen on %.80s: %s; set WEIGHTSYNC_HOST to an address of this host", host,
                 cause ?: strerror(failure));
        return false;
    }
    memcpy(address->bytes, &ip, address->nbytes = size_of(&ip));
    return true;
}

int verbs_socket_accept(verbs_socket *s, int epoll, const verbs_socket *listener) {
    int error = create(s, listener, 0) ?: start(s, epoll, EPOLLIN);
    if (error) verbs_socket_close(s, epoll);
    return error;
}

int verbs_socket_dial(verbs_socket *s, int epoll, const ws_address *address) {
    ip_address ip = {0};
    if (address->nbytes <= sizeof ip) memcpy(&ip, address->bytes, address->nbytes);
    if (!size_of(&ip) || size_of(&ip) != address->nbytes) return EAFNOSUPPORT;
    int error = create(s, NULL, ip.any.sa_family);
    if (!error && connect(s->fd, &ip.any, size_of(&ip)) && errno != EINPROGRESS) error = errno;
    return error ?: start(s, epoll, EPOLLOUT);
}

int verbs_socket_dialled(verbs_socket *s, int epoll) {
    int error;
    if (getsockopt(s->fd, SOL_SOCKET, SO_ERROR, &error, &(socklen_t){sizeof error})) return errno;
    return error ?: watch(s, epoll, EPOLL_CTL_MOD, EPOLLIN);
}

/* ---- Talking ---- */

int verbs_socket_send(verbs_socket *s, const void *bytes, size_t nbytes) {
    return send(s->fd, bytes, nbytes, MSG_NOSIGNAL) == (ssize_t)nbytes ? 0 : ECONNRESET;
}

static int receive(verbs_socket *s, void *bytes, size_t nbytes, size_t *have) {
    ssize_t count = recv(s->fd, (char *)bytes + *have, nbytes - *have, 0);
    if (count <= 0) return !count ? ECONNRESET : errno == EAGAIN ? VERBS_LATER : errno;
    return (*have += count) == nbytes ? 0 : VERBS_LATER;
}

int verbs_socket_read_card(verbs_socket *s) {
    int error = receive(s, &s->card, sizeof s->card, &s->card_bytes);
    return s->card_bytes >= sizeof s->card.magic && s->card.magic != VERBS_MAGIC ? EPROTO : error;
}

int verbs_socket_read_byte(verbs_socket *s, char *byte) { return receive(s, byte, 1, &(size_t){0}); }

#endif

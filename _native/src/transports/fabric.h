/* What the transports on libfabric share: the library, one domain with its completion queue, and endpoints. */
#pragma once

#include "engine/frame.h"

#if __has_include(<rdma/fabric.h>)
#define WS_HAS_FABRIC 1

#include <rdma/fabric.h>
#include <rdma/fi_cm.h>
#include <rdma/fi_domain.h>
#include <rdma/fi_endpoint.h>
#include <rdma/fi_errno.h>
#include <rdma/fi_rma.h>

typedef struct ws_fabric {
    ws_hub *hub;
    uint32_t version; /* of the API that was asked for */
    struct fi_info *info;
    struct fid_fabric *fabric;
    struct fid_domain *domain;
    struct fid_cq *cq;
    int wakeup;

    /* The transport's answers to the queue's entries. */
    void (*complete)(struct ws_fabric *f, const struct fi_cq_data_entry *entry);
    void (*fail)(struct ws_fabric *f, const struct fi_cq_err_entry *entry);
} ws_fabric;

typedef struct {
    struct fid_ep *ep;
    struct fid_av *av;
} ws_endpoint;

int ws_fabric_errno(ssize_t code);

/* Opens the native TCP provider on `host`. False with the cause in `error`. Either way, ws_fabric_close must follow. */
bool ws_fabric_open_tcp(ws_fabric *f, const char *host, char *error);
/* The same for the efa provider on a device. Its queue cannot be slept on. */
bool ws_fabric_open_efa(ws_fabric *f, const char *device, char *error);
void ws_fabric_close(ws_fabric *f);

/* Registers memory, a GPU's too if the domain has FI_HMEM. `key` counts only where the provider does not choose one. */
int ws_fabric_register(ws_fabric *f, const ws_memory *memory, uint64_t access, uint64_t key, struct fid_mr **mr);

/* An endpoint that is yet to be enabled, and one that is. Either way, ws_endpoint_close must follow. */
int ws_endpoint_create(ws_fabric *f, ws_endpoint *e);
int ws_endpoint_open(ws_fabric *f, ws_endpoint *e);
/* Checks an address that came from a peer, and puts it in the address vector. */
int ws_endpoint_add_peer(ws_fabric *f, ws_endpoint *e, const char *address, size_t nbytes, fi_addr_t *peer);
/* Must come before a TCP endpoint that peers know as `address` is closed. */
void ws_fabric_hang_up(ws_fabric *f, const ws_address *address);
/* Afterwards the queue holds none of its entries. While they are handled, e->ep is NULL. */
void ws_endpoint_close(ws_fabric *f, ws_endpoint *e);

/* Handles one batch of completions, and returns how many. */
int ws_fabric_drain(ws_fabric *f, int timeout_ms);
/* A transport's `poll` and `wake`, for a state that begins with a ws_fabric on the TCP provider. */
void ws_fabric_poll(void *state, int timeout_ms);
void ws_fabric_wake(void *state);

#endif

/* A transport's `open` in a build without libfabric. */
void *ws_fabric_absent(const ws_site *site, ws_traits *traits, char *error);

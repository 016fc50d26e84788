/* A port: one transport on one NIC, and the progress thread that works it. Other threads leave it commands.
 *
 * Waking a thread costs more than a small write does. So a thread that waits for a count may borrow the port, and work it
 * itself, until shortly after its last call. */
#pragma once

#include "op.h"

typedef struct ws_port ws_port;

/* NULL with the cause in `error`, which holds WS_ERROR_BYTES. The thread inherits the caller's CPUs. */
ws_port *ws_port_open(const ws_transport *transport, const ws_site *site, int64_t ring_bytes, char *error);
/* Its inboxes, links and pins must be closed. Only ws_port_await, ws_port_recall and ws_port_free may follow. */
void ws_port_close(ws_port *port);
void ws_port_free(ws_port *port);

/* These wait for the port, which never waits for a peer. */
int ws_port_listen(ws_port *port, ws_inbox *inbox);
void ws_port_unlisten(ws_port *port, ws_inbox *inbox);
int ws_port_pin(ws_port *port, const ws_memory *memory, ws_pin **pin);
void ws_port_unpin(ws_port *port, ws_pin *pin);
/* Fails the link's operations with ECANCELED, each once the NIC has let go of it. Afterwards the link may be freed. */
void ws_port_disconnect(ws_port *port, ws_link *link);

/* These do not wait. The link's ticket finishes when it breaks, and the operation's when it is delivered or lost. */
void ws_port_connect(ws_port *port, ws_link *link);
/* True if the caller had the port on loan, and has begun the operation itself. */
bool ws_port_submit(ws_port *port, ws_link *link, ws_op *op);
/* Stops the writes that signal `*imm`, or all. The ticket finishes when the peer has confirmed that no more will land. */
void ws_port_cancel(ws_port *port, ws_link *link, const uint32_t *imm, uint64_t ticket);

/* Borrows the ports until ws_counter_take succeeds, and returns its result. It gives up with WS_IDLE when they have had
 * nothing to do for a while, and returns WS_BUSY every few milliseconds. */
enum { WS_IDLE = -1, WS_BUSY = -2 };
int ws_port_await(ws_port *const *ports, int num_ports, ws_hub *hub, uint32_t imm, uint64_t count);
/* Gives a borrowed port back to its thread now. */
void ws_port_recall(ws_port *port);

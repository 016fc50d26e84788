/* A port: one transport, and the progress thread that does all its work. Other threads only leave commands. */
#pragma once

#include "op.h"

/* NULL with the cause in `error`, which holds WS_ERROR_BYTES. */
ws_port *ws_port_open(const ws_transport *transport, ws_hub *hub, const char *host, int64_t ring_bytes, char *error);
/* Its inboxes and links must be closed. */
void ws_port_close(ws_port *port);

/* These wait for the progress thread, which never waits for a peer. */
int ws_port_listen(ws_port *port, ws_inbox *inbox);
void ws_port_unlisten(ws_port *port, ws_inbox *inbox);
/* Fails the link's operations with ECANCELED. Afterwards their sources are not read, and the link may be freed. */
void ws_port_disconnect(ws_port *port, ws_link *link);

/* These return at once. The link's ticket finishes when it breaks, and the operation's when it is delivered or lost. */
void ws_port_connect(ws_port *port, ws_link *link);
void ws_port_submit(ws_port *port, ws_link *link, ws_op *op);

/* For tests: makes libfabric's TCP provider behave as EFA is documented to. */
#pragma once

#include "transports/fabric.h"

#ifdef WS_HAS_FABRIC

typedef struct ws_shuffler ws_shuffler;

/* NULL unless `device` is "shuffled:<seed>:<host>". */
ws_shuffler *ws_shuffler_new(const char *device, const char **host);
/* Steps in between the caller and the provider, until these are closed. */
void ws_shuffler_insert(ws_shuffler *s, ws_fabric *f, ws_endpoint *e);
void ws_shuffler_free(ws_shuffler *s);

#endif

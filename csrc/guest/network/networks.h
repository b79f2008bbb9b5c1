#pragma once

#include "base/call.h"

/* Each container's has its number, so ours is 0. */
enum { GATEWAY = WIRE_MAX_SIDECARS + 1, MAX_NETWORKS };

int networks_enter(uint64_t number);                          /* It is made at the first call. */
int networks_leave(int result);                               /* for ours. Returns the result. */
int networks_socket(unsigned number, int type, int protocol); /* IPv4, and it never blocks */
int networks_add_pair(unsigned one, const char *name, unsigned other, const char *other_name);
int networks_link(struct call *call);

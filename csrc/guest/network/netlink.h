#pragma once

#include <netinet/in.h>

#include "base/system.h"

/* All act on the network namespace that we are in. */
int netlink_add_pair(const char *name, const char *peer_name, int peer_namespace);
int netlink_raise(const char *name, in_addr_t address, in_addr_t peer); /* 0 for no address */
int netlink_add_route(const char *name, in_addr_t address, unsigned bits);
int netlink_remove_route(const char *name, in_addr_t address, unsigned bits);
int netlink_own_all_addresses(void);

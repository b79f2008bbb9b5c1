#pragma once

#include <netinet/in.h>

#include "base/system.h"

#define GATEWAY_LINK "gateway" /* as a container calls it */

int gateway_join(unsigned network);                               /* It then has DNS. */
void gateway_admit(unsigned network, bool has_way_out);           /* By default it has. */
int gateway_listen_on_loopback(in_addr_t address, uint16_t port); /* The first is the proxy's. */
void gateway_close_loopback(void);                                /* but for the proxy's port */

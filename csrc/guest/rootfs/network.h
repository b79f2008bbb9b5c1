#pragma once

#include "base/system.h"

#define HOST_PREFIX "agentenv-"
#define HOST_ADDRESS "127.0.1.1" /* what the host name resolves to */

int loopback_raise(void);
int host_name_set(uint32_t identity);
void host_name_publish(void);
const char *host_name(void);

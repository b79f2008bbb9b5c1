#pragma once

#include "base/system.h"

int loopback_raise(void);
int host_name_set(uint32_t identity);
void host_name_publish(void);
const char *host_name(void);

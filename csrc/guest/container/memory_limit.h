#pragma once

#include "base/system.h"

int memory_limit_open(void);
void memory_limit_on_request(void);
void memory_limit_check(bool request_is_running);

#pragma once

#include "base/system.h"

struct interval {
    int64_t ms;
    int64_t overdue_ms; /* for which the agent had news, but no CPU */
    bool is_first;      /* since a limit began */
};

int64_t cpu_wait_ms(const struct interval *interval);

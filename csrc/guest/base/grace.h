#pragma once

#include "base/system.h"

enum { GRACE_CHECK_MS = 50 };

struct grace {
    pid_t pid;
    int left_ms, checks_left;
    int64_t next_check, cpu_ms;
};

struct grace grace_begin(pid_t pid, int ms);
bool grace_has_run_out(struct grace *grace); /* Ask at each `next_check`. */

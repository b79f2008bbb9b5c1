#pragma once

#include "base/system.h"

int map_ids(pid_t pid);
_Noreturn void supervise(int control, const int *cgroup_tasks, size_t cgroup_count,
                         const char *disk);

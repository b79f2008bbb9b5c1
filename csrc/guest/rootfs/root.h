#pragma once

#include "base/system.h"

#define MAX_TERMINALS 64

int root_stage(int host_cpus);
int root_switch(const char *directory);
int root_leave_host(const char *disk);
/* `disk` is a device or a folder, or NULL for memory. It closes the layers. */
int root_enter(const char *disk, const int *layers, size_t layer_count);
int root_enter_read_only(void);

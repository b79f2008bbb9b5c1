#pragma once

#include "base/system.h"

#define MAX_TERMINALS 64

int root_stage(int host_cpus);
int root_switch(const char *directory);
int root_return_to_stage(void); /* only where there are other images */
/* These two start in the staging directory. The overlay's changes go to FOLDER/NAME. */
int root_mount_overlay(const char *lower, const char *folder, const char *name, const char *target);
int root_mount_kernel_files(void); /* below root/ */
int root_leave_host(const char *disk);
/* `disk` is a device or a folder, or NULL for memory. It closes the layers. */
int root_enter(const char *disk, const int *layers, size_t layer_count);
int root_enter_read_only(void);

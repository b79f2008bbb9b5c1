#pragma once

int kernel_files_stage(int host_cpus);
int kernel_files_mount_sys(const char *target);
int kernel_files_mount_proc(const char *target);
int kernel_files_hide_host(void);
int kernel_files_seal_settings(void);

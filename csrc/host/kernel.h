/* Kernel calls that a Python built for an older C library lacks, as conda's does. */
#pragma once

#include <stddef.h>

/* The name of a system call that agentenv needs and this host refuses, or NULL. */
const char *kernel_missing_call(void);

int memfd_open(const char *name);

/* Sets a memory file's size for good. */
int memfd_seal(int fd, size_t size);

/* Neither minds a process that has gone, or that is another's child. */
void pidfd_kill(int pidfd);
void pidfd_reap(int pidfd);

/* What every file of the guest agent starts from. Unless noted, any file's function returns 0, or
 * -1 after fail() has recorded why. */
#pragma once

#include <stdbool.h>
#include <stddef.h>

#include "../../common.h"
#include "../../syscalls.h"
#include "../../wire.h"

/* Over NUL-ended strings. */
#define for_each_string(name, strings, length)                                                     \
    for (const char *name = (strings); name < (strings) + (length); name += strlen(name) + 1)

#define TEXT(token) #token
#define QUOTE(macro) TEXT(macro)

/* Descriptors with fixed numbers, above those that scripts choose for themselves. */
enum {
    CONTROL_FD = 3,
    SERVICES_PIDS_FD = 240,
    SERVICES_MOUNTS_FD = 241,
    PRISTINE_FD = 242,
    CPU_USAGE_FD = 243,
    STAGE_FD = 244,
    PROFILE_FD = 248,
    FRAMEBUFFER_FD = 249,
    CONTAINER_PIDS_FD = 250,
    CONTAINER_MOUNTS_FD = 251,
    CONTAINER_CGROUP_FD = 252,
    FIRST_SPARE_FD = 256,
};

__attribute__((format(printf, 1, 2))) int fail(const char *format, ...);
#define fail_with(error, ...) (errno = (error), fail(__VA_ARGS__))
const char *failure(void);
int failure_errno(void);
int write_all(int fd, const void *data, size_t length);
int write_file(const char *path, const char *text);
char *read_text(const char *path, char *text, size_t size);           /* empty after a failure */
int file_open_regular(const char *path, int flags, uint64_t resolve); /* returns a descriptor */
int open_memory(const char *name, size_t size);                       /* likewise */
int open_namespace(const char *kind);                                 /* our own, likewise */
int copy_file(int from, int to);
size_t copy_stream(int from, int to, size_t limit); /* returns how much it has read */
int place_fd(int fd, int number);
int send_descriptors(int socket, const void *data, size_t size, const int *fds, size_t count);
int receive_descriptor(int socket, void *data, size_t size, ssize_t *got); /* returns it, or -1 */
int move_to_spare_fd(int fd); /* It may be a failed call's -1. Returns the new number. */
void close_all_but(const int *kept, size_t count); /* and the standard three */

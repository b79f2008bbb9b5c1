/* Small helpers that host and guest share. */
#pragma once

#include <errno.h>
#include <limits.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>
#include <sys/param.h>
#include <sys/socket.h>
#include <time.h>
#include <unistd.h>

#define COUNT(array) (sizeof(array) / sizeof((array)[0]))
#define scoped_fd __attribute__((cleanup(close_and_clear)))
#define scoped_memory __attribute__((cleanup(free_pointer)))

/* Keeps errno, so that an early return still reports its cause. */
static inline void close_and_clear(int *fd)
{
    int saved = errno;
    if (*fd >= 0)
        close(*fd);
    *fd = -1;
    errno = saved;
}

static inline void free_pointer(void *pointer)
{
    free(*(void **)pointer);
}

/* Takes a descriptor out of its scope. */
static inline int steal_fd(int *fd)
{
    int taken = *fd;
    *fd = -1;
    return taken;
}

/* `control` is aligned as a cmsghdr, with CMSG_SPACE for the descriptors. */
static inline void attach_descriptors(struct msghdr *message, char *control, const int *descriptors,
                                      size_t count)
{
    message->msg_controllen = CMSG_SPACE(count * sizeof(int));
    message->msg_control = memset(control, 0, message->msg_controllen);
    struct cmsghdr *rights = CMSG_FIRSTHDR(message);
    rights->cmsg_len = CMSG_LEN(count * sizeof(int));
    rights->cmsg_level = SOL_SOCKET;
    rights->cmsg_type = SCM_RIGHTS;
    memcpy(CMSG_DATA(rights), descriptors, count * sizeof(int));
}

/* Returns how many came with a message. The size of its control buffer bounds that. */
static inline size_t take_descriptors(struct msghdr *message, int *descriptors)
{
    struct cmsghdr *rights = CMSG_FIRSTHDR(message);
    if (!rights || rights->cmsg_type != SCM_RIGHTS)
        return 0;
    size_t size = rights->cmsg_len - CMSG_LEN(0);
    memcpy(descriptors, CMSG_DATA(rights), size);
    return size / sizeof(int);
}

#define NEVER INT64_MAX

static inline int64_t now_ns(void)
{
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return (int64_t)now.tv_sec * 1000000000 + now.tv_nsec;
}

static inline int64_t now_ms(void)
{
    return now_ns() / 1000000;
}

/* A deadline as poll's time-out. */
static inline int ms_until(int64_t deadline)
{
    if (deadline == NEVER)
        return -1;
    int64_t left = deadline - now_ms();
    return left <= 0 ? 0 : (int)MIN(left, INT_MAX);
}

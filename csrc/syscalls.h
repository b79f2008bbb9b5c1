/* System calls that glibc 2.28 and Linux 4.18's headers do not declare. Their numbers and layouts
 * are the same on x86-64 and arm64. */
#pragma once

#include <fcntl.h>
#include <signal.h>
#include <stdint.h>
#include <sys/syscall.h>
#include <unistd.h>

enum {
    NR_PIDFD_SEND_SIGNAL = 424,
    NR_IO_URING_SETUP = 425,
    NR_IO_URING_ENTER = 426,
    NR_IO_URING_REGISTER = 427,
    NR_OPEN_TREE = 428,
    NR_MOVE_MOUNT = 429,
    NR_FSOPEN = 430,
    NR_FSCONFIG = 431,
    NR_FSMOUNT = 432,
    NR_PIDFD_OPEN = 434,
    NR_CLONE3 = 435,
    NR_CLOSE_RANGE = 436,
    NR_OPENAT2 = 437,
};

/* openat2's RESOLVE_ flags */
enum { ANY_LINKS = 0, NO_MOUNTS = 1, NO_MAGIC_LINKS = 2, NO_SYMLINKS = 4, AS_ROOT = 16 };

static inline int close_from(unsigned first)
{
    return (int)syscall(NR_CLOSE_RANGE, first, ~0U, 0);
}

static inline int open_pidfd(pid_t pid)
{
    return (int)syscall(NR_PIDFD_OPEN, pid, 0);
}

static inline int open_resolving(int parent, const char *path, int flags, mode_t mode,
                                 uint64_t resolve)
{
    struct {
        uint64_t flags, mode, resolve;
    } how = {(unsigned)flags, mode, resolve};
    return (int)syscall(NR_OPENAT2, parent, path, &how, sizeof how);
}

/* Like fork, with CLONE_ flags. The child starts in the cgroup whose directory is given. */
static inline pid_t fork_into_cgroup(uint64_t flags, int cgroup)
{
    const uint64_t into_cgroup = 1ULL << 33;
    struct {
        uint64_t flags, pidfd, child_tid, parent_tid, exit_signal, stack, stack_size, tls, set_tid,
            set_tid_size, cgroup;
    } arguments = {
        .flags = flags | into_cgroup, .exit_signal = SIGCHLD, .cgroup = (unsigned)cgroup};
    return (pid_t)syscall(NR_CLONE3, &arguments, sizeof arguments);
}

/* The kernel's descriptor-based mount calls, which glibc wraps only from 2.36. */
#pragma once

#include <fcntl.h>
#include <sys/mount.h>
#include <sys/syscall.h>

#include "../common.h"

enum { TREE_CLONE = 1, MOVE_FROM_FD = 4, CONFIG_CREATE = 6, NEW_MOUNT_CLOEXEC = 1 };

/* Mounts `tree` on `path` itself, even if that is a symlink. */
static inline int attach_mount(int tree, const char *path)
{
    return (int)syscall(SYS_move_mount, tree, "", AT_FDCWD, path, MOVE_FROM_FD);
}

/* Returns an unattached bind mount of `path` itself, with the mounts below it. */
static inline int clone_mount(const char *path)
{
    int flags = TREE_CLONE | O_CLOEXEC | AT_RECURSIVE | AT_SYMLINK_NOFOLLOW;
    return (int)syscall(SYS_open_tree, AT_FDCWD, path, flags);
}

/* Returns an empty tmpfs that is attached nowhere. */
static inline int detached_tmpfs(void)
{
    scoped_fd int context = (int)syscall(SYS_fsopen, "tmpfs", NEW_MOUNT_CLOEXEC);
    if (context < 0 || syscall(SYS_fsconfig, context, CONFIG_CREATE, NULL, NULL, 0))
        return -1;
    return (int)syscall(SYS_fsmount, context, NEW_MOUNT_CLOEXEC, 0);
}

/* The kernel's descriptor-based mount calls, which glibc wraps only from 2.36. */
#pragma once

#include <sys/mount.h>
#include <sys/statvfs.h>

#include "base/system.h"

enum {
    TREE_CLONE = 1,
    WITH_SUBMOUNTS = 0x8000,
    MOVE_FROM_FD = 4,
    CONFIG_CREATE = 6,
    NEW_MOUNT_CLOEXEC = 1,
    WHOLE_TREE = TREE_CLONE | O_CLOEXEC | WITH_SUBMOUNTS | AT_SYMLINK_NOFOLLOW,
    IS_MOUNT_ROOT = 0x2000, /* STATX_ATTR_MOUNT_ROOT, from Linux 5.8 */
};

/* Mounts `tree` on `path` itself, even if that is a symlink. */
static inline int attach_mount(int tree, const char *path)
{
    return (int)syscall(NR_MOVE_MOUNT, tree, "", AT_FDCWD, path, MOVE_FROM_FD);
}

/* Returns an unattached bind mount of `path` itself, with the mounts below it. */
static inline int clone_mount(const char *path)
{
    return (int)syscall(NR_OPEN_TREE, AT_FDCWD, path, WHOLE_TREE);
}

/* Binds one entry over another, with the mounts below it. It follows neither, if it is a symlink.
 */
static inline int bind_entry(int from, const char *source, int to, const char *target)
{
    scoped_fd int tree = (int)syscall(NR_OPEN_TREE, from, source, WHOLE_TREE);
    return tree < 0 ? -1 : (int)syscall(NR_MOVE_MOUNT, tree, "", to, target, MOVE_FROM_FD);
}

/* With the mounts below it. Moving is cheaper, but a user namespace cannot move what it inherited.
 */
static inline int bring_mount(const char *source, const char *target)
{
    return mount(source, target, NULL, MS_MOVE, NULL) &&
           mount(source, target, NULL, MS_BIND | MS_REC, NULL);
}

/* A user namespace may not drop the flags that a mount came with. */
static inline int remount_read_only(const char *path)
{
    struct statvfs status;
    if (statvfs(path, &status))
        return -1;
    unsigned long kept = status.f_flag & (MS_NOSUID | MS_NODEV | MS_NOEXEC);
    return mount(NULL, path, NULL, MS_REMOUNT | MS_BIND | MS_RDONLY | kept, NULL);
}

/* Returns an empty tmpfs that is attached nowhere. */
static inline int detached_tmpfs(void)
{
    scoped_fd int context = (int)syscall(NR_FSOPEN, "tmpfs", NEW_MOUNT_CLOEXEC);
    if (context < 0 || syscall(NR_FSCONFIG, context, CONFIG_CREATE, NULL, NULL, 0))
        return -1;
    return (int)syscall(NR_FSMOUNT, context, NEW_MOUNT_CLOEXEC, 0);
}

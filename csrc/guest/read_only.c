/* Makes a path keep its meaning. A read-only mount is not enough: the policy could rename a parent
 * or replace a symlink on the way. A mount point can be neither, so each step becomes one. */
#include <stdio.h>
#include <string.h>
#include <sys/stat.h>

#include "agent.h"
#include "mounts.h"

enum { MAX_SYMLINKS = 40 };

static int pin(const char *path, bool *is_symlink)
{
    struct statx status;
    if (statx(AT_FDCWD, path, AT_SYMLINK_NOFOLLOW, STATX_TYPE, &status))
        return -1;
    *is_symlink = S_ISLNK(status.stx_mode);
    if (status.stx_attributes & STATX_ATTR_MOUNT_ROOT)
        return 0;
    scoped_fd int tree = clone_mount(path);
    return tree < 0 ? -1 : attach_mount(tree, path);
}

static int pin_each_step(const char *path, int symlinks_left)
{
    char prefix[PATH_MAX], target[PATH_MAX], followed[2 * PATH_MAX];
    if (!symlinks_left || strlen(path) >= sizeof prefix) {
        errno = symlinks_left ? ENAMETOOLONG : ELOOP;
        return -1;
    }
    for (const char *end = path; *end;) {
        int parent = (int)(end - path);
        end = strchrnul(end + 1, '/');
        snprintf(prefix, sizeof prefix, "%.*s", (int)(end - path), path);
        bool is_symlink;
        if (pin(prefix, &is_symlink))
            return -1;
        if (!is_symlink)
            continue;

        ssize_t length = readlink(prefix, target, sizeof target - 1);
        if (length < 0)
            return -1;
        target[length] = '\0';
        snprintf(followed, sizeof followed, "%.*s%s", *target == '/' ? 0 : parent + 1, path,
                 target);
        if (pin_each_step(followed, symlinks_left - 1))
            return -1;
    }
    return 0;
}

int make_read_only(const char *path)
{
    if (pin_each_step(path, MAX_SYMLINKS) ||
        mount(NULL, path, NULL, MS_REMOUNT | MS_BIND | MS_RDONLY, NULL))
        return fail("read_only path %s", path);
    return 0;
}

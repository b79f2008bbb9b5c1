/* Makes a path keep its meaning. A read-only mount is not enough: the policy could rename a parent
 * or replace a symlink on the way. A mount point can be neither, so each step becomes one. */
#include <stdio.h>
#include <sys/stat.h>
#include <sys/statvfs.h>

#include "rootfs/mounts.h"
#include "rootfs/read_only.h"

enum { MAX_SYMLINKS = 40 };

static char **pinned; /* parents first */
static size_t pinned_count;

static int pin(const char *path, bool *is_symlink)
{
    struct statx status;
    if (statx(AT_FDCWD, path, AT_SYMLINK_NOFOLLOW, STATX_TYPE, &status))
        return -1;
    *is_symlink = S_ISLNK(status.stx_mode);
    if (status.stx_attributes & IS_MOUNT_ROOT)
        return 0;
    if (!*is_symlink) {
        if (!(pinned = reallocarray(pinned, pinned_count + 1, sizeof *pinned)))
            return -1;
        pinned[pinned_count++] = strdup(path);
    }
    return bind_entry(AT_FDCWD, path, AT_FDCWD, path);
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

int make_fixed(const char *path)
{
    return pin_each_step(path, MAX_SYMLINKS);
}

static int seal(const char *path)
{
    return mount(NULL, path, NULL, MS_REMOUNT | MS_BIND | MS_RDONLY, NULL);
}

/* A step that was pinned before its parent became read-only would be a hole in that. */
static int seal_holes(void)
{
    for (size_t i = 0; i < pinned_count; i++) {
        char parent[PATH_MAX];
        struct statvfs status;
        snprintf(parent, sizeof parent, "%.*s", (int)(strrchr(pinned[i], '/') - pinned[i] + 1),
                 pinned[i]);
        if (statvfs(parent, &status) || (status.f_flag & ST_RDONLY && seal(pinned[i])))
            return fail("read_only path %s", pinned[i]);
    }
    return 0;
}

int make_read_only(const char *paths, size_t length)
{
    while (pinned_count)
        free(pinned[--pinned_count]);
    for_each_string (path, paths, length)
        if (*path == '=')
            make_fixed(path + 1); /* A fork may lack it. */
        else if (make_fixed(path) || seal(path))
            return fail("read_only path %s", path);
    return seal_holes();
}

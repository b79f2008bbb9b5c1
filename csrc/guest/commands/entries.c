/* Files as E2B's guest daemon describes them, with their metadata in extended attributes.
 *
 * Each is a record: its fields are a letter, text and a NUL, and one more NUL ends it. */
#include <argz.h>
#include <stdio.h>
#include <sys/stat.h>
#include <sys/xattr.h>

#include "base/folders.h"
#include "commands/entries.h"

#define METADATA "user.e2b."

static char names[XATTR_LIST_MAX];

/* The name after `last` among the first `length` bytes of `names`, which may be a call's -1. */
static char *next_metadata(ssize_t length, char *last)
{
    while ((last = argz_next(names, (size_t)MAX(length, 0), last)) &&
           strncmp(last, METADATA, strlen(METADATA)))
        continue;
    return last;
}

int entry_print_fields(const char *path)
{
    struct stat status, target;
    if (lstat(path, &status))
        return fail("%s", path);
    if (!S_ISLNK(status.st_mode))
        target = status;
    else if (stat(path, &target))
        target.st_mode = 0;
    printf("P%s%cS%u %u %lld %u %u %lld %ld%c", path, 0, status.st_mode, target.st_mode,
           (long long)status.st_size, status.st_uid, status.st_gid, (long long)status.st_mtime,
           status.st_mtim.tv_nsec, 0);
    if (S_ISLNK(status.st_mode)) {
        scoped_memory char *resolved = realpath(path, NULL);
        printf("L%s%c", resolved ? resolved : path, 0);
    }
    ssize_t length = listxattr(path, names, sizeof names);
    for (char *name = NULL; (name = next_metadata(length, name));) {
        static char value[XATTR_SIZE_MAX];
        ssize_t size = getxattr(path, name, value, sizeof value);
        if (size >= 0)
            printf("M%s=%.*s%c", name + strlen(METADATA), (int)size, value, 0);
    }
    return 0;
}

int entry_for_each_child(const char *folder, int (*visit)(char *path, bool is_folder, int depth),
                         int depth)
{
    scoped_entries struct entries entries = read_entries(AT_FDCWD, folder, true);
    if (entries.count < 0)
        return fail("%s", folder);
    for (int i = 0; i < entries.count; i++) {
        const char *name = entries.items[i]->d_name;
        scoped_memory char *path = NULL;
        struct stat status;
        if (asprintf(&path, "%s/%s", strcmp(folder, "/") ? folder : "", name) < 0)
            return fail("list %s", folder);
        if (!lstat(path, &status) && visit(path, S_ISDIR(status.st_mode), depth) &&
            failure_errno() != ENOENT) /* It may have gone meanwhile. */
            return -1;
    }
    return 0;
}

int entry_print_tree(char *path, bool is_folder, int depth)
{
    if (entry_print_fields(path) || putchar(0) < 0)
        return -1;
    return is_folder && depth > 1 ? entry_for_each_child(path, entry_print_tree, depth - 1) : 0;
}

int entry_replace_metadata(int fd, char **pairs)
{
    ssize_t length = flistxattr(fd, names, sizeof names);
    for (char *name = NULL; (name = next_metadata(length, name));)
        fremovexattr(fd, name);
    for (; *pairs; pairs++) {
        const char *key = strsep(pairs, "="), *value = *pairs ? *pairs : "";
        scoped_memory char *name = NULL;
        if (asprintf(&name, METADATA "%s", key) < 0 || fsetxattr(fd, name, value, strlen(value), 0))
            return fail(errno == ENOTSUP ? "keep the metadata %s in memory before Linux 6.6"
                                         : "keep the metadata %s",
                        key);
    }
    return 0;
}

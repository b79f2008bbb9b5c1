/* Applies records to the file tree under our root. */
#include <stdio.h>
#include <sys/mount.h>
#include <sys/stat.h>
#include <sys/xattr.h>

#include "base/folders.h"
#include "base/machine.h"
#include "files/unpack.h"

static bool is_users; /* The files are a user's upload. */

static int create(const struct wire_record *record, char *path, const char *target)
{
    struct stat existing;
    bool keeps_links = record->kind == WIRE_RECORD_PLACE && S_ISDIR(record->mode);
    if (keeps_links && !stat(path, &existing) && S_ISDIR(existing.st_mode))
        return 0;
    if (!lstat(path, &existing)) {
        if (S_ISDIR(record->mode) && S_ISDIR(existing.st_mode))
            return 0;
        if (is_users ? unlink(path) : remove_tree(path))
            return -1;
    } else if (record->kind == WIRE_RECORD_PLACE && make_parents(path)) {
        return -1;
    }
    if (record->kind == WIRE_RECORD_HARDLINK)
        return link(target, path);
    if (S_ISDIR(record->mode)) {
        if (mkdir(path, keeps_links ? 0 : 0700)) /* A service may just have made it. */
            return errno == EEXIST && !lstat(path, &existing) && S_ISDIR(existing.st_mode) ? 0 : -1;
        return keeps_links ? chmod(path, record->mode & 07777) : 0;
    }
    if (S_ISLNK(record->mode))
        return symlink(target, path);
    if (mknod(path, (record->mode & S_IFMT) | 0600, 0))
        return -1;
    return S_ISREG(record->mode) ? truncate(path, record->number) : 0;
}

static int write_data(const struct wire_record *record, const char *path, const char *data)
{
    scoped_fd int fd = open(path, O_WRONLY | O_NOFOLLOW | O_NONBLOCK | O_CLOEXEC);
    if (fd < 0 || lseek(fd, record->number, SEEK_SET) < 0)
        return -1;
    return write_all(fd, data, record->data_length);
}

/* A snapshot still opens on a host whose tmpfs has no attributes, as before Linux 6.6. */
static int set_attribute(const struct wire_record *record, const char *path, const char *data)
{
    size_t skipped = strnlen(data, record->data_length) + 1;
    errno = EBADMSG;
    if (skipped > record->data_length)
        return -1;
    return lsetxattr(path, data, data + skipped, record->data_length - skipped, 0) &&
                   errno != ENOTSUP
               ? -1
               : 0;
}

/* The owner goes first, because changing it clears the set-id bits. */
static int finish(const struct wire_record *record, const char *path)
{
    int64_t nanoseconds = (record->number % 1000000000 + 1000000000) % 1000000000;
    struct timespec time = {record->number / 1000000000 - (record->number % 1000000000 < 0),
                            nanoseconds};
    if (!machine.single_id && !is_users && lchown(path, record->uid, record->gid))
        return -1;
    if (!S_ISLNK(record->mode) && chmod(path, record->mode & 07777))
        return -1;
    return utimensat(AT_FDCWD, path, (struct timespec[]){time, time}, AT_SYMLINK_NOFOLLOW);
}

static int apply(const struct wire_record *record, char *path, const char *data)
{
    char target[PATH_MAX];
    /* The first release had no /sys, so its snapshots and tasks can have files of their own there.
     */
    if (!strncmp(path, "/sys", 4) && strchr("/", path[4]) && !umount2("/sys", MNT_DETACH))
        machine.has_plain_sys = true;
    switch (record->kind) {
    case WIRE_RECORD_REMOVE:
        return remove_tree(path);
    case WIRE_RECORD_CREATE:
    case WIRE_RECORD_PLACE:
    case WIRE_RECORD_HARDLINK:
        snprintf(target, sizeof target, "%.*s", (int)record->data_length, data);
        return create(record, path, target);
    case WIRE_RECORD_DATA:
        return write_data(record, path, data);
    case WIRE_RECORD_ATTRIBUTE:
        return set_attribute(record, path, data);
    case WIRE_RECORD_FINISH:
        return finish(record, path);
    }
    errno = EBADMSG;
    return -1;
}

int archive_unpack(struct call *call)
{
    const char *next = call->payload, *end = next + call->request.length;
    while (next < end) {
        struct wire_record record = {0};
        char path[PATH_MAX];
        size_t left = (size_t)(end - next);
        memcpy(&record, next, MIN(left, sizeof record));
        size_t size = sizeof record + record.path_length + record.data_length;
        if (size > left || record.path_length >= sizeof path)
            return fail_with(EBADMSG, "unpack");
        *(char *)mempcpy(path, next + sizeof record, record.path_length) = '\0';
        if (apply(&record, path, next + sizeof record + record.path_length))
            return fail("unpack %.200s", path);
        next += size;
    }
    return 0;
}

int archive_unpack_as_user(struct call *call)
{
    is_users = true;
    return archive_unpack(call);
}

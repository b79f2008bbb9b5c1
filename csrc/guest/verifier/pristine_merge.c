/* Walks the live system beside the pristine one, and takes over all but changes to tools.
 *
 * The policy's processes may be changing the live one, so no path in it is followed. A small file
 * is copied, which lets the verifier replace it. All else is bound, and stays the policy's. */
#include <fnmatch.h>
#include <stdio.h>
#include <sys/stat.h>

#include "base/folders.h"
#include "base/machine.h"
#include "rootfs/mounts.h"
#include "verifier/loader_cache.h"
#include "verifier/pristine_merge.h"

enum { MAX_COPIED_BYTES = 1 << 20 };

/* One name, in a folder of both systems. A mode of 0 means that it is missing there. */
struct pair {
    int live, pristine;
    const char *folder, *name;
    char path[PATH_MAX];
    struct stat now, then;
};

static int open_file(int folder, const char *name)
{
    return openat(folder, name, O_RDONLY | O_NOFOLLOW | O_NONBLOCK | O_NOCTTY | O_CLOEXEC);
}

bool have_same_content(int folder, const char *name, int other_folder, const char *other_name)
{
    static char ours[1 << 16], theirs[sizeof ours];
    ssize_t got = readlinkat(folder, name, ours, sizeof ours);
    if (got >= 0)
        return got == readlinkat(other_folder, other_name, theirs, sizeof theirs) &&
               !memcmp(ours, theirs, (size_t)got);
    scoped_fd int one = open_file(folder, name), other = open_file(other_folder, other_name);
    do
        if ((got = read(one, ours, sizeof ours)) != read(other, theirs, sizeof theirs) || got < 0 ||
            memcmp(ours, theirs, (size_t)got))
            return false;
    while (got);
    return true;
}

static int copy_permissions(const struct stat *status, int fd)
{
    return fchown(fd, status->st_uid, status->st_gid) || fchmod(fd, status->st_mode & 07777) ? -1
                                                                                             : 0;
}

/* A folder's copy is empty, and so is the file that stands for a socket or a pipe. */
int copy_entry(int from, const char *source, int to, const char *target)
{
    struct stat status;
    char link[PATH_MAX] = "";
    if (fstatat(from, source, &status, AT_SYMLINK_NOFOLLOW))
        return -1;
    if (S_ISLNK(status.st_mode))
        return readlinkat(from, source, link, sizeof link - 1) < 0 ? -1
                                                                   : symlinkat(link, to, target);
    if (S_ISDIR(status.st_mode) && mkdirat(to, target, 0))
        return -1;
    scoped_fd int copy = S_ISDIR(status.st_mode)
                             ? open_file(to, target)
                             : openat(to, target, O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0);
    scoped_fd int original = S_ISREG(status.st_mode) ? open_file(from, source) : -1;
    return copy < 0 || (S_ISREG(status.st_mode) && copy_file(original, copy)) ||
                   copy_permissions(&status, copy) ||
                   futimens(copy, (struct timespec[]){status.st_atim, status.st_mtim})
               ? -1
               : 0;
}

static bool is_bound(const struct pair *pair)
{
    struct statx status;
    return !statx(pair->pristine, pair->name, AT_SYMLINK_NOFOLLOW, 0, &status) &&
           status.stx_attributes & IS_MOUNT_ROOT;
}

static int remove_entry(const struct pair *pair)
{
    char path[PATH_MAX];
    snprintf(path, sizeof path, "/proc/self/fd/%d/%s", pair->pristine, pair->name);
    while (is_bound(pair))
        if (umount2(path, MNT_DETACH | UMOUNT_NOFOLLOW))
            return -1;
    return remove_tree(path);
}

/* Its copy is made after its last change, and only the kernel sets a ctime. */
static bool is_up_to_date(const struct pair *pair)
{
    const struct stat *now = &pair->now, *then = &pair->then;
    if (now->st_mode != then->st_mode)
        return false;
    if (is_bound(pair))
        return now->st_ino == then->st_ino;
    return !S_ISDIR(now->st_mode) && now->st_ctime < then->st_ctime &&
           now->st_mtime == then->st_mtime && now->st_size == then->st_size;
}

static int replace_entry(const struct merge *merge, const struct pair *pair)
{
    mode_t now = pair->now.st_mode, then = pair->then.st_mode;
    bool applies = merge->mode == APPLY;
    if (!(S_ISDIR(now) && S_ISDIR(then))) {
        if ((then && remove_entry(pair)) || !now)
            return now ? -1 : 0;
        if (!applies || !S_ISREG(now) || pair->now.st_size <= MAX_COPIED_BYTES) {
            int result = copy_entry(pair->live, pair->name, pair->pristine, pair->name);
            if (!applies || (result ? errno != ENOSPC : S_ISREG(now) || S_ISLNK(now)))
                return result;
            if (result)
                remove_entry(pair);
        }
        mknodat(pair->pristine, pair->name, S_IFREG, 0);
    }
    return applies ? bind_entry(pair->live, pair->name, pair->pristine, pair->name) : 0;
}

static int take(struct merge *merge, const struct pair *pair)
{
    if (merge->mode == REVIEW || is_up_to_date(pair))
        return 0;
    if (merge->mode == APPLY && !pair->then.st_mode)
        merge_note_added(merge, pair->path);
    return replace_entry(merge, pair) && errno != ENOENT
               ? fail("give the verifier %.300s", pair->path)
               : 0;
}

static int descend(struct merge *merge, enum role role, const struct pair *pair)
{
    const int flags = O_RDONLY | O_DIRECTORY | O_NOFOLLOW | O_CLOEXEC;
    scoped_fd int live = openat(pair->live, pair->name, flags);
    scoped_fd int pristine = openat(pair->pristine, pair->name, flags);
    return merge_folder(merge, role, live, pristine, pair->path);
}

static bool was_written(const char *path)
{
    struct stat status;
    for (size_t i = 0; i < machine.change_count; i++)
        if (!fstatat(machine.changes[i], path + 1, &status, AT_SYMLINK_NOFOLLOW))
            return true;
    return false;
}

static int record_entry(struct merge *merge, enum role role, const struct pair *pair)
{
    if (take(merge, pair))
        return -1;
    return S_ISDIR(pair->now.st_mode) ? descend(merge, role, pair) : 0;
}

static int merge_tool(struct merge *merge, enum role role, const struct pair *pair, bool existed)
{
    mode_t now = pair->now.st_mode, then = pair->then.st_mode;
    if (is_released(merge, pair->path))
        return take(merge, pair);
    if (!strcmp(pair->path, "/etc/ld.so.cache"))
        return loader_cache_merge(merge, pair->live, pair->pristine);
    if (!existed && (!now || !shadows_a_tool(merge, pair->folder, pair->name)))
        return take(merge, pair);
    if (existed && S_ISDIR(then))
        return descend(merge, role, pair);
    if (now != then || !have_same_content(pair->live, pair->name, pair->pristine, pair->name))
        merge_withhold(merge, pair->path);
    return 0;
}

static int merge_entry(struct merge *merge, enum role parent, struct pair *pair)
{
    enum role role = parent == SKELETON ? role_in_skeleton(pair->path) : TOOLS;
    bool is_kernels = !fnmatch("/@(dev|proc|sys)", pair->path, FNM_EXTMATCH);
    if (is_kernels || (role == POLICYS && merge->mode != APPLY))
        return 0;
    if (fstatat(pair->live, pair->name, &pair->now, AT_SYMLINK_NOFOLLOW))
        pair->now.st_mode = 0;
    if (fstatat(pair->pristine, pair->name, &pair->then, AT_SYMLINK_NOFOLLOW))
        pair->then.st_mode = 0;
    mode_t now = pair->now.st_mode, then = pair->then.st_mode;
    /* The skeleton's other folders are bound even if they are unchanged, as they may yet change. */
    bool is_wanted = merge->mode == APPLY && S_ISDIR(now) && role != LIBRARIES && role != TOOLS;
    if (now && then && !is_wanted && !was_written(pair->path))
        return 0;

    bool existed = then && was_at_start(merge, pair->folder, pair->name);
    if (parent != SKELETON)
        role = role_below(parent, pair->name, existed ? then : now);
    if (role == MOUNT_POINT && (!S_ISDIR(now) || is_bound(pair)))
        return 0;
    if (role == POLICYS || role == MOUNT_POINT)
        return merge->mode == APPLY ? take(merge, pair) : 0;
    if (merge->mode == RECORD)
        return record_entry(merge, role, pair);
    if (role != SKELETON || (then && !S_ISDIR(then)))
        return merge_tool(merge, role, pair, existed);
    if (!then && merge->mode == APPLY && mkdirat(pair->pristine, pair->name, 0755))
        return fail("give the verifier %s", pair->path);
    return descend(merge, role, pair);
}

/* The entries of `listed`, but for those that `done` has too. */
static int merge_listed(struct merge *merge, enum role role, struct pair pair, int listed, int done)
{
    scoped_entries struct entries entries = read_entries(listed, ".", false);
    struct stat status;
    for (int i = 0; i < entries.count; i++) {
        pair.name = entries.items[i]->d_name;
        snprintf(pair.path, sizeof pair.path, "%s/%s", pair.folder, pair.name);
        if ((done < 0 || fstatat(done, pair.name, &status, AT_SYMLINK_NOFOLLOW)) &&
            merge_entry(merge, role, &pair))
            return -1;
    }
    return 0;
}

int merge_folder(struct merge *merge, enum role role, int live, int pristine, const char *path)
{
    struct pair pair = {.live = live, .pristine = pristine, .folder = path};
    if (merge->mode != REVIEW && !fstat(live, &pair.now) && !fstat(pristine, &pair.then) &&
        (pair.now.st_mode != pair.then.st_mode || pair.now.st_uid != pair.then.st_uid ||
         pair.now.st_gid != pair.then.st_gid))
        copy_permissions(&pair.now, pristine);
    return merge_listed(merge, role, pair, pristine, live) ||
                   merge_listed(merge, role, pair, live, -1)
               ? -1
               : 0;
}

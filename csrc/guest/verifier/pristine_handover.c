/* Shows the policy's code what a verifier on the pristine root has written outside the policy's
 * folders, as in / or /etc. */
#include <sched.h>
#include <stdio.h>
#include <sys/stat.h>
#include <sys/wait.h>

#include "base/folders.h"
#include "rootfs/mounts.h"
#include "rootfs/paths.h"
#include "rootfs/read_only.h"
#include "verifier/pristine_handover.h"
#include "verifier/pristine_merge.h"

static int open_folder(const char *root, const char *path)
{
    char whole[PATH_MAX];
    snprintf(whole, sizeof whole, "%s%s", root, path);
    return open(*whole ? whole : "/", O_RDONLY | O_DIRECTORY | O_NOFOLLOW | O_CLOEXEC);
}

static bool is_later(struct timespec one, struct timespec other)
{
    return one.tv_sec != other.tv_sec ? one.tv_sec > other.tv_sec : one.tv_nsec >= other.tv_nsec;
}

/* A copy keeps its original's time of writing, so only the verifier can have made them differ. */
static bool is_verifiers_change(const struct stat *ours, const struct stat *theirs)
{
    bool is_same =
        ours->st_mode == theirs->st_mode && ours->st_size == theirs->st_size &&
        (S_ISLNK(ours->st_mode) || !memcmp(&ours->st_mtim, &theirs->st_mtim, sizeof ours->st_mtim));
    return !is_same && is_later(ours->st_ctim, theirs->st_ctim);
}

/* With no tree, the folder is bound over itself. A mount point cannot be moved. */
void mount_in_containers(int tree, const char *path)
{
    static const int namespaces[] = {CONTAINER_MOUNTS_FD, SERVICES_MOUNTS_FD};
    for (size_t i = 0; i < (tree < 0 ? COUNT(namespaces) : 1); i++) {
        pid_t pid = fcntl(namespaces[i], F_GETFD) < 0 ? -1 : fork();
        if (pid == 0)
            _exit(setns(namespaces[i], CLONE_NEWNS) ||
                  (tree < 0 ? make_fixed(path) : attach_mount(tree, path)));
        if (pid > 0)
            waitpid(pid, NULL, 0);
    }
}

/* It is bound, since the verifier may be working in it. */
static void share_folder(int pristine, int live, const char *name, const char *path)
{
    if (copy_entry(pristine, name, live, name) || bind_entry(pristine, name, live, name))
        return;
    scoped_fd int tree = clone_mount(path);
    mount_in_containers(tree, path);
}

static void hand_over_entry(const struct merge *merge, int pristine, int live, const char *name,
                            const char *path)
{
    struct stat ours, theirs;
    if (fstatat(pristine, name, &ours, AT_SYMLINK_NOFOLLOW)) {
        if (was_added(merge, path))
            unlinkat(live, name, 0);
    } else if (!fstatat(live, name, &theirs, AT_SYMLINK_NOFOLLOW)) {
        if (!S_ISDIR(ours.st_mode) && is_verifiers_change(&ours, &theirs) &&
            !unlinkat(live, name, 0))
            copy_entry(pristine, name, live, name);
    } else if (S_ISDIR(ours.st_mode)) {
        share_folder(pristine, live, name, path);
    } else {
        copy_entry(pristine, name, live, name);
    }
}

/* What the policy has made impossible is left out, and fails the policy's code alone. */
void hand_over_folder(const struct merge *merge, const char *folder)
{
    scoped_fd int pristine = open_folder("", folder), live = open_folder(LIVE_DIR, folder);
    for (int side = 0; side < 2 && live >= 0; side++) {
        scoped_entries struct entries entries = read_entries(side ? live : pristine, ".", false);
        for (int i = 0; i < entries.count; i++) {
            char path[PATH_MAX];
            const char *name = entries.items[i]->d_name;
            snprintf(path, sizeof path, "%s/%s", folder, name);
            enum role role = role_in_skeleton(path);
            if (role == SKELETON && !side)
                hand_over_folder(merge, path);
            else if (role == POLICYS)
                hand_over_entry(merge, pristine, live, name, path);
        }
    }
}

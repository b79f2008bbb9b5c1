/* The file trees of a machine's other images: read-only mounts, and the roots of sidecars.
 *
 * A sidecar's root is an overlay with its changes in scratch/sidecars/N, so the machine's quota
 * holds for it. It is mounted only in the staging directory, which no container can reach. */
#include <sched.h>
#include <stdio.h>
#include <sys/stat.h>

#include "base/folders.h"
#include "base/machine.h"
#include "files/pack.h"
#include "files/unpack.h"
#include "rootfs/image.h"
#include "rootfs/kernel_files.h"
#include "rootfs/mounts.h"
#include "rootfs/paths.h"
#include "rootfs/root.h"
#include "sidecars/roots.h"

static struct root {
    int folder, top;
} roots[1 + WIRE_MAX_SIDECARS];
static unsigned count, focus;

bool roots_has(uint64_t number)
{
    return number && number <= count;
}

/* Returns what `make` does, given the image's layers. */
static int in_stage(int (*make)(const char *lower), uint64_t image)
{
    char lower[IMAGE_LIST_BYTES];
    scoped_fd int home = open_namespace("mnt");
    if (home < 0 || image_list_layers(image, lower) || root_return_to_stage())
        return -1;
    int result = make(lower);
    if (setns(home, CLONE_NEWNS))
        _exit(1);
    return result;
}

static const char *path_of(unsigned number, const char *rest)
{
    static char paths[2][48];
    char *path = paths[!*rest];
    sprintf(path, "scratch/" SIDECARS_FOLDER "/%u%s", number, rest);
    return path;
}

/* Those that have changes of that sidecar, from the highest down. Returns the list's end. */
static char *list_shared_layers(unsigned number, char *list)
{
    for (size_t layer = WIRE_MAX_LAYERS; layer--;) {
        int length = sprintf(list, "layers/%zu/" SIDECARS_FOLDER "/%u/upper", layer, number);
        if (!access(list, F_OK))
            list = stpcpy(list + length, ":");
    }
    return list;
}

static int make_root(const char *image)
{
    unsigned number = count + 1;
    char lower[WIRE_MAX_LAYERS * sizeof "layers/99/" SIDECARS_FOLDER "/99/upper:" +
               IMAGE_LIST_BYTES];
    strcpy(list_shared_layers(number, lower), image);
    /* pack.c looks for /dev/shm's files there. A sidecar's are in memory. */
    if (make_parents((char *)path_of(number, "/shm/")) || mkdir(path_of(number, "/root"), 0755))
        return fail("lay out the scratch space");
    if (root_mount_overlay(lower, path_of(number, ""), "upper", path_of(number, "/root")))
        return -1;
    roots[number].folder = move_to_spare_fd(open(path_of(number, ""), O_PATH | O_CLOEXEC));
    roots[number].top = move_to_spare_fd(open(path_of(number, "/root"), O_PATH | O_CLOEXEC));
    return roots[number].folder < 0 || roots[number].top < 0 ? fail("open a sidecar's root") : 0;
}

int roots_add(struct call *call)
{
    if (count == WIRE_MAX_SIDECARS)
        return fail_with(E2BIG, "add a sidecar");
    if (in_stage(make_root, call->request.arg))
        return -1;
    count++;
    machine.has_sidecars = true;
    return 0;
}

/* Makes it if it is missing, and gives its path without symlinks. */
static int find_mount_point(const char *wanted, bool is_folder, char path[PATH_MAX])
{
    snprintf(path, PATH_MAX, "%s%s", wanted, is_folder ? "/" : "");
    if (make_parents(path) || (!is_folder && mknod(path, S_IFREG | 0644, 0) && errno != EEXIST))
        return -1;
    return realpath(wanted, path) ? 0 : -1;
}

/* Returns a mount that is attached nowhere. An overlay with no upper layer needs two others. */
static int make_read_only_tree(const char *lower)
{
    char options[IMAGE_LIST_BYTES + 64];
    snprintf(options, sizeof options, "lowerdir=%s:" EMPTY_LAYER "%s", lower,
             machine.owns_kernel ? "" : ",userxattr");
    if (mount("image", "root", "overlay", MS_RDONLY, options))
        return fail("mount an image");
    scoped_fd int tree = clone_mount("root");
    return tree < 0 || umount2("root", MNT_DETACH) ? fail("mount an image") : steal_fd(&tree);
}

int roots_mount_image(struct call *call)
{
    scoped_fd int tree = in_stage(make_read_only_tree, call->request.arg);
    if (tree < 0)
        return -1;
    char path[PATH_MAX];
    return find_mount_point(call->payload, true, path) || attach_mount(tree, path)
               ? fail("mount an image at %.200s", call->payload)
               : 0;
}

int roots_focus(struct call *call)
{
    if (call->request.arg > count)
        return fail_with(EBADMSG, "find the sidecar");
    focus = (unsigned)call->request.arg;
    return 0;
}

/* As if the sidecar were the machine, so that none of its symlinks leads out. */
static int in_focus(int (*handle)(struct call *), struct call *call)
{
    if (!focus)
        return handle(call);
    struct machine whole = machine;
    scoped_fd int home = open("/", O_PATH | O_CLOEXEC);
    machine.scratch = roots[focus].folder;
    machine.has_pristine = machine.has_plain_sys = false;
    int result = home < 0 || fchdir(roots[focus].top) || chroot(".")
                     ? fail("enter a sidecar's root")
                     : handle(call);
    machine = whole;
    if (home >= 0 && (fchdir(home) || chroot(".")))
        _exit(1);
    return result;
}

int roots_pack(struct call *call)
{
    return in_focus(archive_pack, call);
}

int roots_unpack(struct call *call)
{
    return in_focus(archive_unpack, call);
}

/* Its owner may have left a symlink on the way, which must not lead off that root. */
static int clone_volume(const char *root, const char *path)
{
    scoped_fd int top = open(root, O_PATH | O_CLOEXEC);
    scoped_fd int source = open_resolving(top, path, O_PATH | O_CLOEXEC, 0, AS_ROOT | NO_MOUNTS);
    int tree = (int)syscall(NR_OPEN_TREE, source, "", TREE_CLONE | O_CLOEXEC | AT_EMPTY_PATH);
    return tree < 0 ? fail("open the volume at %.200s", path) : tree;
}

/* A mount can be copied only from its own namespace, so the policy's and the others take turns. */
static int clone_volumes(const char *settings, size_t length, bool are_policys, int *volumes)
{
    size_t index = 0;
    for_each_string (setting, settings, length) {
        if (*setting != 'v' || index++ >= WIRE_MAX_VOLUMES)
            continue;
        char *path;
        unsigned owner = (unsigned)strtoul(setting + 1, &path, 10);
        if (!owner == are_policys && (volumes[index - 1] = clone_volume(
                                          owner ? path_of(owner, "/root") : "/", path + 1)) < 0)
            return -1;
    }
    return index > WIRE_MAX_VOLUMES ? fail_with(E2BIG, "mount the volumes") : 0;
}

static int mount_tmpfs(const char *setting, unsigned long flags)
{
    char path[PATH_MAX];
    const char *space = strchrnul(setting, ' ');
    scoped_memory char *options = strndup(setting, (size_t)(space - setting));
    return find_mount_point(space + !!*space, true, path) ||
           mount("tmpfs", path, "tmpfs", flags | MS_NOSUID | MS_NODEV, options);
}

static int apply(const char *setting, int **volume)
{
    char path[PATH_MAX], kind = *setting++;
    const char *value = strchrnul(setting, '=');
    struct stat source;
    switch (kind) {
    case 'h':
        return sethostname(setting, strlen(setting));
    case 's':
        snprintf(path, sizeof path, "/proc/sys/%.*s", (int)(value - setting), setting);
        return write_file(path, value + !!*value);
    case 't':
    case 'x':
        return mount_tmpfs(setting, kind == 't' ? MS_NOEXEC : 0);
    case 'w':
    case 'r':
        return fstat(**volume, &source) ||
               find_mount_point(setting, S_ISDIR(source.st_mode), path) ||
               attach_mount(*(*volume)++, path) || (kind == 'r' && remount_read_only(path));
    }
    return 0;
}

int roots_enter(unsigned number, const struct wire_sidecar *sidecar, const char *settings)
{
    int volumes[WIRE_MAX_VOLUMES], *next_volume = volumes;
    size_t length = sidecar->settings_length;
    char shm[32];
    sprintf(shm, "size=%um /dev/shm", sidecar->shm_mib);
    if (clone_volumes(settings, length, true, volumes) || root_return_to_stage())
        return -1;
    if (unshare(CLONE_NEWNS | CLONE_NEWIPC | CLONE_NEWUTS) ||
        bind_entry(AT_FDCWD, path_of(number, "/root"), AT_FDCWD, "root"))
        return fail("create a sidecar's namespaces");
    if (clone_volumes(settings, length, false, volumes) || root_mount_kernel_files() ||
        root_switch("root") || kernel_files_hide_host())
        return -1;
    if (mount_tmpfs(shm, 0))
        return fail("mount /dev/shm");
    for_each_string (setting, settings, length)
        if (apply(setting, &next_volume))
            return fail("set up %.200s", setting + 1);
    if (sidecar->is_read_only && remount_read_only("/"))
        return fail("make the root read-only");
    return kernel_files_seal_settings();
}

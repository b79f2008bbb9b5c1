/* Builds the file tree that a machine lives in. Both backends start in a staging directory:
 *
 *   image/    the read-only layers of the root image, from image.c
 *   dev/      devices and our tools, read-only, made once
 *   sys/      what becomes /sys, likewise
 *   layers/   on the namespace backend, earlier machines' changes that lie over the image
 *   scratch/  a tmpfs or a private disk, for every change
 *   root/     the overlay of them all, which becomes /. See pristine.c for a second one.
 *
 * A machine with other images keeps that directory, in a mount namespace that no process is in. */
#include <sched.h>
#include <stdio.h>
#include <sys/mount.h>
#include <sys/resource.h>
#include <sys/stat.h>

#include "../../preload/protocol.h"
#include "base/machine.h"
#include "rootfs/image.h"
#include "rootfs/kernel_files.h"
#include "rootfs/mounts.h"
#include "rootfs/paths.h"
#include "rootfs/root.h"

#define FD_PATH(number) "/proc/self/fd/" TEXT(number)

_Static_assert(SCRIPT_FD == 253 && PRISTINE_FD == 242, "the links below name them");

static const char *const devices[] = {"null", "zero", "full", "random", "urandom", "tty"};
static const char *const directories[] = {"dev/pts",        "dev/shm",       "." TOOLS_DIR,
                                          "." INTERNAL_DIR, "." PRIVATE_DIR, "." PRISTINE_DIR,
                                          "." LIVE_DIR};
static const char *const links[][2] = {
    {"dev/fd", "/proc/self/fd"},       {"dev/stdin", FD_PATH(0)},
    {"dev/stdout", FD_PATH(1)},        {"dev/stderr", FD_PATH(2)},
    {"dev/ptmx", "pts/ptmx"},          {"." ACTION_PATH, FD_PATH(253)},
    {"." SCRIPT_PATH, FD_PATH(253)},   {"." TOOLS_DIR "/untrusted", "submit"},
    {"." TOOLS_DIR "/tcp", "submit"},  {"." AS_USER_PATH, "submit"},
    {"." FILES_PATH, "../submit"},     {"." ENVD_PATH, "../submit"},
    {"." PRISTINE_LINK, FD_PATH(242)}, {"." INIT_PATH, "../submit"},
};

/* The build names the library's file. */
extern const char preload[], preload_end[];
__asm__(".pushsection .rodata\n"
        "preload: .incbin \"" PRELOAD_LIBRARY "\"\n"
        "preload_end:\n"
        ".popsection");

static int bind_device(const char *name)
{
    char source[32], target[32];
    snprintf(source, sizeof source, "/dev/%s", name);
    snprintf(target, sizeof target, "dev/%s", name);
    if (mknod(target, S_IFREG, 0) || mount(source, target, NULL, MS_BIND, NULL))
        return fail("bind %s", source);
    return 0;
}

static int install_tools(void)
{
    scoped_fd int self = open("/proc/self/exe", O_RDONLY | O_CLOEXEC);
    scoped_fd int copy = open("." TOOLS_DIR "/submit", O_WRONLY | O_CREAT | O_CLOEXEC, 0755);
    scoped_fd int library = open("." PRELOAD_PATH, O_WRONLY | O_CREAT | O_CLOEXEC, 0644);
    if (copy_file(self, copy) || write_all(library, preload, (size_t)(preload_end - preload)))
        return fail("install the guest's tools");
    return 0;
}

/* Lays out the current directory, but for image/. */
int root_stage(int host_cpus)
{
    umask(022);
    if (mkdir("scratch", 0755) || mkdir("root", 0755) || mkdir("dev", 0755) ||
        mount("dev", "dev", "tmpfs", MS_NOSUID, "mode=755"))
        return fail("stage the root");
    for (size_t i = 0; i < COUNT(directories); i++)
        if (mkdir(directories[i], 0755))
            return fail("create %s", directories[i]);
    for (size_t i = 0; i < COUNT(links); i++)
        if (symlink(links[i][1], links[i][0]))
            return fail("link %s", links[i][0]);
    for (size_t i = 0; i < COUNT(devices); i++)
        if (bind_device(devices[i]))
            return -1;
    if (install_tools() || kernel_files_stage(host_cpus))
        return -1;
    return mount(NULL, "dev", NULL, MS_REMOUNT | MS_RDONLY | MS_NOSUID, NULL) ? fail("seal /dev")
                                                                              : 0;
}

static int mount_scratch(const char *disk)
{
    if (disk && machine.owns_kernel)
        return mount(disk, "scratch", "ext4", MS_NOATIME, "noinit_itable,nobarrier");
    if (disk)
        return mount(disk, "scratch", NULL, MS_BIND, NULL);
    /* Files live in memory, so they may take half of it. An inode costs about 1 KiB more. */
    char options[96];
    unsigned mib = machine.disk_mib ? machine.disk_mib : machine.memory_mib / 2;
    snprintf(options, sizeof options, "mode=755,size=%um,nr_inodes=%u", mib, mib * 256);
    return mount("scratch", "scratch", "tmpfs", 0, options);
}

static char *layer_folder(size_t number)
{
    static char path[32];
    snprintf(path, sizeof path, "layers/%zu", number);
    return path;
}

static int note_changes(int parent, const char *upper)
{
    int fd = move_to_spare_fd(openat(parent, upper, O_PATH | O_CLOEXEC));
    machine.changes[machine.change_count++] = fd;
    return fd < 0 ? fail("open %s", upper) : 0;
}

/* Lists them for the overlay, from the highest down. Returns where the image's part begins. */
static char *attach_layers(const int *layers, size_t count, char *list)
{
    while (count--) {
        scoped_fd int layer = layers[count];
        if (attach_mount(layer, layer_folder(count)) || note_changes(layer, "upper")) {
            fail("mount a layer");
            return NULL;
        }
        list += sprintf(list, "%s/upper:", layer_folder(count));
    }
    return image_list_layers(0, list) ? NULL : list;
}

int root_mount_overlay(const char *lower, const char *folder, const char *name, const char *target)
{
    char upper[64], work[64];
    snprintf(upper, sizeof upper, "%s/%s", folder, name);
    snprintf(work, sizeof work, "%s/work-%s", folder, name);
    scoped_fd int changes = mkdir(upper, 0755) ? -1 : open(upper, O_PATH | O_CLOEXEC);
    if (mkdirat(changes, "dev", 0755) || mkdirat(changes, "proc", 0755) ||
        mkdirat(changes, "sys", 0755) || mkdir(work, 0755))
        return fail("lay out the scratch space");
    /* A redirect lets an image's directory be renamed, but pack.c cannot follow one. */
    const char *vm_options = machine.building ? "redirect_dir=off" : "redirect_dir=on";
    /* No change outlasts its machine, so none need reach the host's disk. */
    const char *host_options = machine.disks ? "userxattr,volatile" : "userxattr";
    scoped_memory char *options = NULL;
    if (asprintf(&options, "lowerdir=%s,upperdir=%s,workdir=%s,%s", lower, upper, work,
                 machine.owns_kernel ? vm_options : host_options) < 0 ||
        mount("root", target, "overlay", 0, options))
        return fail("mount the overlay");
    return 0;
}

/* The root then covers it, and only the copy of its mount lasts. */
static int mount_pristine(const char *image)
{
    if (root_mount_overlay(image, "scratch", "pristine", "root") ||
        place_fd(clone_mount("root"), PRISTINE_FD))
        return -1;
    machine.has_pristine = true;
    return 0;
}

static int mount_root(const char *disk, const int *layers, size_t layer_count, bool is_graded)
{
    char lower[WIRE_MAX_LAYERS * sizeof "layers/99/upper:" + IMAGE_LIST_BYTES];
    const char *image = attach_layers(layers, layer_count, lower);
    if (!image)
        return -1;
    if (mount_scratch(disk))
        return fail("mount the scratch space");
    if (is_graded && image_has_others() &&
        (place_fd(open_namespace("mnt"), STAGE_FD) || unshare(CLONE_NEWNS)))
        return fail("keep the staging directory");
    /* Once the root has been switched, the mount can no longer be copied. */
    machine.scratch =
        machine.may_seal ? clone_mount("scratch") : open("scratch", O_PATH | O_CLOEXEC);
    if ((is_graded && mount_pristine(image)) ||
        root_mount_overlay(lower, "scratch", "upper", "root"))
        return -1;
    if (mkdir("scratch/shm", 01777))
        return fail("lay out the scratch space");
    return is_graded ? note_changes(AT_FDCWD, "scratch/upper") : 0;
}

int root_mount_kernel_files(void)
{
    if (bring_mount("dev", "root/dev") ||
        mount("pts", "root/dev/pts", "devpts", MS_NOSUID | MS_NOEXEC,
              "ptmxmode=666,max=" QUOTE(MAX_TERMINALS)))
        return fail("mount /dev");
    return kernel_files_mount_proc("root/proc") || kernel_files_mount_sys("root/sys") ? -1 : 0;
}

/* Makes a mount point the root, and leaves no way back. */
int root_switch(const char *directory)
{
    if (chdir(directory))
        return fail("enter the new root");
    /* An initramfs cannot be pivoted away, only covered. */
    if (machine.owns_kernel ? mount(".", "/", NULL, MS_MOVE, NULL) || chroot(".")
                            : syscall(SYS_pivot_root, ".", ".") || umount2(".", MNT_DETACH))
        return fail("switch to the new root");
    return 0;
}

int root_return_to_stage(void)
{
    if (setns(STAGE_FD, CLONE_NEWNS) || chdir(machine.owns_kernel ? VM_STAGE : "/"))
        return fail("enter the staging directory");
    return 0;
}

static int bind_here(const char *source, const char *name)
{
    return mkdir(name, 0755) || mount(source, name, NULL, MS_BIND | MS_REC, NULL);
}

/* Moves a supervisor to a staging directory of its own. It has nothing of the host's, nor of other
 * machines', and nothing in it can be written but the machine's disk. */
int root_leave_host(const char *disk)
{
    char source[64];
    snprintf(source, sizeof source, "../%s", disk ? disk : "");
    if (mount("stage", "root", "tmpfs", 0, "mode=755") || chdir("root") ||
        bind_here("../image", "image") || bind_here("../dev", "dev") ||
        bind_here("../sys", "sys") || (disk && bind_here(source, "disk")) || mkdir("proc", 0755) ||
        mkdir("scratch", 0755) || mkdir("root", 0755) || mkdir("layers", 0755))
        return fail("stage the machine");
    for (size_t i = 0; i < WIRE_MAX_LAYERS; i++)
        mkdir(layer_folder(i), 0755);
    if (kernel_files_mount_proc("proc") || root_switch("."))
        return -1;
    return mount(NULL, "/", NULL, MS_REMOUNT | MS_RDONLY, NULL) ? fail("seal the stage") : 0;
}

static int build(const char *disk, const int *layers, size_t layer_count, bool is_graded)
{
    umask(0);
    if (mount_root(disk, layers, layer_count, is_graded) || root_mount_kernel_files())
        return -1;
    if (mount("scratch/shm", "root/dev/shm", NULL, MS_BIND, NULL))
        return fail("mount /dev/shm");
    if (root_switch("root") || kernel_files_hide_host())
        return -1;
    if (!layer_count) { /* Or else they have been made, and perhaps removed. */
        mkdir("/tmp", 01777);
        mkdir("/root", 0700);
        if (!machine.building)
            mkdir(WORKDIR, 0755);
    }
    umask(022);
    /* A limit of 1 also keeps crashes from a host's core_pattern program; 0 would not. */
    setrlimit(RLIMIT_CORE, &(struct rlimit){1, 1});
    return 0;
}

/* Turns the staging directory into a running machine's root. */
int root_enter(const char *disk, const int *layers, size_t layer_count)
{
    if (build(disk, layers, layer_count, !machine.building))
        return -1;
    /* In a user namespace of its own, the policy would have every capability again. */
    return write_file("/proc/sys/user/max_user_namespaces", "0") && errno != ENOENT ? -1 : 0;
}

/* For a zygote, whose files its shells can reach by /proc/self/exe. */
int root_enter_read_only(void)
{
    return build(NULL, NULL, 0, false) || mount(NULL, "/", NULL, MS_REMOUNT | MS_RDONLY, NULL) ? -1
                                                                                               : 0;
}

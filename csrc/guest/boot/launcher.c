/* The namespace backend's counterpart of a snapshot: a small process that has done once what all
 * machines of an image share, and forks a machine's supervisor on request.
 *
 * Forking here and not in the trainer copies neither its page tables nor the host's mounts, and
 * the ids are mapped once. The host starts it in the folder of all layers, whose parents a user
 * namespace may be unable to enter. */
#include <sched.h>
#include <stdio.h>
#include <sys/mman.h>
#include <sys/mount.h>
#include <sys/prctl.h>
#include <sys/stat.h>

#include "base/call.h"
#include "base/connection.h"
#include "base/machine.h"
#include "boot/launcher.h"
#include "boot/supervisor.h"
#include "files/layer.h"
#include "files/unpack.h"
#include "rootfs/image.h"
#include "rootfs/kernel_files.h"
#include "rootfs/root.h"
#include "rootfs/seccomp.h"

/* Any directory that every host has will do: the mount is private. */
#define STAGE "/sys"

static struct connection host = {.fd = CONTROL_FD};
static char disk[32]; /* of the machine that is being launched */

/* A user namespace may mount /proc only where it can see a whole one, and container runtimes cover
 * parts of theirs. With the privilege, we mount a whole one first; without, this does nothing. */
static void uncover_proc(void)
{
    if (!unshare(CLONE_NEWNS) && !mount(NULL, "/", NULL, MS_REC | MS_PRIVATE, NULL))
        kernel_files_mount_proc("/proc");
}

/* Answers WIRE_HELLO from a new user namespace, then waits for the host's WIRE_MAPPED. */
static int enter_user_namespace(struct call *call)
{
    if (connection_receive(&host, call))
        return -1;
    int result = unshare(CLONE_NEWUSER | CLONE_NEWNS) ? fail("create a user namespace") : 0;
    if (connection_reply(&host, call, result) || result || connection_receive(&host, call))
        return -1;
    machine.single_id = call->request.arg == 1;
    return 0;
}

/* The kernel mounts a new /proc only where a whole one is visible, so the host's stays. */
static int stage(void)
{
    scoped_fd int host_cpus = open("/sys/devices/system", O_PATH | O_CLOEXEC);
    scoped_fd int layers = open(".", O_PATH | O_CLOEXEC);
    if (mount(NULL, "/", NULL, MS_REC | MS_PRIVATE, NULL) ||
        mount("stage", STAGE, "tmpfs", 0, "mode=755"))
        return fail("mount in a user namespace");
    /* Zygotes stay in these, and run the image's code. */
    if (unshare(CLONE_NEWNET | CLONE_NEWIPC | CLONE_NEWUTS) || sethostname("agentenv", 8))
        return fail("create namespaces");
    if (chdir(STAGE) || mkdir("proc", 0755) || mount("/proc", "proc", NULL, MS_BIND | MS_REC, NULL))
        return fail("stage /proc");
    if (image_attach_trees(layers, machine.trees, machine.trees_length))
        return -1;
    if (machine.disks &&
        (mkdir("disks", 0755) || mount(machine.disks, "disks", NULL, MS_BIND, NULL)))
        return fail("stage the disks");
    return root_stage(host_cpus) || root_switch(".") || seccomp_install() ? -1 : 0;
}

static _Noreturn void run_machine(uint64_t contents)
{
    size_t cgroup_count = host.descriptor_count - 1;
    close(host.fd);
    if (contents & WIRE_LAUNCH_CPU_USAGE)
        place_fd(host.descriptors[cgroup_count--], CPU_USAGE_FD);
    machine.lacks_cgroup = !cgroup_count;
    if ((machine.has_cgroup2 = contents & WIRE_LAUNCH_CGROUP2))
        close(host.descriptors[cgroup_count--]);
    supervise(host.descriptors[0], host.descriptors + 1, cgroup_count, machine.disks ? disk : NULL);
}

static pid_t fork_machine(uint64_t contents)
{
    uint64_t flags = CLONE_NEWUSER | CLONE_NEWPID;
    if (!(contents & WIRE_LAUNCH_CGROUP2)) /* Some containers forbid clone3. */
        return (pid_t)syscall(SYS_clone, flags | SIGCHLD, 0, 0, 0, 0);
    return fork_into_cgroup(flags, host.descriptors[1]);
}

static int make_disk(uint64_t contents)
{
    if (!machine.disks)
        return 0;
    snprintf(disk, sizeof disk, "disks/%u", (unsigned)(contents >> WIRE_LAUNCH_DISK_SHIFT));
    return mkdir(disk, 0755) || chown(disk, 0, 0) ? -1 : 0;
}

static int launch(struct call *call)
{
    errno = EMFILE;
    pid_t pid = host.descriptor_count && !make_disk(call->request.arg)
                    ? fork_machine(call->request.arg)
                    : -1;
    if (pid == 0)
        run_machine(call->request.arg);
    connection_close_descriptors(&host);
    if (pid < 0)
        return fail("create a machine");
    if (map_ids(pid)) {
        kill(pid, SIGKILL);
        return -1;
    }
    call->reply.status = pid;
    return 0;
}

/* It is the host's child, and outlives us, as a snapshot may. */
static int keep_layer(struct call *call)
{
    errno = EMFILE;
    pid_t pid = host.descriptor_count == 2
                    ? (pid_t)syscall(SYS_clone, CLONE_PARENT | SIGCHLD, 0, 0, 0, 0)
                    : -1;
    if (pid == 0) {
        close(host.fd);
        layer_serve(host.descriptors[0], host.descriptors[1]);
    }
    connection_close_descriptors(&host);
    call->reply.status = pid;
    return pid < 0 ? fail("keep the changes") : 0;
}

static int fork_for(struct call *call)
{
    return call->request.op == WIRE_KEEP ? keep_layer(call) : launch(call);
}

/* Answers WIRE_MAPPED with `prepare`, and every later request with `handle`. */
static int serve_host(int (*prepare)(void), int (*handle)(struct call *))
{
    struct call call;
    if (enter_user_namespace(&call))
        return 1;
    int result = prepare();
    if (connection_reply(&host, &call, result) || result)
        return 1;
    while (!connection_receive(&host, &call) && !connection_reply(&host, &call, handle(&call)))
        continue;
    return 0;
}

/* Until its exec, a child of ours has our program as its /proc/self/exe, which the policy can make
 * it run, and then open. That must not be the host's file. */
static void run_from_copy(char **argv)
{
    enum { MAY_EXECUTE = 16 }; /* MFD_EXEC, which Linux knows from 6.3 on */
    const int seals = F_SEAL_WRITE | F_SEAL_SHRINK | F_SEAL_GROW | F_SEAL_SEAL;
    scoped_fd int self = open("/proc/self/exe", O_RDONLY | O_CLOEXEC), copy = -1;
    if (fcntl(self, F_GET_SEALS) == seals) {
        prctl(PR_SET_NAME, basename(argv[0]));
        return;
    }
    if ((copy = memfd_create("guest-agent", MFD_CLOEXEC | MFD_ALLOW_SEALING | MAY_EXECUTE)) < 0)
        copy = memfd_create("guest-agent", MFD_CLOEXEC | MFD_ALLOW_SEALING);
    if (!copy_file(self, copy) && !fcntl(copy, F_ADD_SEALS, seals))
        fexecve(copy, argv, environ);
}

int launcher_main(char **argv)
{
    run_from_copy(argv);
    signal(SIGCHLD, SIG_IGN); /* The host watches each machine through a pidfd. */
    /* A guest that wakes then waits its turn, and the trainer gets a whole batch out at once. */
    sched_setscheduler(0, SCHED_BATCH, &(struct sched_param){0});
    uncover_proc();
    return serve_host(stage, fork_for);
}

static int confine_here(void)
{
    return chroot(".") ? fail("enter the image's directory") : 0;
}

/* Unpacks or removes files inside the id mapping, where their owners exist and no path leads out.
 */
int unpack_main(void)
{
    return serve_host(confine_here, archive_unpack);
}

/* PID 1 of a Firecracker VM: from the initramfs to listening on vsock. */
#include <glob.h>
#include <poll.h>
#include <sched.h>
#include <stdio.h>
#include <sys/mount.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <sys/sysinfo.h>
#include <sys/wait.h>

#include "base/call.h"
#include "base/connection.h"
#include "base/machine.h"
#include "base/vsock.h"
#include "boot/boot_vm.h"
#include "boot/server.h"
#include "boot/snapshot.h"
#include "network/relay.h"
#include "rootfs/image.h"
#include "rootfs/network.h"
#include "rootfs/paths.h"
#include "rootfs/root.h"
#include "rootfs/seccomp.h"

enum { VERIFIER_RESERVE = 24 << 20, SOFT_DESCRIPTORS = 4096, HARD_DESCRIPTORS = 524288 };
enum { PMEM_TIMEOUT_MS = 30000 };

/* A word that a file of the kernel's must hold, and the options that put it there. */
static const char *const needs[][3] = {
    {"/proc/filesystems", "\tdevtmpfs", "CONFIG_DEVTMPFS"},
    {"/proc/filesystems", "\tsysfs", "CONFIG_SYSFS"},
    {"/proc/filesystems", "\ttmpfs", "CONFIG_TMPFS"},
    {"/proc/filesystems", "\tdevpts", "CONFIG_UNIX98_PTYS"},
    {"/proc/filesystems", "\toverlay", "CONFIG_OVERLAY_FS"},
    {"/proc/filesystems", "\tcgroup2", "CONFIG_CGROUPS"},
    {"/proc/partitions", " vda", "CONFIG_VIRTIO_MMIO and CONFIG_VIRTIO_BLK"},
    {"/proc/self/status", "Seccomp_filters", "CONFIG_SECCOMP_FILTER"},
    {"/proc/misc", " vsock", "CONFIG_VIRTIO_VSOCKETS"},
};

static int mount_new(const char *type, const char *path)
{
    mkdir(path, 0755);
    return mount(type, path, type, 0, NULL) ? fail("mount %s", type) : 0;
}

/* The host numbered them in the order of their dependencies. */
static int load_modules(void)
{
    glob_t modules;
    if (glob("/modules/*", 0, NULL, &modules))
        return 0;
    for (size_t i = 0; i < modules.gl_pathc; i++) {
        scoped_fd int fd = open(modules.gl_pathv[i], O_RDONLY | O_CLOEXEC);
        if (syscall(SYS_finit_module, fd, "", 0) && errno != EEXIST)
            return fail("load %s", modules.gl_pathv[i]);
        unlink(modules.gl_pathv[i]);
    }
    globfree(&modules);
    return 0;
}

static int check_kernel(void)
{
    for (size_t i = 0; i < COUNT(needs); i++) {
        char text[8192];
        if (!strstr(read_text(needs[i][0], text, sizeof text), needs[i][1]))
            return fail_with(
                0,
                "the guest kernel lacks %s. Put its modules in a folder `modules` beside "
                "it, or get another with `agentenv setup`",
                needs[i][2]);
    }
    return 0;
}

/* The kernel adds them in the background, and a template must not leave that to its clones. */
static int await_pmem_devices(void)
{
    int64_t deadline = now_ms() + PMEM_TIMEOUT_MS;
    for (unsigned number = 0; number < machine.pmem_layers; number++) {
        char path[32];
        snprintf(path, sizeof path, "/dev/pmem%u", number);
        while (access(path, F_OK)) {
            if (now_ms() > deadline)
                return fail("find %s, for which the guest kernel needs CONFIG_VIRTIO_PMEM", path);
            usleep(1000);
        }
    }
    return 0;
}

/* The kernel exempts real root from RLIMIT_NPROC, so here the policy's limits are a cgroup. */
static int create_policy_cgroup(void)
{
    struct sysinfo system;
    char processes[24], memory[24];
    sysinfo(&system);
    snprintf(processes, sizeof processes, "%u", machine.max_processes);
    snprintf(memory, sizeof memory, "%lu",
             system.freeram - MIN(system.freeram / 4, (unsigned long)VERIFIER_RESERVE));
    machine.memory_mib = (unsigned)(system.freeram >> 20);

    if (mount_new("cgroup2", "/cgroup") ||
        write_file("/cgroup/cgroup.subtree_control", "+pids +memory +cpu"))
        return fail(
            "the guest kernel needs CONFIG_CGROUP_PIDS, CONFIG_MEMCG and CONFIG_CGROUP_SCHED");
    mkdir(POLICY_CGROUP, 0755);
    if (write_file(POLICY_CGROUP "/pids.max", processes) ||
        write_file(POLICY_CGROUP "/memory.max", memory) ||
        write_file("/proc/self/oom_score_adj", "-1000"))
        return -1;
    machine.policy_cgroup_folder = open(POLICY_CGROUP, O_PATH | O_CLOEXEC);
    machine.policy_cgroup = CONTAINER_CGROUP_FD;
    return place_fd(open(POLICY_CGROUP "/cgroup.procs", O_WRONLY | O_CLOEXEC), CONTAINER_CGROUP_FD);
}

/* With no driver bound to the pmem device, its memory is reached by physical address. Without the
 * device, the framebuffer is ordinary memory that the host asks for over vsock. */
static int open_framebuffer(void)
{
    if (!machine.framebuffer_bytes)
        return 0;
    if (machine.framebuffer_offset)
        machine.framebuffer = open("/dev/mem", O_RDWR | O_CLOEXEC);
    else
        machine.framebuffer = open_memory("framebuffer", machine.framebuffer_bytes);
    return machine.framebuffer < 0 ? fail("open the framebuffer") : 0;
}

/* The kernel's threads and the relay's processes take pids at any time, which pids.c cannot have.
 * So the agent goes on in a PID namespace of its own, and PID 1 only waits for its end. */
static int leave_root_pid_namespace(void)
{
    pid_t agent = unshare(CLONE_NEWPID) ? -1 : fork();
    if (agent < 0)
        return fail("the guest kernel needs CONFIG_PID_NS");
    if (agent > 0) {
        waitpid(agent, NULL, 0);
        _exit(1);
    }
    return 0;
}

static int enter_image(const struct call *call)
{
    if (image_attach_devices(call->payload, call->request.length) ||
        root_enter(machine.disk_mib ? "/dev/vda" : NULL, NULL, 0))
        return -1;
    host_name_publish();
    return 0;
}

/* Answers the host until it has said which devices hold the image, and returns that connection.
 * A template for any image is a snapshot of this wait. As in channel.c, the newest connection wins.
 */
static int await_image(int listener)
{
    struct connection host = {.fd = -1};
    for (;;) {
        struct pollfd ready[] = {{listener, POLLIN, 0}, {host.fd, POLLIN, 0}};
        struct call call;
        poll(ready, COUNT(ready), -1);
        if (ready[0].revents || (ready[1].revents && connection_receive(&host, &call))) {
            close_and_clear(&host.fd);
            host = (struct connection){.fd = vsock_accept_host(listener), .reads_exactly = true};
        } else if (ready[1].revents) {
            bool attaches = call.request.op == WIRE_ATTACH;
            int result = attaches ? enter_image(&call) : snapshot_renew_identity(&call);
            connection_reply(&host, &call, result);
            if (attaches && !result)
                return host.fd;
        }
    }
}

int vm_main(void)
{
    machine.owns_kernel = true;
    setrlimit(RLIMIT_NOFILE, &(struct rlimit){SOFT_DESCRIPTORS, HARD_DESCRIPTORS});
    if (mount_new("proc", "/proc") || load_modules() || check_kernel() ||
        mount_new("devtmpfs", "/dev") || await_pmem_devices())
        return -1;
    if (mkdir(VM_STAGE, 0755) || chdir(VM_STAGE))
        return fail("create the staging directory");
    if (create_policy_cgroup() || root_stage(-1) || open_framebuffer() || loopback_raise() ||
        relay_start() || leave_root_pid_namespace())
        return -1;
    int listener = vsock_listen(WIRE_VSOCK_PORT), streams = vsock_listen(WIRE_STREAM_PORT);
    if (listener < 0 || streams < 0 || seccomp_install())
        return -1;
    return serve(await_image(listener), listener, streams);
}

/* PID 1 of a Firecracker VM: from the initramfs to listening on vsock. */
#include <fcntl.h>
#include <glob.h>
#include <stdio.h>
#include <sys/mman.h>
#include <sys/mount.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <sys/sysinfo.h>

#include "agent.h"
#include "vsock.h"

enum { VERIFIER_RESERVE = 24 << 20 };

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

static int mount_image(void)
{
    static const char *const types[] = {"squashfs", "ext4", "erofs"};
    mkdir("image", 0755);
    for (size_t i = 0; i < COUNT(types); i++)
        if (!mount("/dev/vda", "image", types[i], MS_RDONLY | MS_SILENT, NULL))
            return 0;
    errno = 0;
    return fail("the root image is no squashfs, ext4 or erofs that this kernel can mount");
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
        return -1;
    mkdir("/cgroup/policy", 0755);
    if (write_file("/cgroup/policy/pids.max", processes) ||
        write_file("/cgroup/policy/memory.max", memory) ||
        write_file("/proc/self/oom_score_adj", "-1000"))
        return -1;
    machine.policy_cgroup = WALL_CGROUP_FD;
    return place_fd(open("/cgroup/policy/cgroup.procs", O_WRONLY | O_CLOEXEC), WALL_CGROUP_FD);
}

/* With no driver bound to the pmem device, its memory is reached by physical address. Without the
 * device, the window is ordinary memory that the host asks for over vsock. */
static int open_window(void)
{
    if (!machine.window_bytes)
        return 0;
    machine.window = machine.window_offset
                         ? open("/dev/mem", O_RDWR | O_CLOEXEC)
                         : memfd_create("window", MFD_CLOEXEC | MFD_ALLOW_SEALING);
    if (machine.window < 0 ||
        (!machine.window_offset && ftruncate(machine.window, (off_t)machine.window_bytes)))
        return fail("open the window");
    if (!machine.window_offset) /* A driver that could shrink it could make our next read fail. */
        fcntl(machine.window, F_ADD_SEALS, F_SEAL_SHRINK);
    return 0;
}

static int listen_on_vsock(void)
{
    struct sockaddr_vm address = {
        .svm_family = AF_VSOCK, .svm_cid = VMADDR_CID_ANY, .svm_port = WIRE_VSOCK_PORT};
    scoped_fd int fd = socket(AF_VSOCK, SOCK_STREAM | SOCK_CLOEXEC | SOCK_NONBLOCK, 0);
    if (fd < 0 || bind(fd, (struct sockaddr *)&address, sizeof address) || listen(fd, 8))
        return fail("listen on vsock");
    return steal_fd(&fd);
}

int vm_main(void)
{
    machine.owns_kernel = true;
    if (mount_new("devtmpfs", "/dev") || mount_new("proc", "/proc") || load_modules())
        return -1;
    if (mkdir("/stage", 0755) || chdir("/stage"))
        return fail("create the staging directory");
    if (mount_image() || root_stage() || create_policy_cgroup() || open_window())
        return -1;
    if (root_enter(machine.disk_mib ? "/dev/vdb" : NULL) || relay_start())
        return -1;
    int listener = listen_on_vsock();
    if (listener < 0 || seccomp_install())
        return -1;
    return serve(-1, listener);
}

/* /proc and /sys, as a container has them.
 *
 * A VM's are its own. A namespace machine's would describe the host, so there /sys is a small copy,
 * and the files that programs size themselves by give the machine's quotas. */
#include <sched.h>
#include <stdarg.h>
#include <stdio.h>
#include <sys/mount.h>
#include <sys/stat.h>

#include "base/folders.h"
#include "base/machine.h"
#include "rootfs/kernel_files.h"
#include "rootfs/mounts.h"
#include "rootfs/paths.h"

#define MEMINFO_PATH INTERNAL_DIR "/meminfo"

enum { INERT = MS_NOSUID | MS_NODEV | MS_NOEXEC, CPU_PERIOD_US = 100000 };

static const char *const fixed_files[][2] = {
    {"sys/class/net/lo/address", "00:00:00:00:00:00"},
    {"sys/class/net/lo/flags", "0x9"},
    {"sys/class/net/lo/ifindex", "1"},
    {"sys/class/net/lo/mtu", "65536"},
    {"sys/class/net/lo/operstate", "unknown"},
    {"sys/class/net/lo/type", "772"},
    {"sys/fs/cgroup/cgroup.controllers", "cpu memory pids"},
};

/* Root could change the kernel through these: by core_pattern, it could run code outside the
 * policy's container. On a namespace machine, all but the first belong to the host's root. */
static const char *const kernel_settings[] = {
    "/proc/sys", "/proc/sysrq-trigger", "/proc/acpi", "/proc/bus", "/proc/dynamic_debug",
    "/proc/fs",  "/proc/irq",           "/proc/scsi",
};

__attribute__((format(printf, 2, 3))) static int create(const char *path, const char *format, ...)
{
    char copy[64];
    make_parents(strcpy(copy, path));
    scoped_fd int fd = open(path, O_WRONLY | O_CREAT | O_CLOEXEC, 0444);
    va_list arguments;
    va_start(arguments, format);
    int written = vdprintf(fd, format, arguments);
    va_end(arguments);
    return written < 0 ? fail("create %s", path) : 0;
}

static int bind_read_only(const char *source, const char *target)
{
    return mount(source, target, NULL, MS_BIND | MS_REC, NULL) ||
           mount(NULL, target, NULL, MS_REMOUNT | MS_BIND | MS_RDONLY | INERT, NULL);
}

/* As many of the CPUs that we may run on as the machine's quota is worth. */
static int list_online_cpus(const char *path)
{
    cpu_set_t allowed;
    char list[6 * CPU_SETSIZE] = "0", *end = list;
    if (sched_getaffinity(0, sizeof allowed, &allowed))
        CPU_ZERO(&allowed);
    for (unsigned cpu = 0, count = 0; cpu < CPU_SETSIZE && count < machine.vcpus; cpu++)
        if (CPU_ISSET(cpu, &allowed))
            end += sprintf(end, count++ ? ",%u" : "%u", cpu);
    return create(path, "%s\n", list);
}

static int describe_quotas(void)
{
    unsigned long long kib = (unsigned long long)machine.memory_mib << 10;
    return create("sys/fs/cgroup/cpu.max", "%u %d\n", machine.vcpus * CPU_PERIOD_US,
                  CPU_PERIOD_US) ||
           create("sys/fs/cgroup/memory.max", "%llu\n", kib << 10) ||
           create("sys/fs/cgroup/pids.max", "%u\n", machine.max_processes) ||
           list_online_cpus("." INTERNAL_DIR "/online") ||
           create("." MEMINFO_PATH,
                  "MemTotal: %llu kB\nMemFree: %llu kB\nMemAvailable: %llu kB\nBuffers: 0 kB\n"
                  "Cached: 0 kB\nSwapCached: 0 kB\nActive: 0 kB\nInactive: 0 kB\nSwapTotal: 0 kB\n"
                  "SwapFree: 0 kB\nShmem: 0 kB\nSlab: 0 kB\nSReclaimable: 0 kB\n",
                  kib, kib, kib);
}

/* `host_cpus` is the host's /sys/devices/system, or -1. Without it, lscpu has nothing to read. */
static int stage_copy_of_sys(int host_cpus)
{
    char source[32], target[] = "sys/devices/system/";
    if (mount("sysfs", "sys", "tmpfs", INERT, "mode=755"))
        return fail("stage /sys");
    for (size_t i = 0; i < COUNT(fixed_files); i++)
        if (create(fixed_files[i][0], "%s\n", fixed_files[i][1]))
            return -1;
    if (describe_quotas())
        return -1;
    make_parents(target);
    snprintf(source, sizeof source, "/proc/self/fd/%d", host_cpus);
    if (host_cpus >= 0 &&
        (bind_read_only(source, target) ||
         bind_read_only("." INTERNAL_DIR "/online", "sys/devices/system/cpu/online")))
        return fail("stage the list of CPUs");
    return mount(NULL, "sys", NULL, MS_REMOUNT | MS_RDONLY | INERT, NULL) ? fail("seal /sys") : 0;
}

/* Makes sys/ in the staging directory. */
int kernel_files_stage(int host_cpus)
{
    mkdir("sys", 0755);
    if (!machine.owns_kernel)
        return stage_copy_of_sys(host_cpus);
    if (mount("sysfs", "sys", "sysfs", MS_RDONLY | INERT, NULL) ||
        bind_read_only(POLICY_CGROUP, "sys/fs/cgroup"))
        return fail("mount /sys");
    return 0;
}

int kernel_files_mount_sys(const char *target)
{
    char cgroups[32];
    snprintf(cgroups, sizeof cgroups, "%s/fs/cgroup", target);
    if (bring_mount("sys", target))
        return fail("mount /sys");
    /* Java and Go believe only a real cgroup. Where that cannot be mounted, our files stand. */
    if (machine.has_cgroup2)
        mount("cgroup", cgroups, "cgroup2", MS_RDONLY | INERT, NULL);
    return 0;
}

/* For this process's PID namespace. */
int kernel_files_mount_proc(const char *target)
{
    return mount("proc", target, "proc", INERT, NULL) ? fail("mount /proc") : 0;
}

/* /proc/keys would name the keys of the host's user. */
int kernel_files_hide_host(void)
{
    if (machine.owns_kernel)
        return 0;
    if (mount(MEMINFO_PATH, "/proc/meminfo", NULL, MS_BIND, NULL) ||
        (mount("/dev/null", "/proc/keys", NULL, MS_BIND, NULL) && errno != ENOENT))
        return fail("cover the host's files in /proc");
    return 0;
}

int kernel_files_seal_settings(void)
{
    for (size_t i = 0; i < (machine.owns_kernel ? COUNT(kernel_settings) : 1); i++)
        if (bind_read_only(kernel_settings[i], kernel_settings[i]) && errno != ENOENT)
            return fail("seal %s", kernel_settings[i]);
    return 0;
}

/* The wall around the policy: its own PID and mount namespaces, few capabilities, and limits.
 * The agent, set-up and the verifier stay outside, where the policy cannot see or signal them. */
#include <fcntl.h>
#include <linux/capability.h>
#include <sched.h>
#include <signal.h>
#include <stdio.h>
#include <string.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <sys/syscall.h>

#include "agent.h"

#define BIT(capability) (1ULL << (capability))

/* Enough for package managers and servers. */
static const uint64_t kept_capabilities =
    BIT(CAP_CHOWN) | BIT(CAP_DAC_OVERRIDE) | BIT(CAP_FOWNER) | BIT(CAP_FSETID) | BIT(CAP_KILL) |
    BIT(CAP_SETGID) | BIT(CAP_SETUID) | BIT(CAP_SETPCAP) | BIT(CAP_SETFCAP) |
    BIT(CAP_NET_BIND_SERVICE) | BIT(CAP_NET_RAW) | BIT(CAP_SYS_CHROOT) | BIT(CAP_AUDIT_WRITE);

static pid_t init_pid;
static int init_socket = -1, own_pids = -1;

static int arrange_mounts(const char *read_only, size_t length)
{
    if (kernel_files_mount_proc("/proc") || kernel_files_hide_host() ||
        kernel_files_seal_settings())
        return -1;
    return make_read_only(read_only, length);
}

/* PID 1 inside the wall. It keeps every capability, which puts it beyond the policy's ptrace. Its
 * first message is a failure's text, or else a pid. */
static _Noreturn void run_init(const char *read_only, size_t length, int agent)
{
    if (arrange_mounts(read_only, length)) {
        write_all(agent, failure(), strlen(failure()));
        _exit(1);
    }
    signal(SIGCHLD, SIG_IGN); /* The kernel then reaps orphans for us. */
    pids_serve(agent);
}

static int hold_namespace(const char *kind, int number)
{
    char path[64];
    snprintf(path, sizeof path, "/proc/%d/ns/%s", init_pid, kind);
    return place_fd(open(path, O_RDONLY | O_CLOEXEC), number);
}

/* Builds a new wall. Whatever ran inside the old one dies with it. */
int wall_build(const char *read_only, size_t length)
{
    if (init_pid > 0)
        kill(init_pid, SIGKILL);
    if (own_pids < 0)
        own_pids = open("/proc/self/ns/pid", O_RDONLY | O_CLOEXEC);

    int ends[2];
    if (socketpair(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0, ends))
        return fail("connect to the policy's init");
    close_and_clear(&init_socket);
    init_socket = ends[0];
    pids_prepare();
    init_pid = (pid_t)syscall(SYS_clone, CLONE_NEWPID | CLONE_NEWNS | SIGCHLD, 0, 0, 0, 0);
    if (init_pid == 0)
        run_init(read_only, length, ends[1]);
    close_and_clear(&ends[1]);
    if (init_pid < 0)
        return fail("create the policy's namespaces");

    char problem[400];
    ssize_t got = read(init_socket, problem, sizeof problem);
    if (got > (ssize_t)sizeof(pid_t)) {
        init_pid = errno = 0;
        return fail("%.*s", (int)got, problem);
    }
    return hold_namespace("pid", WALL_PIDS_FD) || hold_namespace("mnt", WALL_MOUNTS_FD) ? -1 : 0;
}

pid_t wall_init_pid(void)
{
    return init_pid;
}

void wall_align_pids(void)
{
    pids_align(init_socket);
}

/* Chooses the side of the wall on which the next children are born. */
int wall_aim_children(bool inside)
{
    return setns(inside ? WALL_PIDS_FD : own_pids, CLONE_NEWPID) ? fail("cross the wall") : 0;
}

static int apply_limits(void)
{
    if (machine.policy_cgroup >= 0 && write_all(machine.policy_cgroup, "0", 1))
        return fail("join the policy's cgroup");
    struct rlimit processes = {machine.max_processes, machine.max_processes};
    /* This fails only where the host's own limit is already lower. */
    if (machine.max_processes)
        setrlimit(RLIMIT_NPROC, &processes);
    /* A folder of the host has no quota, but no one file need outgrow it. */
    struct rlimit file = {(rlim_t)machine.disk_mib << 20, (rlim_t)machine.disk_mib << 20};
    if (machine.disks)
        setrlimit(RLIMIT_FSIZE, &file);
    return write_file("/proc/self/oom_score_adj", "1000");
}

/* For a child born inside, just before it execs. Only the bounding set shrinks here: until exec
 * applies it, the child still holds our memory and must stay beyond the policy's ptrace. */
int wall_enter(const char *directory)
{
    if (setsid() < 0 || apply_limits())
        return -1;
    if (setns(WALL_MOUNTS_FD, CLONE_NEWNS))
        return fail("enter the policy's mounts");
    if (chdir(directory) && chdir("/"))
        return fail("enter %s", directory);
    for (unsigned long capability = 0; capability < 64; capability++) {
        if (kept_capabilities & BIT(capability) || !prctl(PR_CAPBSET_DROP, capability))
            continue;
        if (errno == EINVAL) /* past the kernel's last */
            break;
        return fail("drop capability %lu", capability);
    }
    processes_reset_signals();
    return 0;
}

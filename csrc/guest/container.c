/* The policy's container: its own PID and mount namespaces, few capabilities, and limits.
 * The agent, set-up and the verifier stay outside, where the policy cannot see or signal them. */
#include <fcntl.h>
#include <sched.h>
#include <signal.h>
#include <stdio.h>
#include <string.h>
#include <sys/resource.h>
#include <sys/syscall.h>

#include "../capabilities.h"
#include "agent.h"

static pid_t init_pid;
static int init_socket = -1, own_pidfd = -1;

struct init_start {
    const char *read_only;
    size_t length;
    int agent;
};

struct init_failure {
    bool has_bad_path;
    char text[400];
};

static _Noreturn void report_failure(int agent, bool has_bad_path)
{
    struct init_failure report = {.has_bad_path = has_bad_path};
    snprintf(report.text, sizeof report.text, "%.399s", failure());
    write_all(agent, &report, sizeof report);
    _exit(1);
}

/* PID 1 inside the policy's container. It keeps every capability, which puts it beyond the policy's
 * ptrace. Its first message is an init_failure, or else a pid. */
static int run_init(void *argument)
{
    const struct init_start *start = argument;
    int agent = start->agent;
    if (kernel_files_mount_proc("/proc") || kernel_files_hide_host() ||
        kernel_files_seal_settings())
        report_failure(agent, false);
    if (make_read_only(start->read_only, start->length))
        report_failure(agent, true);
    signal(SIGCHLD, SIG_IGN); /* The kernel then reaps orphans for us. */
    pids_serve(agent);
}

/* Builds a new container. Whatever ran inside the old one dies with it. */
int container_build(const char *read_only, size_t length, bool *has_bad_path)
{
    if (init_pid > 0)
        kill(init_pid, SIGKILL);
    if (own_pidfd < 0)
        own_pidfd = open_pidfd(getpid());

    int ends[2];
    if (socketpair(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0, ends))
        return fail("connect to the policy's init");
    close_and_clear(&init_socket);
    init_socket = ends[0];
    pids_prepare();
    /* Sharing our memory spares a fork, and it runs only while we wait for it. But the policy can
     * mark it for the OOM killer, which in a VM must never take us along. */
    static _Alignas(16) char stack[1 << 20];
    int flags = CLONE_NEWPID | CLONE_NEWNS | SIGCHLD | (machine.owns_kernel ? 0 : CLONE_VM);
    struct init_start start = {read_only, length, ends[1]};
    init_pid = clone(run_init, stack + sizeof stack, flags, &start);
    close_and_clear(&ends[1]);
    if (init_pid < 0)
        return fail("create the policy's namespaces");

    struct init_failure report;
    if (read(init_socket, &report, sizeof report) == sizeof report) {
        init_pid = errno = 0;
        *has_bad_path = report.has_bad_path;
        return fail("%s", report.text);
    }
    /* Its pidfd stands for both namespaces, and costs less than their files. */
    return place_fd(open_pidfd(init_pid), CONTAINER_PIDS_FD) ||
                   place_fd(dup(CONTAINER_PIDS_FD), CONTAINER_MOUNTS_FD)
               ? -1
               : 0;
}

static int hold_namespace(const char *kind, int number)
{
    char path[64];
    snprintf(path, sizeof path, "/proc/%d/ns/%s", init_pid, kind);
    return place_fd(open(path, O_RDONLY | O_CLOEXEC), number);
}

/* For `untrusted`, which opens our descriptors again by /proc, as it cannot do with a pidfd. */
void container_bequeath(void)
{
    if (init_pid > 0 && !hold_namespace("pid", CONTAINER_PIDS_FD))
        hold_namespace("mnt", CONTAINER_MOUNTS_FD);
}

pid_t container_init_pid(void)
{
    return init_pid;
}

void container_align_pids(void)
{
    pids_align(init_socket);
}

/* Chooses whether the next children are born inside the container. */
int container_aim_children(bool inside)
{
    return setns(inside ? CONTAINER_PIDS_FD : own_pidfd, CLONE_NEWPID)
               ? fail("change PID namespace")
               : 0;
}

int container_limit(pid_t pid)
{
    struct rlimit processes = {machine.max_processes, machine.max_processes};
    /* This fails only where the host's own limit is already lower. */
    if (machine.max_processes)
        prlimit(pid, RLIMIT_NPROC, &processes, NULL);
    /* A folder of the host has no quota, but no one file need outgrow it. */
    struct rlimit file = {(rlim_t)machine.disk_mib << 20, (rlim_t)machine.disk_mib << 20};
    if (machine.disks)
        prlimit(pid, RLIMIT_FSIZE, &file, NULL);
    char path[48] = "/proc/self/oom_score_adj";
    if (pid)
        snprintf(path, sizeof path, "/proc/%d/oom_score_adj", pid);
    return write_file(path, "1000");
}

/* Joining a cgroup later would get past its limit, and wait for the kernel's migration lock. */
pid_t container_fork(void)
{
    if (machine.policy_cgroup_folder >= 0) {
        pid_t pid = fork_into_cgroup(0, machine.policy_cgroup_folder);
        if (pid == 0)
            machine.policy_cgroup = -1;
        return pid;
    }
    struct rlimit own;
    getrlimit(RLIMIT_NPROC, &own);
    setrlimit(RLIMIT_NPROC,
              &(struct rlimit){MIN(machine.max_processes, own.rlim_cur), own.rlim_max});
    pid_t pid = fork();
    setrlimit(RLIMIT_NPROC, &own);
    return pid;
}

/* For a child born inside, just before it execs. Only the bounding set shrinks here: until exec
 * applies it, the child still holds our memory and must stay beyond the policy's ptrace.
 *
 * The policy chooses where every later path leads, /proc/self/fd included. So only the standard
 * descriptors and the `kept` ones stay open. */
int container_enter(const char *directory, const int *kept, size_t kept_count)
{
    if (machine.policy_cgroup >= 0 && write_all(machine.policy_cgroup, "0", 1))
        return fail("join the policy's cgroup");
    if (setsid() < 0 || container_limit(0))
        return -1;
    if (setns(CONTAINER_MOUNTS_FD, CLONE_NEWNS))
        return fail("enter the policy's mounts");
    close_all_but(kept, kept_count);
    if (profile_enter(directory))
        return -1;
    if (shrink_bounding_set())
        return fail("drop capabilities");
    processes_reset_signals();
    return 0;
}
